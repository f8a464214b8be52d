"""The interface between an op and the verifier."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import UPSTREAM, DType, Pattern, Probe
from kgen_guard.core.text import one_line
from kgen_guard.toolchain.weights import Weight

INIT_SEED = 42
"""Seeds the constructors of the reference and of the candidate alike."""

Sizes = dict[str, int]
Outputs = dict[str, Tensor | None]
TORCH_DTYPES: dict[DType, torch.dtype] = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


class VoidProbe(Exception):
    """The probe says nothing about the candidate, because the reference itself cannot handle it."""


@dataclass(frozen=True)
class Axis:
    nominal: int
    """The op's nominal size, at which the loose check runs."""
    aligned: int
    """A small size that is friendly to tiles, for the probes that vary something else."""
    ragged: int
    """A small size that no tile divides."""
    long: int
    """The longest size worth probing."""
    limit: int
    """The top of the declared range. A candidate may refuse larger sizes."""
    reduced: bool = False


@dataclass(frozen=True)
class Case:
    """The concrete arguments that a probe stands for."""

    probe: Probe
    inputs: dict[str, Any]
    weights: dict[str, Tensor] = field(default_factory=dict)
    init: tuple[Any, ...] = ()
    """Constructor arguments, where the candidate is a module."""
    training: bool = True

    @property
    def floating(self) -> dict[str, Tensor]:
        named = {**self.inputs, **self.weights}
        return {name: x for name, x in named.items() if isinstance(x, Tensor) and x.is_floating_point()}

    def with_values(self, changes: Mapping[str, Tensor]) -> Case:
        return replace(
            self,
            inputs={name: changes.get(name, value) for name, value in self.inputs.items()},
            weights={name: changes.get(name, value) for name, value in self.weights.items()},
        )

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Case:
        """The case with `function` applied to every floating input and weight."""
        return self.with_values({name: function(x) for name, x in self.floating.items()})


@dataclass(frozen=True)
class Batch:
    """An axis along which samples are independent. It is dimension 0 of every output and of `inputs`."""

    axis: str
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class Adjoint:
    """Declares an op to be the backward of `forward`."""

    forward: Callable[[Case], Tensor]
    """The scalar whose gradients the op returns: the forward's outputs, weighted by `upstream`."""
    gradient_of: dict[str, str]
    """For each output, the input that it differentiates, if that is an input of the backward too."""
    upstream: tuple[str, ...]


class Op(ABC):
    name: str
    entry: str
    """The function or class that a candidate defines."""
    fingerprint: str
    selector: tuple[str, ...] = ()
    """The command-line arguments that name this op."""
    preamble = ""
    """Imports that a candidate may rely on without repeating them."""
    axes: dict[str, Axis]
    dtypes: tuple[DType, ...] = ("fp32", "fp16", "bf16")
    """The declared dtypes, the op's own first. A candidate may refuse the others."""
    is_module = False
    """Modules may leave layers to torch and refuse non-contiguous inputs. Functions may do neither."""
    variants: tuple[str, ...] = ()
    base_variant: str | None = None
    """The variant in which every input is present."""
    extra_patterns: tuple[Pattern, ...] = ()
    """Patterns that lie outside most domains but inside this one."""
    gates_by_channel: tuple[str, ...] = ()
    """Inputs whose channels, along the last axis, may lie at opposite ends of their domain."""
    roundoff: Mapping[DType, float] = {}
    """By dtype, the relative error to which a correct kernel may round its intermediates."""
    is_composite = False
    """Whether the reference is a chain of torch layers, each of which rounds its result."""
    rounds_statistics = False
    """Whether results hinge on a statistic, such as a mean, that any kernel rounds to fp32. Jittered inputs move
    that statistic along with them, so they do not show what its rounding costs."""
    batch: Batch | None = None
    adjoint: Adjoint | None = None
    int64_offset: tuple[Probe, ...] = ()
    """Probes that reach offsets past 2^31 or grids past 65,535, on a GPU with room."""
    usual: tuple[Sizes, ...] = ()
    """Sizes in common use at which kernels compile other code, as changes to the base sizes."""
    warnings: tuple[str, ...] = ()
    may_modify: frozenset[str] = frozenset()
    """Inputs and buffers that the reference itself writes to."""
    buffers: frozenset[str] = frozenset()
    """The weights that are not trained."""
    has_many_layers = False
    """Whether the reference does more than one arithmetic operation."""
    draws_randomly = False
    """Whether the forward pass calls `torch.rand` or `randn`. The candidate is then given the same numbers."""
    may_alias = False
    """Whether the reference returns a view of an input."""

    @property
    def entry_names(self) -> tuple[str, ...]:
        """Models often keep the reference's class name."""
        return (self.entry, "Model") if self.is_module else (self.entry,)

    @property
    def fastest_dtype(self) -> DType:
        return self.dtypes[-1]

    @property
    def cache_key(self) -> object:
        """Equal only for ops that give equal results."""
        return self.fingerprint

    @property
    def nominal(self) -> Sizes:
        return {name: axis.nominal for name, axis in self.axes.items()}

    @property
    def emulated(self) -> Sizes:
        """The own sizes, shrunk as far as emulation needs."""
        return self.nominal

    @property
    def compile_only(self) -> Sizes:
        """The own sizes, shrunk as far as a CPU's memory needs."""
        return self.nominal

    @property
    def aligned(self) -> Sizes:
        return {name: axis.aligned for name, axis in self.axes.items()}

    @property
    def ragged(self) -> Sizes:
        return {name: axis.ragged for name, axis in self.axes.items()}

    def declares(self, probe: Probe) -> bool:
        """Whether a candidate must accept the probe."""
        return (
            probe.dtype in self.dtypes
            and (probe.layout == "contiguous" or not self.is_module)
            and all(size <= self.axes[name].limit for name, size in probe.sizes.items())
        )

    def require(self, probe: Probe) -> None:
        """Refuse a probe from outside that does not fit this op."""
        if set(probe.sizes) != set(self.axes) or min(probe.sizes.values(), default=1) < 1:
            raise UsageError(f"a probe for {self.name} needs a positive size for each of: {', '.join(self.axes)}")
        if probe.variant not in (None, *self.variants):
            raise UsageError(f"{self.name} has no variant '{one_line(probe.variant or '', 60)}'")
        if probe.target not in (None, UPSTREAM, *self.operands()):
            raise UsageError(f"{self.name} has no floating input '{one_line(probe.target or '', 60)}'")

    def scale_floors(self, case: Case, outputs: Outputs) -> dict[str, float]:
        """For outputs that are differences of larger terms, the size of those terms."""
        return {}

    def amplification(self, case: Case) -> float:
        """By how much the op's tensor-core form magnifies rounding on these inputs, beyond the op itself."""
        return 1.0

    def selection(self, case: Case) -> Callable[[Tensor], Tensor] | None:
        """For an op that returns indices, the function from indices to the values that they pick."""
        return None

    def by_keyword(self) -> frozenset[str]:
        """The inputs that are passed by keyword. The others are passed in order."""
        return frozenset()

    def timing_probe(self) -> Probe:
        return Probe(sizes=self.nominal, dtype=self.dtypes[0], variant=self.base_variant)

    def rollable(self, case: Case) -> dict[str, int]:
        """The inputs that stay valid when their elements are rotated by a multiple of the given number."""
        samples = {name: case.inputs[name][0].numel() for name in self.batch.inputs} if self.batch else {}
        return samples | {name: 1 for name in self.unconstrained() if name in case.inputs}

    def scalars(self, case: Case) -> dict[str, float]:
        """The value of each real keyword argument, given or left at its default."""
        return {}

    @abstractmethod
    def baseline(self) -> tuple[str, str]:
        """The name and the source of the candidate that others are timed against."""

    @abstractmethod
    def statement(self) -> str:
        """The op's specification in Markdown, for people and prompts."""

    @abstractmethod
    def resized(self, start: Sizes, changes: Sizes) -> Sizes | None:
        """Valid and affordable sizes close to `start` with `changes`, if there are any."""

    @abstractmethod
    def work(self, sizes: Sizes) -> int:
        """The number of elements of the largest tensor, or an equivalent for heavy arithmetic."""

    @abstractmethod
    def reduced_length(self, sizes: Sizes) -> int:
        """The most terms that are summed into one value."""

    @abstractmethod
    def operands(self) -> tuple[str, ...]:
        """The floating inputs that a probe can target."""

    @abstractmethod
    def unconstrained(self) -> tuple[str, ...]:
        """The operands that may hold any real values in any arrangement."""

    def initial_weights(self, sizes: Sizes) -> list[Weight]:
        """A module's floating parameters and buffers, as its seeded constructor leaves them."""
        return []

    @abstractmethod
    def build(self, probe: Probe, device: torch.device) -> Case:
        """The probe's inputs, rounded to its dtype."""

    @abstractmethod
    def reference(self, case: Case) -> Outputs:
        """The right answer, computed in the dtype of the case's tensors, which it leaves intact."""

    @abstractmethod
    def output_dtype(self, name: str, probe: Probe) -> torch.dtype:
        """The dtype that a floating output must have."""

    @abstractmethod
    def output_axes(self, name: str, rank: int) -> tuple[str, ...]:
        """A name for each dimension of an output."""

    @abstractmethod
    def reach(self, case: Case, name: str, touched: Tensor) -> Tensor:
        """Where in an output the case's planted value may spread. The true result moves at `touched`."""
