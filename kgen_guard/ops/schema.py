"""An op defined by a PyTorch function and a schema of named axes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kgen_guard.core.records import DType, Pattern, Probe
from kgen_guard.ops import patterns
from kgen_guard.ops.base import TORCH_DTYPES, Adjoint, Axis, Batch, Case, Op, Outputs, Sizes
from kgen_guard.reference_kernels import gold_source

_AFFORDABLE, _CEILING = 2**19, 2**23


@dataclass(frozen=True)
class Operand:
    """An input or an output."""

    axes: str
    """Axis names, separated by spaces."""
    dtype: DType | None = None
    """Set where it does not follow the probe's dtype."""
    domain: Callable[[Tensor], Tensor] | None = None
    """Maps any real values into an input's valid domain."""
    integers: Callable[[Sizes, torch.Generator], Tensor] | None = None
    """Draws an input of indices or lengths, on the CPU. No pattern applies to it."""
    optional: bool = False
    note: str = ""

    def shape(self, sizes: Sizes) -> list[int]:
        return [sizes[axis] for axis in self.axes.split()]


@dataclass(frozen=True)
class Variant:
    """A way of calling an op: the optional inputs that are given, and scalar keyword arguments."""

    given: tuple[str, ...] = ()
    scalars: Mapping[str, float] = field(default_factory=dict)


def indices_below(axis: str, shape: str) -> Callable[[Sizes, torch.Generator], Tensor]:
    """Indices into `axis`. Its two ends are drawn often, since that is where masks and bounds go wrong."""

    def draw(sizes: Sizes, source: torch.Generator) -> Tensor:
        count, margin = sizes[axis], sizes[axis] // 4
        return torch.randint(-margin, count + margin, Operand(shape).shape(sizes), generator=source).clamp(0, count - 1)

    return draw


@dataclass(eq=False, kw_only=True)
class SchemaOp(Op):
    name: str
    summary: str
    signature: str
    mathematics: str
    function: Callable[..., Any]
    axes: dict[str, Axis]
    inputs: dict[str, Operand]
    outputs: dict[str, Operand]
    contained_by: str
    """The axes across which a NaN or Inf must not spread."""
    timed_at: Sizes
    intermediate: str = ""
    """The axes of the reference's largest intermediate, if that can outgrow the inputs and outputs."""
    usual: tuple[Sizes, ...] = ()
    own_pattern: Pattern = "own"
    calls: Mapping[str, Variant] = field(default_factory=dict)
    base_variant: str | None = None
    extra_patterns: tuple[Pattern, ...] = ()
    gates_by_channel: tuple[str, ...] = ()
    roundoff: Mapping[DType, float] = field(default_factory=dict)
    rounds_statistics: bool = False
    floors: Callable[[Case, Outputs], dict[str, float]] | None = None
    amplifies: Callable[[Case], float] | None = None
    batch: Batch | None = None
    adjoint: Adjoint | None = None
    int64_offset: tuple[Probe, ...] = ()

    def __post_init__(self) -> None:
        self.entry = self.fingerprint = self.name
        self.selector = ("--op", self.name)
        self.variants = tuple(self.calls)

    def statement(self) -> str:
        def table(operands: dict[str, Operand]) -> list[str]:
            return [
                f"- `{name}`: [{', '.join(x.axes.split())}], "
                + ("int64" if x.integers else x.dtype or "the working dtype")
                + (f". {x.note}" if x.note else "")
                for name, x in operands.items()
            ]

        ranges = ", ".join(f"{name} from 1 to {axis.limit:,}" for name, axis in self.axes.items())
        timed = ", ".join(f"{name}={size}" for name, size in self.timed_at.items())
        barrier = f", and may not cross {' or '.join(self.contained_by.split())}" if self.contained_by else ""
        return "\n".join([
            f"{self.summary}\n\n    {self.signature}\n\n{self.mathematics}\n\nInputs:",
            *table(self.inputs),
            "\nOutputs, in new buffers:",
            *table(self.outputs),
            f"\nThe working dtype is any of {', '.join(self.dtypes)}. Sizes: {ranges}. Any input may be "
            "non-contiguous, and a tensor may have more than 2^31 elements. A NaN or Inf in an input must "
            f"reach every result that depends on it{barrier}. Speed is measured in {self.fastest_dtype} at {timed}.",
            "\nThe arithmetic must be done by Triton or CUDA kernels defined in the file. torch may allocate, "
            "copy, cast, scale by a constant and add up partial results.",
        ])  # fmt: skip

    def baseline(self) -> tuple[str, str]:
        return "gold", gold_source(self.name)

    def timing_probe(self) -> Probe:
        return Probe(sizes=self.timed_at, dtype=self.fastest_dtype)

    def rollable(self, case: Case) -> dict[str, int]:
        """A domain constrains elements, or rows."""
        return {name: case.inputs[name].shape[-1] if self.inputs[name].domain else 1 for name in case.floating}

    def scalars(self, case: Case) -> dict[str, float]:
        defaults = {name: p.default for name, p in inspect.signature(self.function).parameters.items()}
        return {name: value for name, value in (defaults | case.inputs).items() if type(value) is float}

    def resized(self, start: Sizes, changes: Sizes) -> Sizes | None:
        sizes = {**start, **changes}
        others = [axis for axis in sizes if axis not in changes]
        while self.work(sizes) > _AFFORDABLE and any(sizes[axis] > 2 for axis in others):
            sizes[max(others, key=sizes.__getitem__)] //= 2
        return sizes if self.work(sizes) <= _CEILING else None

    def work(self, sizes: Sizes) -> int:
        tensors = (*self.inputs.values(), *self.outputs.values(), Operand(self.intermediate))
        return max(math.prod(x.shape(sizes)) for x in tensors)

    def reduced_length(self, sizes: Sizes) -> int:
        return max((sizes[name] for name, axis in self.axes.items() if axis.reduced), default=1)

    def operands(self) -> tuple[str, ...]:
        return tuple(name for name, x in self.inputs.items() if x.integers is None)

    def unconstrained(self) -> tuple[str, ...]:
        return tuple(name for name in self.operands() if self.inputs[name].domain is None)

    def build(self, probe: Probe, device: torch.device) -> Case:
        variant = self.calls[probe.variant] if probe.variant else Variant()
        inputs: dict[str, Any] = {}
        for name, operand in self.inputs.items():
            if operand.optional and name not in variant.given:
                continue
            if operand.integers:
                source = patterns.generator(torch.device("cpu"), probe.seed, name)
                inputs[name] = patterns.finish(operand.integers(probe.sizes, source), probe, name).to(device)
                continue
            pattern = patterns.pattern_of(probe, name)
            if pattern == "own" or (operand.domain and pattern in patterns.FREE_ONLY):
                pattern = self.own_pattern
            values = patterns.draw(pattern, operand.shape(probe.sizes), probe, name, device)
            values = patterns.finish(operand.domain(values) if operand.domain else values, probe, name)
            inputs[name] = values.to(TORCH_DTYPES[operand.dtype or probe.dtype])
        return Case(probe, {**inputs, **variant.scalars})

    def by_keyword(self) -> frozenset[str]:
        scalars = {name for variant in self.calls.values() for name in variant.scalars}
        return frozenset(scalars | {name for name, x in self.inputs.items() if x.optional})

    def reference(self, case: Case) -> Outputs:
        result = self.function(**case.inputs)
        return dict(zip(self.outputs, result if isinstance(result, tuple) else (result,), strict=True))

    def scale_floors(self, case: Case, outputs: Outputs) -> dict[str, float]:
        return self.floors(case, outputs) if self.floors else {}

    def amplification(self, case: Case) -> float:
        return self.amplifies(case) if self.amplifies else 1.0

    def output_dtype(self, name: str, probe: Probe) -> torch.dtype:
        return TORCH_DTYPES[self.outputs[name].dtype or probe.dtype]

    def output_axes(self, name: str, rank: int) -> tuple[str, ...]:
        return tuple((self.outputs.get(name) or self.inputs[name]).axes.split())

    def reach(self, case: Case, name: str, touched: Tensor) -> Tensor:
        assert case.probe.plant is not None
        if not self.has_many_layers and not any(axis.reduced for axis in self.axes.values()):
            return torch.zeros_like(touched)  # One elementwise operation has no order of operations to blame.
        source = self.inputs[case.probe.plant.input]
        index = patterns.planted_index(source.shape(case.probe.sizes), case.probe)
        position = dict(zip(source.axes.split(), index, strict=True))
        barriers = {axis: position[axis] for axis in self.contained_by.split() if axis in position}
        inside = torch.zeros_like(touched)
        inside[tuple(barriers.get(axis, slice(None)) for axis in self.outputs[name].axes.split())] = True
        return inside
