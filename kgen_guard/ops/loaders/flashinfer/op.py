"""Turns a definition and its workloads into an op."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from kgen_guard.core import plugins
from kgen_guard.core.contract import Contract
from kgen_guard.core.errors import UsageError
from kgen_guard.core.extract import fenced
from kgen_guard.core.parsing import parse_python
from kgen_guard.core.problem_code import ProblemStopped
from kgen_guard.ops.base import Case
from kgen_guard.ops.loaders.description import Description, Workload, constrain
from kgen_guard.ops.loaders.execution import Placement, seeded
from kgen_guard.ops.loaders.flashinfer import conventions, recorded
from kgen_guard.ops.loaders.flashinfer.constraints import Constraints, read_constraints
from kgen_guard.ops.loaders.flashinfer.files import Definition, DefinitionFiles, TensorEntry, WorkloadEntry
from kgen_guard.ops.loaders.function_op import FunctionOp
from kgen_guard.ops.loaders.made_inputs import Inputs
from kgen_guard.ops.loaders.torch_code import working_dtype
from kgen_guard.ops.signature import DTYPE_NAMES, TORCH_DTYPES, Sizes, TensorSpec
from kgen_guard.ops.sizes import SizeSpace, evaluate

_CPU = torch.device("cpu")
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPE_NAMES.values()}
_LIMIT_WITHOUT_WORKLOADS, _LEAST_LIMIT = 1024, 64
_REFERENCE = "the reference"
"""The file name of the reference's code, in tracebacks."""


@lru_cache(maxsize=8)
def load_definition(files: DefinitionFiles) -> FunctionOp:
    """Return a definition as an op. Raises UsageError, naming the cause, if it is unusable."""
    try:
        op = _Loader(files).load()
    except (Exception, ProblemStopped) as error:
        raise plugins.unusable("definition", str(files.path or files.name), error, code=_REFERENCE) from error
    op.fingerprint, op.file = files.digest, files.definition.reference
    op.selector = ("--problem", str(files.path or "DEFINITION.json"))
    return op


def variable_axes(definition: Definition, sizes: Sizes) -> Sizes:
    """Return a probe's sizes as a workload lists them, with the variable axes that follow from others."""
    constraints = read_constraints(definition)
    conventions.integer_inputs(definition, constraints)
    if sizes.keys() != constraints.space.allowed.keys():
        return sizes
    dimensions = constraints.space.dimensions(sizes)
    return {name: dimensions[name] for name, axis in definition.axes.items() if axis.type == "var"}


class _Loader:
    def __init__(self, files: DefinitionFiles) -> None:
        self._files, self._definition = files, files.definition
        self._warnings: list[str] = []

    def load(self) -> FunctionOp:
        definition = self._definition
        constraints = read_constraints(definition)
        self._warnings += [
            f"The constraint {text} names what is no axis, and is not used." for text in constraints.unused
        ]
        space, kinds = constraints.space, conventions.integer_inputs(definition, constraints)
        inputs = {name: _spec(f"inputs.{name}", x) for name, x in definition.inputs.items() if x.shape is not None}
        outputs = {name: _spec(f"outputs.{name}", definition.outputs[name]) for name in _results(definition)}
        workloads = self._workloads(space, inputs)
        for axis in space.allowed:
            listed = max((workload.sizes[axis] for workload in workloads), default=_LIMIT_WITHOUT_WORKLOADS)
            space.allowed[axis] = range(1, max(listed, _LEAST_LIMIT) + 1)
        shapes = space.dimensions(space.largest)
        dtype = working_dtype([torch.empty(x.shape(shapes), dtype=x.dtype, device="meta") for x in inputs.values()], [])
        for name, x in constrain(space, inputs, kinds).items():
            note = " ".join(filter(None, (definition.inputs[name].description, x.note)))
            follows = x.dtype == TORCH_DTYPES[dtype]
            domain = conventions.domain(name, definition)
            inputs[name] = replace(x, dtype=None if follows else x.dtype, domain=domain, note=note)
        namespace = _run_reference(definition)
        run, make = namespace["run"], self._maker(namespace)
        if make is None:
            self._settle_unknown_integers(set(inputs) - set(kinds), inputs, workloads, space)
        described = Description(
            name=definition.name,
            introduction=_introduction(definition),
            source=definition.reference,
            call=lambda case: _call(run, case, list(outputs)),
            entry="run",
            contract=Contract((dtype,), strided_inputs=False, torch_layers=True),
            space=space,
            workloads=workloads,
            scalars=self._scalar_sets(workloads, space),
            arguments=_arguments(run, definition),
            inputs=inputs,
            outputs=outputs,
            integers=kinds,
            sentinels=conventions.sentinels(definition, kinds),
            make=make,
            holds=lambda dimensions, values: _broken(constraints, {**dimensions, **values}),
            own_pattern="signed",
            may_go_untraced=make is None,
        )
        op = FunctionOp(run, described)
        op.warnings += tuple(self._warnings)
        return op

    def _workloads(self, space: SizeSpace, inputs: Mapping[str, TensorSpec]) -> list[Workload]:
        workloads, absent = [], 0
        for where, entry in self._files.workloads:
            if not all(entry.axes.values()):
                self._warnings.append(f"The workload in {where} has an axis of size 0, and is not run.")
                continue
            try:
                workloads.append(self._workload(entry, space, inputs))
            except UsageError as error:
                raise UsageError(f"{where}: {error}") from None
            absent += len(workloads[-1].recorded) < sum(
                source.type == "safetensors" for source in entry.inputs.values()
            )
        if absent:
            self._warnings.append(
                f"The recorded tensors of {absent} workloads are absent, or only Git LFS pointers. Others are drawn."
            )
        if not workloads:
            self._warnings.append(
                "No workloads were found in a .jsonl file beside the definition or in its trace folder, "
                f"so variable axes go up to {_LIMIT_WITHOUT_WORKLOADS}."
            )
        return workloads

    def _workload(self, entry: WorkloadEntry, space: SizeSpace, inputs: Mapping[str, TensorSpec]) -> Workload:
        if missing := [axis for axis in space.allowed if axis not in entry.axes]:
            raise UsageError(f"axes.{missing[0]}: field required")
        sizes = {axis: entry.axes[axis] for axis in space.allowed}
        dimensions = space.dimensions(sizes)
        for axis, size in entry.axes.items():
            if axis not in dimensions:
                raise UsageError(f"axes.{axis}: the definition has no such axis")
            if dimensions[axis] != size:
                raise UsageError(f"axes.{axis}: the definition makes it {dimensions[axis]}, and not {size}")
        scalars, readers = self._usual_scalars(space), {}
        for name, source in entry.inputs.items():
            if name not in self._definition.inputs:
                raise UsageError(f"inputs.{name}: the definition has no such input")
            if source.type == "scalar":
                if name not in scalars:
                    raise UsageError(f"inputs.{name}: the definition makes it a tensor, and not a scalar")
                scalars[name] = source.value
            elif name in inputs and (blob := self._files.blobs.get(source.path or "")):
                shape, dtype = inputs[name].shape(dimensions), _DTYPES[self._definition.inputs[name].dtype]
                readers[name] = recorded.reader(blob, source.tensor_key or "", shape, dtype)
        # Offsets and the pages that they index are valid only together.
        listed = {name for name, source in entry.inputs.items() if source.type == "safetensors" and name in inputs}
        return Workload(sizes, scalars, readers if set(readers) == listed else {})

    def _usual_scalars(self, space: SizeSpace) -> dict[str, Any]:
        names = (name for name, x in self._definition.inputs.items() if x.shape is None)
        return {name: conventions.usual_value(name, self._definition, space.constants) for name in names}

    def _scalar_sets(self, workloads: list[Workload], space: SizeSpace) -> list[Mapping[str, Any]]:
        """Return the workloads' scalars, and other real values too, which show a kernel that has one built in."""
        listed = [workload.scalars for workload in workloads] or [self._usual_scalars(space)]
        others = {name: 0.75 * x if type(x) is float else x for name, x in listed[0].items()}
        return list({repr(scalars): scalars for scalars in (listed[0], others, *listed)}.values())

    def _settle_unknown_integers(
        self, names: set[str], inputs: dict[str, TensorSpec], workloads: list[Workload], space: SizeSpace
    ) -> None:
        """Draw an integer input of no known meaning as the workloads do, or else keep to its recorded values."""
        for name in (name for name in inputs if name in names and not inputs[name].takes_patterns):
            sources = {entry.inputs[name].type for _, entry in self._files.workloads if name in entry.inputs}
            dtype = inputs[name].dtype_for("fp32")
            if workloads and all(name in workload.recorded for workload in workloads):
                space.only = [workload.sizes for workload in workloads]
                inputs[name] = replace(inputs[name], derived=True)
                self._warnings.append(f"Only the workloads say what {name} may hold, so only their sizes are probed.")
            elif "safetensors" in sources or (dtype.itemsize > 1 and not sources):
                raise UsageError(
                    f"inputs.{name}: nothing says which integers it may hold; record it in every workload, "
                    "or make it in a custom_inputs_entrypoint"
                )
            elif dtype.itemsize > 1:
                inputs[name] = replace(inputs[name], integers=_small_integers(inputs[name]))

    def _maker(self, namespace: dict[str, Any]) -> Callable[[Sizes, Workload, torch.device], Inputs] | None:
        definition = self._definition
        if not definition.custom_inputs_entrypoint:
            return None
        if not callable(function := namespace.get(definition.custom_inputs_entrypoint)):
            raise UsageError(
                f"custom_inputs_entrypoint: the reference defines no {definition.custom_inputs_entrypoint}"
            )

        def make(dimensions: Sizes, workload: Workload, device: torch.device) -> Inputs:
            made = function({**dimensions, **workload.scalars}, device)
            return None, {name: made[name] for name in definition.inputs if name in made}

        return make


def _spec(where: str, entry: TensorEntry) -> TensorSpec:
    if entry.dtype not in _DTYPES:
        raise UsageError(f"{where}.dtype: {entry.dtype} is not supported; these are: {', '.join(_DTYPES)}")
    return TensorSpec(" ".join(entry.shape or ()), _DTYPES[entry.dtype])


def _small_integers(spec: TensorSpec) -> Callable[[Sizes, torch.Generator], torch.Tensor]:
    """Return a function that draws what a workload means by random integers."""
    return lambda dimensions, source: torch.randint(-1024, 1024, spec.shape(dimensions), generator=source)


def _run_reference(definition: Definition) -> dict[str, Any]:
    """Run the reference's code. Its `no_grad` is dropped, since gradients tell which elements it never reads."""
    tree = parse_python(definition.reference, _REFERENCE)
    for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
        function.decorator_list = [each for each in function.decorator_list if ast.unparse(each) != "torch.no_grad()"]
    namespace: dict[str, Any] = {"__name__": "reference"}
    with seeded(0, _CPU), Placement(_CPU):
        exec(compile(tree, _REFERENCE, "exec", dont_inherit=True), namespace)
    if not callable(namespace.get("run")):
        raise UsageError("reference: it defines no function run")
    return namespace


def _arguments(run: Callable[..., Any], definition: Definition) -> list[str]:
    """Return the inputs in `run`'s order if it names them all, since a tool may have sorted the file's keys."""
    named = [name for name in inspect.signature(run).parameters if name in definition.inputs]
    return named if len(named) == len(definition.inputs) else list(definition.inputs)


def _results(definition: Definition) -> list[str]:
    """Return the outputs in the order of `run`'s last line if that names them all, for the same reason."""
    functions = (
        node for node in parse_python(definition.reference, _REFERENCE).body if isinstance(node, ast.FunctionDef)
    )
    last = next((function.body[-1] for function in functions if function.name == "run"), None)
    returned = last.value.elts if isinstance(last, ast.Return) and isinstance(last.value, ast.Tuple) else []
    named = [ast.unparse(each).partition(".")[0] for each in returned]
    return named if sorted(named) == sorted(definition.outputs) else list(definition.outputs)


def _call(run: Callable[..., Any], case: Case, outputs: list[str]) -> Any:
    result = run(*case.inputs.values())
    return [result.get(name) for name in outputs] if isinstance(result, dict) else result


def _broken(constraints: Constraints, values: Mapping[str, Any]) -> str | None:
    return next((text for text in constraints.of_values if not evaluate(text, values)), None)


def _introduction(definition: Definition) -> str:
    return (
        f"{definition.description or definition.name}\n\nWrite a function `run` that takes the same arguments as "
        f"this one, and returns the same results:\n\n{fenced(definition.reference, 'python')}"
    )
