"""Builds a spec from a TOML file and flags. A mistake is named by its line or its flag."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kgen_guard.core import plugins
from kgen_guard.core.errors import UsageError
from kgen_guard.core.sources import decode, read_bytes
from kgen_guard.core.text import one_line
from kgen_guard.evals.compare.spec import ModelSpec, Spec

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FLAGS = {"models": "model", "ops": "op", "problems": "problem"}


def load_spec(file: Path | None, flags: Mapping[str, Any], prices: Sequence[str] = ()) -> Spec:
    """Build the spec. `flags` holds fields that replace the file's. Each of `prices` is MODEL=INPUT,OUTPUT."""
    stored = dict(_from_file(file)) if file else {}
    try:
        spec = Spec.model_validate({**stored, **flags, "verify": stored.get("verify", {}) | flags.get("verify", {})})
    except ValidationError as error:
        (name, *_), fault = _first_fault(error)
        raise UsageError(f"--{_FLAGS.get(str(name), str(name)).replace('_', '-')}: {fault}") from None
    spec = spec.with_defaults()
    if max(spec.k) > spec.samples:
        raise UsageError(f"pass@{max(spec.k)} needs at least {max(spec.k)} samples, not {spec.samples}")
    for price in prices:
        spec = _priced(spec, price)
    return spec


def _from_file(file: Path) -> Spec:
    text = decode(read_bytes(file, "config"), str(file)).rstrip("\x1a\n")
    try:
        spec = Spec.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        last = text.count("\n") + 1
        fault = str(error).replace("at end of document", f"at line {last}, where the file ends")
        raise UsageError(f"{file} is not valid TOML: {fault}") from None
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply") from None
    except ValidationError as error:
        place, fault = _first_fault(error)
        key = ".".join(part for part in place if isinstance(part, str))
        raise UsageError(one_line(f"{file}, line {_line_of(place, text)}: {key}: {fault}", 600)) from None
    if not spec.models:
        raise UsageError(f'{file} names no models: add models = ["PROVIDER:NAME"], or a [[models]] table for each')
    return _relative_to(spec, file.parent)


def _first_fault(error: ValidationError) -> tuple[tuple[int | str, ...], str]:
    """Return where the error is and what. A misspelt key comes first, as it also makes a required one missing."""
    fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    if fault["type"] == "extra_forbidden":
        table = ModelSpec if len(fault["loc"]) > 1 else Spec
        return fault["loc"], f"unknown key; the keys here are {', '.join(table.model_fields)}"
    message = fault["msg"].removeprefix("Value error, ")
    given = "" if isinstance(fault["input"], dict) else f", not {one_line(repr(fault['input']), 60)}"
    return fault["loc"], message[0].lower() + message[1:] + given


def _line_of(place: Sequence[int | str], text: str) -> int:
    """Find a value's line. The parser keeps no positions, so the keys that lead to it are searched for."""
    at = 0
    for before, part in zip(("", *place), place, strict=False):
        if isinstance(part, int):
            found = list(re.finditer(rf"^[ \t]*\[\[ *{re.escape(str(before))} *\]\]", text, re.M))[part:]
        else:
            key = re.compile(rf"^[ \t]*(?:[^#\n]*[\[{{,.] *)?[\"']?{re.escape(part)}[\"']?[ \t]*[=\].]", re.M)
            found = [match] if (match := key.search(text, at)) else []
        at = found[0].start() if found else at
    return text.count("\n", 0, at) + 1


def _relative_to(spec: Spec, folder: Path) -> Spec:
    """Make the spec's paths relative to the folder of its file."""

    def moved(name: str) -> str:
        if name.startswith("replay:"):
            return f"replay:{folder / Path(name.removeprefix('replay:')).expanduser()}"
        return name

    def plugin(name: object) -> object:
        return str(folder / name) if isinstance(name, str) and plugins.split(name) else name

    gates = {"extra_gates": tuple(map(plugin, spec.verify["extra_gates"]))} if "extra_gates" in spec.verify else {}
    return spec.model_copy(
        update={
            "models": [each.model_copy(update={"model": moved(each.model)}) for each in spec.models],
            "ops": list(map(plugin, spec.ops)),
            "problems": [folder / problem.expanduser() for problem in spec.problems],
            "prompts": folder / spec.prompts.expanduser() if spec.prompts else None,
            "verify": spec.verify | gates,
        }
    )


def _priced(spec: Spec, price: str) -> Spec:
    name, _, amounts = price.rpartition("=")
    try:
        given = dict(zip(("input_price", "output_price"), map(float, amounts.split(",")), strict=True))
        ModelSpec.model_validate({"model": name, **given})
    except ValueError:
        raise UsageError("--price takes MODEL=INPUT,OUTPUT: the prices of a million tokens, as in m=1.25,10") from None
    if not any(name in (each.model, each.name) for each in spec.models):
        raise UsageError(f"--price names '{one_line(name, 60)}', which is not among the models")
    models = [each.model_copy(update=given) if name in (each.model, each.name) else each for each in spec.models]
    return spec.model_copy(update={"models": models})
