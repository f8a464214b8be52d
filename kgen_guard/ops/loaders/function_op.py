"""The op behind `define_op`, flashinfer-bench's definitions and GPU MODE's tasks: a described torch function."""

from __future__ import annotations

import inspect
import math
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kgen_guard.core import problem_code
from kgen_guard.core.errors import UsageError, VerifierError, is_out_of_memory
from kgen_guard.core.records import Probe
from kgen_guard.core.text import one_line
from kgen_guard.ops import integers, patterns
from kgen_guard.ops.base import Batch, Case, Outputs, VoidProbe
from kgen_guard.ops.index_inputs import Indices, Offsets, PaddedRows, Pages
from kgen_guard.ops.loaders.description import Description, Workload
from kgen_guard.ops.loaders.execution import Placement, seeded
from kgen_guard.ops.loaders.growth import Amounts, Growth, Meter
from kgen_guard.ops.loaders.kernelbench.sizing import ALIGNED_WORK
from kgen_guard.ops.loaders.made_inputs import make_inputs
from kgen_guard.ops.loaders.mixing import mixed_axes
from kgen_guard.ops.loaders.size_plan import SizePlan
from kgen_guard.ops.loaders.statement import statement
from kgen_guard.ops.loaders.torch_code import TorchCodeOp
from kgen_guard.ops.schema import AFFORDABLE
from kgen_guard.ops.signature import TORCH_DTYPES, Signature, Sizes, TensorSpec, output_names
from kgen_guard.toolchain.floats import is_fp8, roundoff_of
from kgen_guard.toolchain.threads import single_threaded

_CPU = torch.device("cpu")
_MOST_TRACED, _MOST_ON_A_CPU = 2**24, 2**26
"""The most elements of one tensor for: running the reference when the op is loaded; building a case without a GPU."""
_MOST_VARIANTS = 12


class FunctionOp(TorchCodeOp):
    """What the description leaves open is found by running the reference at small sizes."""

    has_many_layers = True
    function: Callable[..., Any]
    """The reference, as the user wrote it."""
    file: str | None = None
    """The source of a candidate that calls the reference."""

    def __init__(self, function: Callable[..., Any], described: Description) -> None:
        """Raises whatever the reference raises at small sizes, or UsageError if it contradicts the description."""
        self.function, self._described, self._space = function, described, described.space
        self.name, self.contract, self.roundoff = described.name, described.contract, described.roundoff
        self._identity, self.sentinels = uuid.uuid4(), {}
        self._growth: Growth | None = None
        self.signature = Signature(
            entry_names=(described.entry,),
            inputs=described.inputs,
            outputs=described.outputs or {},
            scalars=described.by_keyword,
            preamble=described.preamble,
        )
        others = {", ".join(f"{name}={x}" for name, x in scalars.items()): scalars for scalars in described.scalars[1:]}
        self._variants = dict(list(others.items())[:_MOST_VARIANTS])
        self.variants = tuple(self._variants)
        self._has_empty_rows = any(isinstance(kind, Offsets | PaddedRows) for kind in described.integers.values())
        self.gives_minus_infinity = self._has_empty_rows
        self.contained_by, self._reduced = "", set[str]()
        with single_threaded(), torch.no_grad():
            self._learn()
            self._choose_sizes()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def cache_key(self) -> object:
        return self._identity

    @property
    def emulated(self) -> Sizes:
        return self._plan.emulated

    @property
    def compile_only(self) -> Sizes:
        return self._plan.compile_only

    @property
    def task_sizes(self) -> list[Sizes]:
        return [self.nominal, *(sizes for sizes in self._plan.listed if sizes != self.nominal)]

    def dimensions(self, sizes: Sizes) -> Sizes:
        return self._space.dimensions(sizes)

    def capped(self, most: int) -> Sizes:
        return self._space.nearest(self.nominal, super().capped(most)) or self.nominal

    def in_range(self, sizes: Sizes) -> bool:
        return self._space.contains(sizes) or sizes in self.task_sizes

    def require(self, probe: Probe) -> None:
        super().require(probe)
        if probe.sizes not in self.task_sizes and (broken := self._space.broken(probe.sizes)):
            raise UsageError(one_line(f"the probe's sizes do not suit {self.name}, which needs {broken[0]}"))

    def statement(self) -> str:
        return statement(self, self._described, self.contained_by)

    def reference_source(self) -> str:
        if self.file is None:
            raise VerifierError("only an op that is given as FILE.py:NAME has a baseline to be timed against")
        return self.file

    def timing_probe(self) -> Probe:
        return Probe(sizes=self.nominal, dtype=self.fastest_dtype)

    def rollable(self, case: Case) -> dict[str, int]:
        """Return the inputs that are drawn on their own. One with a domain rotates by whole rows."""
        specs = {name: x for name, x in self.signature.inputs.items() if name in case.inputs}
        free = (name for name, x in specs.items() if x.takes_patterns and not x.derived)
        return {name: case.inputs[name].shape[-1] if specs[name].domain else 1 for name in free}

    def scalars(self, case: Case) -> dict[str, float]:
        defaults = {name: p.default for name, p in inspect.signature(self.function).parameters.items()}
        return {name: value for name, value in (defaults | case.inputs).items() if type(value) is float}

    def resized(self, start: Sizes, changes: Sizes) -> Sizes | None:
        return self._plan.resized(start, changes)

    def work(self, sizes: Sizes) -> int:
        return max(self._largest_operand(sizes), self._growth.work(sizes) if self._growth else 0)

    def largest_tensor(self, sizes: Sizes) -> int:
        return max(self._largest_operand(sizes), self._growth.largest_tensor(sizes) if self._growth else 0)

    def reduced_length(self, sizes: Sizes) -> int:
        if not self._described.inputs and self._growth:
            return self._growth.reduced_length(sizes)
        return max((size for name, size in self._space.dimensions(sizes).items() if name in self._reduced), default=1)

    def build(self, probe: Probe, device: torch.device) -> Case:
        if device.type == "cpu" and (elements := self._largest_operand(probe.sizes)) > _MOST_ON_A_CPU:
            raise VerifierError(f"a tensor has {elements:,} elements, which is too many without a GPU", "unsupported")
        try:
            return self._build(probe, device)[0]
        except (UsageError, VoidProbe):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise torch.OutOfMemoryError(str(error)) from error
            raise VoidProbe(f"making the inputs raises {one_line(repr(error), 160)}") from error

    def forward(self, case: Case, seed: int) -> tuple[Outputs, dict[str, Tensor]]:
        device, declared = case.device, self._described.outputs
        with seeded(0, device), Placement(device, case.precision):
            results = tree_leaves(self._described.call(case))
        if declared == {}:
            if results != [None]:
                raise UsageError("it must return None, as its shapes say")
            return {"output": None}, case.tensors
        names = output_names(len(results)) if declared is None else list(declared)
        if len(results) != len(names) or not all(isinstance(y, Tensor) for y in results):
            raise UsageError(f"it must return {len(names)} tensors, as its shapes say")
        return dict(zip(names, results, strict=True)), case.tensors

    def reference(self, case: Case) -> Outputs:
        """Return the result for a copy of the case, since which inputs are written may depend on their dtype."""
        is_copied_anyway = case.precision and self.mixed_roundoff
        return super().reference(case if is_copied_anyway else case.cloned())

    def reach(self, case: Case, name: str, touched: Tensor) -> Tensor:
        """Return the result's elements that share the planted value's position on each axis that keeps values apart."""
        assert case.probe.plant is not None
        source = case.probe.plant.input
        index = patterns.planted_index(case.inputs[source].shape, case.probe)
        position = dict(zip(self.signature.axes_of(source, len(index)), index, strict=True))
        barriers = {axis: position[axis] for axis in self.contained_by.split() if axis in position}
        inside = torch.zeros_like(touched)
        inside[tuple(barriers.get(axis, slice(None)) for axis in self.signature.axes_of(name, touched.ndim))] = True
        return inside

    def _largest_operand(self, sizes: Sizes) -> int:
        dimensions, described = self._space.dimensions(sizes), self._described
        tensors = (*described.inputs.values(), *(described.outputs or {}).values())
        return max((math.prod(x.shape(dimensions)) for x in tensors), default=1)

    def _workload(self, probe: Probe) -> Workload:
        """Return the workload at the probe's sizes. If there are several, the seed chooses."""
        listed = [workload for workload in self._described.workloads if workload.sizes == probe.sizes]
        workload = listed[probe.seed % len(listed)] if listed else Workload(probe.sizes, self._described.scalars[0])
        if probe.variant is not None:
            workload = replace(workload, scalars=self._variants[probe.variant])
        if probe.pattern == "own" and probe.integers is None:
            return workload
        # Integers that have no known meaning cannot be drawn, so they stay as recorded.
        specs, drawn = self._described.inputs, self._described.integers
        kept = (name for name in workload.recorded if not specs[name].takes_patterns and name not in drawn)
        return replace(workload, recorded={name: workload.recorded[name] for name in kept})

    def _build(self, probe: Probe, device: torch.device) -> tuple[Case, dict[str, TensorSpec]]:
        """Return the case, and the role of each input that the user's function has made."""
        described, workload = self._described, self._workload(probe)
        dimensions, own = self._space.dimensions(probe.sizes), TORCH_DTYPES[self.contract.dtypes[0]]
        packing, given, made = None, dict[str, Any](), dict[str, TensorSpec]()
        if described.make is not None:
            make = partial(described.make, dimensions, replace(workload, seed=workload.seed + probe.seed % 64), device)
            (packing, given), made = make_inputs(make, probe, device)
        for name, read in workload.recorded.items():
            given[name] = read().to(device)
        for name, x in given.items():
            spec = described.inputs.get(name)
            if spec and list(x.shape) != spec.shape(dimensions):
                raise UsageError(f"{name} is made with the shape {list(x.shape)}, and not {spec.shape(dimensions)}")
            if spec and (x.is_floating_point() or spec.dtype):
                given[name] = x.to(spec.dtype_for(probe.dtype))
            elif isinstance(x, Tensor) and x.dtype == own:
                given[name] = x.to(TORCH_DTYPES[probe.dtype])
        with problem_code.contained():  # A domain is the user's code.
            inputs = {**workload.scalars, **given, **described.draw(probe, given, device)}
        if probe.integers is not None:
            name = probe.integers.input
            if name not in described.integers or probe.integers.pattern == "sentinel":
                inputs[name] = integers.change(inputs[name], probe, name, self.sentinels.get(name))
        case = Case(probe, {name: inputs[name] for name in described.arguments or given}, packing=packing)
        if described.holds and (broken := described.holds(dimensions, case.inputs)):
            raise VoidProbe(f"the inputs break the constraint {one_line(broken, 100)}")
        wanted = TORCH_DTYPES[probe.dtype]
        if probe.dtype not in self.contract.dtypes and all(x.dtype != wanted for x in case.floating.values()):
            raise VoidProbe(f"no input is {self.contract.dtypes[0]}, so none has another dtype to try")
        return case, made

    def _small_sizes(self) -> Sizes:
        """Return small sizes that differ from axis to axis, so that a wrong shape shows."""
        space, described = self._space, self._described
        if described.small is not None:
            return described.small
        if space.only is not None:
            return min(space.only, key=self._largest_operand)
        if (top := described.nominal or space.nearest(space.largest, {})) is None:
            raise UsageError(f"no sizes were found at which {space.broken(space.largest)[0]} holds")
        shrunk = space.shrunk(top, self._largest_operand, ALIGNED_WORK)
        return space.nearest(shrunk, {name: min(n, 5 + at) for at, (name, n) in enumerate(shrunk.items())}) or shrunk

    def _learn(self) -> None:
        """Find the op's side effects, the meaning of its integers, the axes that it mixes, and how its work grows."""
        described, sizes = self._described, self._small_sizes()
        dimensions = set(self._space.dimensions(sizes))
        pools = {kind.bound for kind in described.integers.values() if isinstance(kind, Pages | PaddedRows)}
        if described.may_go_untraced and self._largest_operand(sizes) > _MOST_TRACED:
            self._take_as_declared()
            kept = {axis for y in self.signature.outputs.values() for axis in y.axes.split()}
            self._reduced = dimensions - kept - pools
            return
        probe = Probe(sizes=sizes, dtype=self.contract.dtypes[0], pattern="signed" if described.make is None else "own")
        case, made = self._build(probe, _CPU)
        inputs = dict(described.inputs)
        for name, role in made.items():
            spec = inputs.get(name, role)
            dtype = spec.dtype if role.dtype is None or role.dtype.is_floating_point else role.dtype
            inputs[name] = replace(spec, dtype=dtype, derived=role.derived, is_output=role.is_output)
        self.signature = replace(self.signature, inputs=inputs)
        self._learn_results(case)
        self._growth = Growth([(sizes, self._amounts(probe)), *self._neighbours(probe)])
        results = {name: self.signature.spec_of(name) for name in (*self.signature.outputs, *self.signature.effects)}
        mixed = dimensions
        if described.inputs and self.work(sizes) <= 2 * AFFORDABLE:
            mixed = mixed_axes(self.reference, case, inputs, results)
        dropped = {name for name in dimensions for y in results.values() if name not in y.axes.split()}
        in_inputs = {axis for x in inputs.values() if x.takes_patterns for axis in x.axes.split()}
        kept = {axis for y in results.values() for axis in y.axes.split()}
        self.contained_by = " ".join(name for name in self._space.dimensions(sizes) if name in kept - mixed)
        totals = {kind.bound for kind in described.integers.values() if isinstance(kind, Offsets)}
        self._reduced = (mixed | dropped) & (in_inputs | totals) - pools
        self.batch = self._find_batch(mixed)

    def _learn_results(self, case: Case) -> None:
        described, dimensions = self._described, self._space.dimensions(case.probe.sizes)
        drawn = {name for name, kind in described.integers.items() if isinstance(kind, Indices)}
        outputs = {}
        for name, y in self.learn_behaviour(case, described.source, drawn).items():
            if y is None:
                continue
            spec = TensorSpec() if described.outputs is None else described.outputs[name]
            if described.outputs and list(y.shape) != (wanted := spec.shape(dimensions)):
                raise UsageError(
                    f"at {case.probe.sizes} it returns {name} in the shape {list(y.shape)}, but its shapes say {wanted}"
                )
            if spec.dtype not in (None, y.dtype):
                raise UsageError(f"it returns {name} as {y.dtype}, but {spec.dtype} is declared")
            outputs[name] = replace(spec, dtype=None if y.dtype == TORCH_DTYPES[case.probe.dtype] else y.dtype)
        buffers = {name for name, x in self.signature.inputs.items() if x.is_output}
        compared = () if described.only_returns_count else self.signature.compared
        if unwritten := sorted(buffers - set(compared)) if not described.only_returns_count else ():
            raise UsageError(f"it never writes to its output {unwritten[0]}")
        if not outputs and not compared:
            raise UsageError("it neither returns a tensor nor writes to one")
        written = self.signature.written | buffers
        self.signature = replace(self.signature, outputs=outputs, written=written, compared=compared)
        self.may_alias |= described.only_returns_count and bool(written)
        self._settle_integer_patterns()

    def _take_as_declared(self) -> None:
        own = self.contract.dtypes[0]
        self._output_dtypes = {own: {name: y.dtype_for(own) for name, y in self.signature.outputs.items()}}
        dtypes = {x.dtype_for(own) for x in (*self.signature.inputs.values(), *self.signature.outputs.values())}
        if len(floating := [dtype for dtype in dtypes if dtype.is_floating_point]) > 1:
            self.mixed_roundoff = max(roundoff_of(torch.bfloat16 if is_fp8(dtype) else dtype) for dtype in floating)
        self._settle_integer_patterns()

    def _settle_integer_patterns(self) -> None:
        """Let what is declared of an integer input overrule what was inferred."""
        described = self._described
        found = {name: () if name in described.inputs else each for name, each in self.integer_patterns.items()}
        self.sentinels = {**self.sentinels, **described.sentinels}
        for name, kind in described.integers.items():
            has_sentinel = name in self.sentinels and isinstance(kind, Indices | Pages)
            found[name] = (*kind.patterns, "sentinel") if has_sentinel else kind.patterns
        self.integer_patterns = found

    def _amounts(self, probe: Probe) -> Amounts:
        case = self._build(probe, _CPU)[0]
        with Meter() as meter:
            outputs = self.forward(case, 0)[0]
        tensors: Mapping[str, Tensor | None] = {**case.tensors, **outputs}
        amounts: Amounts = meter.amounts
        amounts.update({("tensor", name): x.numel() for name, x in tensors.items() if x is not None})
        return amounts

    def _neighbours(self, probe: Probe) -> list[tuple[Sizes, Amounts]]:
        """Run the reference with each axis doubled or, failing that, halved."""
        runs = []
        for name, size in probe.sizes.items():
            for wanted in (2 * size, max(size // 2, 1)):
                sizes = self._space.nearest(probe.sizes, {name: wanted})
                if sizes is not None and sizes[name] != size:
                    try:
                        runs.append((sizes, self._amounts(probe.but(sizes=sizes))))
                        break
                    except Exception:
                        continue
        return runs

    def _find_batch(self, mixed: set[str]) -> Batch | None:
        """Return an axis that leads every result, keeps values apart, and shapes nothing else."""
        signature, described = self.signature, self._described
        leading = {(y.axes.split() or [""])[0] for y in signature.outputs.values()}
        if len(leading) != 1 or (axis := leading.pop()) not in self._space.allowed or axis in mixed:
            return None
        others = (*self._space.derived, *(kind.bound for kind in described.integers.values()))
        if any(axis in self._space.axes_behind(expression) for expression in others) or self._has_empty_rows:
            return None
        having = {name: x.axes.split() for name, x in signature.inputs.items() if axis in x.axes.split()}
        is_first = all(axes[0] == axis and axis not in axes[1:] for axes in having.values())
        return Batch(axis, tuple(having)) if having and is_first and set(signature.compared) <= set(having) else None

    def _choose_sizes(self) -> None:
        described, growth = self._described, self._growth
        self._plan = plan = SizePlan(described, self.work, growth.calls if growth else lambda _: 0, self._runs_at)
        self.axes = {}
        for name in self._space.allowed:
            reduced = any(name in self._space.axes_behind(each) for each in self._reduced)
            if not described.inputs and growth:
                reduced = growth.lengthens_a_sum(name)
            self.axes[name] = plan.axis(name, reduced)
        if not self.contract.declared_ranges:
            self.constructor_axes = frozenset(self.axes)
        if plan.left_out:
            self.warnings += (f"{plan.left_out} of the workloads' sizes are not run, since all would take too long.",)

    def _runs_at(self, sizes: Sizes) -> bool:
        """Return whether the reference takes these sizes, which only a run can tell if no ranges are declared."""
        if self.contract.declared_ranges:
            return True
        try:
            self.forward(self._build(Probe(sizes=sizes, dtype=self.contract.dtypes[0]), _CPU)[0], 0)
        except Exception:
            return False
        return True
