"""Turns a task into an op. Its sizes are the numbers in its tests that shape a tensor."""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from kgen_guard.core import plugins
from kgen_guard.core.contract import Contract
from kgen_guard.core.errors import UsageError
from kgen_guard.core.extract import fenced
from kgen_guard.core.parsing import parse_python
from kgen_guard.core.problem_code import ProblemStopped
from kgen_guard.core.records import Probe
from kgen_guard.core.text import one_line
from kgen_guard.ops.base import Case, Outputs, VoidProbe
from kgen_guard.ops.loaders.description import Description, Workload
from kgen_guard.ops.loaders.execution import Placement, seeded
from kgen_guard.ops.loaders.function_op import FunctionOp
from kgen_guard.ops.loaders.gpu_mode.files import TaskFiles
from kgen_guard.ops.loaders.gpu_mode.modules import TaskModules
from kgen_guard.ops.loaders.made_inputs import Inputs, make_inputs
from kgen_guard.ops.loaders.torch_code import working_dtype
from kgen_guard.ops.signature import DTYPE_NAMES, Sizes
from kgen_guard.ops.sizes import SizeSpace
from kgen_guard.toolchain import task_modules
from kgen_guard.toolchain.packing import Packing
from kgen_guard.toolchain.threads import single_threaded

_CPU = torch.device("cpu")
_CAPS = (16, 32, 64, 128, 256, 1024, 2**62)
_LARGEST_CONSTANT = 1024
"""A size that all cases share is never varied, unless it is larger than this, and would make every probe costly."""
_SUPPORTED = {*DTYPE_NAMES.values(), torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}


@lru_cache(maxsize=8)
def load_task(files: TaskFiles) -> FunctionOp:
    """Return a task as an op. Raises UsageError, naming the cause, if it is unusable."""
    try:
        with single_threaded(), torch.no_grad():
            op = _Loader(files).load()
    except (Exception, ProblemStopped) as error:
        raise plugins.unusable("task", str(files.path), error, code="reference.py") from error
    op.fingerprint, op.selector = files.digest, ("--problem", str(files.path))
    op.file = "from reference import ref_kernel as custom_kernel\n"
    return op


class _Loader:
    def __init__(self, files: TaskFiles) -> None:
        self._files = files
        self._cases: list[dict[str, Any]] = [*files.task.tests, *files.task.benchmarks]
        with seeded(0, _CPU), Placement(_CPU):
            self._module = TaskModules(files.modules).load("reference")
        if missing := [name for name in ("generate_input", "ref_kernel") if not hasattr(self._module, name)]:
            raise UsageError(f"its reference.py does not define {' or '.join(missing)}")
        self._parameters = inspect.signature(self._module.generate_input)
        for field, cases in (("tests", files.task.tests), ("benchmarks", files.task.benchmarks)):
            for number, case in enumerate(cases):
                try:
                    self._parameters.bind(**case)
                except TypeError as error:
                    raise UsageError(f"{field}.{number} does not suit generate_input: {error}") from None

    def load(self) -> FunctionOp:
        files, cases = self._files, self._cases
        small, tensors = self._small_case()
        for name, x in tensors.items():
            if x.dtype not in _SUPPORTED:
                raise UsageError(f"its input {name} is {x.dtype}, which is not supported")
        values = {name: [case[name] for case in cases] for name in self._sizes_among(small, tensors)}
        shared = {name: listed[0] for name, listed in values.items() if len(set(listed)) == 1}
        constants = {name: size for name, size in shared.items() if size <= _LARGEST_CONSTANT}
        allowed: dict[str, Any] = {}
        for name in (name for name in values if name not in constants):
            step = 1 if self._tensors(small | {name: small[name] + 1}) else math.gcd(small[name], *values[name])
            allowed[name] = range(step, max(values[name]) + 1, step)
        workloads = [
            Workload(
                sizes={name: case[name] for name in allowed},
                scalars={name: case[name] for name in sorted(case) if name not in values and name != "seed"},
                seed=case.get("seed", 0),
                is_timed=number >= len(files.task.tests),
            )
            for number, case in enumerate(cases)
        ]
        described = Description(
            name=files.name,
            introduction=_introduction(files),
            source=files.modules["reference"],
            call=self._call,
            entry="custom_kernel",
            contract=Contract(
                (working_dtype(tensors.values(), []),), strided_inputs=False, declared_ranges=False, torch_layers=True
            ),
            space=SizeSpace(allowed, constants),
            small={name: small[name] for name in allowed},
            workloads=workloads,
            scalars=list({repr(each.scalars): each.scalars for each in workloads}.values()),
            make=self._make,
            preamble=task_modules.preamble(files.modules),
            only_returns_count=True,
        )
        op = FunctionOp(self._module.ref_kernel, described)
        if not files.task.tests:
            op.warnings += ("The task lists nothing under `tests`, so only its benchmarks' sizes count as its own.",)
        if _checks_properties(files.modules["reference"]):
            op.checker = partial(_check, op, self._module.check_implementation)
            op.warnings += ("The task accepts any result with certain properties, so its own check judges values.",)
        return op

    def _make(self, dimensions: Sizes, workload: Workload, device: torch.device) -> Inputs:
        seed = {"seed": workload.seed} if "seed" in self._parameters.parameters else {}
        return Packing.of(self._module.generate_input(**dimensions, **workload.scalars, **seed))

    def _call(self, case: Case) -> Any:
        assert case.packing is not None
        return case.packing.call(self._module.ref_kernel, case.inputs)

    def _run(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """Make the inputs, check that the reference takes them, and return them."""
        probe = Probe(sizes={})
        (packing, tensors), _ = make_inputs(lambda: Packing.of(self._module.generate_input(**arguments)), probe, _CPU)
        if all(x.dtype in _SUPPORTED for x in tensors.values()):
            with seeded(0, _CPU), Placement(_CPU):
                self._call(Case(probe, tensors, packing=packing))
        return tensors

    def _tensors(self, arguments: Mapping[str, Any]) -> dict[str, Tensor] | None:
        try:
            return self._run(arguments)
        except UsageError:
            raise
        except Exception:
            return None

    def _whole_numbers(self) -> list[str]:
        """Return the arguments that may be sizes, in the order of `generate_input`."""
        names = [name for name in (*self._parameters.parameters, *sorted(self._cases[0])) if name != "seed"]
        listed = {name: [case.get(name) for case in self._cases] for name in names}
        return [name for name, values in listed.items() if all(type(x) is int and x > 0 for x in values)]

    def _small_case(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the first test, with its numbers capped as low as the task's code allows, and its tensors."""
        first, numbers = self._cases[0], self._whole_numbers()
        varying = [name for name in numbers if len({case[name] for case in self._cases}) > 1]
        for cap in _CAPS:
            small = first | {name: min(first[name], cap) for name in varying}
            # The unvarying ones too are capped at first, which shows a task to be unusable before it takes gigabytes.
            trial = small | {name: min(first[name], cap) for name in numbers}
            if tensors := self._tensors(trial):
                return trial, tensors
        return first, self._run(first)

    def _sizes_among(self, small: dict[str, Any], tensors: dict[str, Tensor]) -> list[str]:
        """Return the arguments that change the shape or the number of the tensors."""

        def reshapes(name: str) -> bool:
            others = (self._tensors(small | {name: size}) for size in (2 * small[name], max(small[name] // 2, 1)))
            other = next(filter(None, others), None)
            return other is None or [x.shape for x in other.values()] != [x.shape for x in tensors.values()]

        return list(filter(reshapes, self._whole_numbers()))


def _checks_properties(source: str) -> bool:
    """Return whether the task has a check of its own that never compares with the reference, as for eigenvectors."""
    tree = parse_python(source)
    has_check = any(isinstance(node, ast.FunctionDef) and node.name == "check_implementation" for node in tree.body)
    return has_check and not any(isinstance(node, ast.Name) and node.id == "ref_kernel" for node in ast.walk(tree))


def _check(op: FunctionOp, check: Callable[[Any, Any], Any], case: Case, outputs: Outputs) -> str | None:
    """Return what the task's check finds wrong. Raises VoidProbe if it rejects the reference's result as well."""
    assert case.packing is not None
    device = case.device

    def fault(results: Outputs) -> str | None:
        assert case.packing is not None
        tensors = tuple(y.to(device) for y in results.values() if y is not None)
        with seeded(0, device), Placement(device), torch.no_grad():
            verdict = check(case.packing.pack(case.cloned().inputs), tensors[0] if len(tensors) == 1 else tensors)
        is_right, message = verdict if isinstance(verdict, tuple) else (not verdict, verdict)
        return None if is_right else one_line(f"the task's check says: {message}")

    try:
        found = fault(outputs)
    except Exception as error:
        found = one_line(f"the task's check raises {error!r}")
    try:
        if found is None or fault(op.reference(case)) is None:
            return found
    except Exception as error:
        raise VoidProbe(f"the reference or the task's check raises {one_line(repr(error), 160)}") from error
    raise VoidProbe("the task's check rejects its own reference here")


def _introduction(files: TaskFiles) -> str:
    about = (files.task.description or files.name).strip()
    return (
        f"{about}\n\nWrite a function `custom_kernel(data)` that returns what `ref_kernel` "
        f"does, on the inputs that `generate_input` makes:\n\n{fenced(files.modules['reference'], 'python')}"
    )
