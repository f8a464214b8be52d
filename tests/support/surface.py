"""Describes the public surface as lines of text, one fact a line, so that an addition only adds lines.

To pin a release, run `python -m support.surface` in `tests/` and store the output in a new folder of `tests/stored`.
"""

import dataclasses
import inspect
import pkgutil
from contextlib import closing
from unittest import mock

import typer
import uvicorn
from pydantic import BaseModel

import kgen_guard
from kgen_guard import kernelbench, reference_kernels
from kgen_guard.cli import app

# What is stored, exported or sent, by the name that a user knows. The classes themselves may be renamed.
RECORDS = {
    "report": "kgen_guard:Report",
    "timing": "kgen_guard.core.records:Timing",
    "loop job": "kgen_guard.loop.records:Job",
    "loop reply": "kgen_guard.providers.base:Reply",
    "loop result": "kgen_guard:LoopResult",
    "audit job": "kgen_guard.evals.audit.records:AuditJob",
    "audit row": "kgen_guard.evals.audit.records:AuditRow",
    "audit summary": "kgen_guard.evals.audit.records:AuditSummary",
    "compare job": "kgen_guard.evals.compare.records:CompareJob",
    "compare plan": "kgen_guard.evals.compare.records:ComparePlan",
    "compare summary": "kgen_guard.evals.compare.records:CompareSummary",
    "compare dry run": "kgen_guard.evals.compare.size:Size",
    "compare config": "kgen_guard.evals.compare.spec:Spec",
    "selfcheck": "kgen_guard.evals.selfcheck.records:Selfcheck",
    "native selfcheck": "kgen_guard.evals.native.records:NativeCheck",
    "bench": "kgen_guard.evals.bench.records:Benchmark",
    "exported report": "kgen_guard.reporting.records:Study",
    "verify answer": "kgen_guard.integrations.server.app:VerifyResponse",
    "kernelbench result": "kgen_guard.kernelbench:KernelExecResult",
}
# Classes that users get from the public ones.
RETURNED = ("kgen_guard.core.records:Probe", "kgen_guard.integrations.tools:ToolResult")
# The rest of a custom gate is inherited machinery.
CUSTOM_GATE = ("vary", "check", "title", "contract")


def describe():
    return sorted({*names(), *records(), *commands(), *routes(), *tools()})


def names():
    for module in (kgen_guard, kernelbench, reference_kernels):
        for name in module.__all__:
            yield from _object(f"{module.__name__}.{name}", getattr(module, name))
    for kind in map(pkgutil.resolve_name, RETURNED):
        yield from _object(kind.__name__, kind)


def _object(name, value):
    yield f"name {name}"
    if inspect.isclass(value):
        yield from _members(name, value)
    elif callable(value):
        yield from parameters(name, value)


def _members(name, kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"name {name}.{field.name}" for field in dataclasses.fields(kind))
    for base in kind.__mro__:
        if not base.__module__.startswith("kgen_guard"):
            yield f"name {name} is a {base.__name__}"
            continue
        for member in vars(base):
            if _is_public(kind, member):
                yield from _object(f"{name}.{member}", getattr(kind, member))


def _is_public(kind, member):
    if kind is kgen_guard.CustomGate:
        return member in CUSTOM_GATE
    if issubclass(kind, BaseModel) and hasattr(BaseModel, member):
        return False
    return not member.startswith("_") or member in ("__init__", "__call__", "__enter__", "__exit__")


def parameters(name, function):
    if inspect.iscoroutinefunction(function):
        yield f"name {name} is async"
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"parameter {name}: {parameter.kind.description}"
            continue
        if parameter.name.startswith("_"):
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"parameter {name}: {parameter.name} at position {position}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield f"parameter {name}: {parameter.name} by keyword"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield f"parameter {name}: {parameter.name} defaults to {parameter.default!r}"
    yield f"parameter {name}: requires {required}"


def records():
    kinds = {name: pkgutil.resolve_name(place) for name, place in RECORDS.items()}
    for name, kind in kinds.items():
        schema = kind.model_json_schema()
        seen = {f"#/$defs/{other.__name__}": label for label, other in kinds.items() if label in ("report", "timing")}
        yield from _schema(f"record {name}", schema, schema, seen)


def _schema(path, schema, document, described):
    """Fields are named by their path. `described` holds the records that have lines of their own."""
    if reference := schema.get("$ref"):
        if reference in described:
            yield f"{path} may be a {described[reference]}"
            return
        target = document
        for key in reference.split("/")[1:]:
            target = target[key]
        yield from _schema(path, target, document, described)
    for choice in schema.get("anyOf", ()):
        yield from _schema(path, choice, document, described)
    if "enum" in schema or "const" in schema:
        yield from (f"{path} may be {value!r}" for value in schema.get("enum") or [schema["const"]])
    elif "type" in schema and "properties" not in schema:
        yield f"{path} may be {schema['type']}"
    if schema.get("default") is not None:
        yield f"{path} defaults to {schema['default']!r}"
    if "properties" in schema:
        yield f"{path} requires {sorted(schema.get('required', ()))}"
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _schema(f"{path}.{name}", field, document, described)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from _schema(f"{path}[]", schema[key], document, described)


def commands():
    root = typer.main.get_command(app)
    for name, command in {"kgen-guard": root, **root.commands}.items():
        yield f"command {name} requires {[each.opts[0] for each in command.params if each.required]}"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"command {name} takes argument {at}" for at in range(len(arguments)))
        for option in (each for each in command.params if each not in arguments):
            for flag in (*option.opts, *option.secondary_opts):
                yield f"command {name} {flag} takes {'no' if option.is_flag else 'a'} value"
                if option.multiple:
                    yield f"command {name} {flag} may be repeated"
                if option.default is not None:
                    yield f"command {name} {flag} defaults to {option.default!r}"


def routes():
    with mock.patch.object(uvicorn.Server, "run", autospec=True) as run:
        app(["serve", "--device", "cpu", "--port", "0"], standalone_mode=False)
    document = run.call_args.args[0].config.app.openapi()
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            yield (name := f"route {method.upper()} {path}")
            if body := route.get("requestBody"):
                yield from _schema(f"{name} body", body["content"]["application/json"]["schema"], document, {})


def tools():
    with closing(kgen_guard.Pool(1, device="cpu")) as pool:  # Entering the pool itself would start its process.
        for tool in kgen_guard.Tools(pool=pool).definitions("anthropic"):
            yield from _schema(f"tool {tool['name']}", tool["input_schema"], {}, {})


if __name__ == "__main__":
    print(*describe(), sep="\n")
