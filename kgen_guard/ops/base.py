"""The interface between an op and the verifier."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from kgen_guard.core.contract import Contract
from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import UPSTREAM, DType, IntegerPattern, Pattern, Probe
from kgen_guard.core.text import one_line
from kgen_guard.ops.selections import Selection, Selections
from kgen_guard.ops.signature import Signature, Sizes
from kgen_guard.toolchain.packing import Packing
from kgen_guard.toolchain.weights import Weight

INIT_SEED = 42
"""Seeds the constructors of the reference and of the candidate alike."""

EVAL, DROPOUT, THIRD_CALL = "in eval mode", "with dropout on", "on its third call"
"""The variants of a module."""

Outputs = dict[str, Tensor | None]


class VoidProbe(Exception):
    """The probe says nothing about the candidate, because the reference itself cannot handle it."""


@dataclass(frozen=True)
class Axis:
    """The sizes at which one named dimension is probed."""

    nominal: int
    """The size that the op is defined at, where the loose check runs."""
    aligned: int
    """A small size that is friendly to tiles, for the probes that vary something else."""
    ragged: int
    """A small size that no tile divides."""
    long: int
    """The longest size worth probing."""
    limit: int
    """The top of the declared range. A candidate may refuse larger sizes."""
    reduced: bool = False
    """Whether terms are summed along it."""


@dataclass(frozen=True)
class Case:
    """The concrete arguments that a probe stands for."""

    probe: Probe
    inputs: dict[str, Any]
    weights: dict[str, Tensor] = field(default_factory=dict)
    init: tuple[Any, ...] = ()
    """Constructor arguments, where the candidate is a module."""
    training: bool = True
    calls: int = 1
    """How often a new instance is called on these inputs. The last call gives the result."""
    precision: torch.dtype | None = None
    """Set once the case is widened: the reference then computes in this dtype, whichever it asks for."""
    packing: Packing | None = None
    """Set if the inputs are passed as one nested argument."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in {**self.inputs, **self.weights}.items() if isinstance(x, Tensor)}

    @property
    def device(self) -> torch.device:
        return next((x.device for x in self.tensors.values()), torch.device("cpu"))

    @property
    def floating(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.tensors.items() if x.is_floating_point()}

    def with_values(self, changes: Mapping[str, Tensor]) -> Case:
        return replace(
            self,
            inputs={name: changes.get(name, value) for name, value in self.inputs.items()},
            weights={name: changes.get(name, value) for name, value in self.weights.items()},
        )

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Case:
        """Return the case with `function` applied to every floating input and weight."""
        return self.with_values({name: function(x) for name, x in self.floating.items()})

    def widened(self, precision: torch.dtype) -> Case:
        """Return the case with the same values in fp32 or float64."""
        return replace(self.mapped(lambda x: x.to(precision)), precision=precision)

    def cloned(self) -> Case:
        return self.with_values({name: x.clone() for name, x in self.tensors.items()})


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
    signature: Signature
    contract = Contract()
    fingerprint: str
    """Changes when the op's definition does, so that a run folder is not resumed with another op."""
    selector: tuple[str, ...] = ()
    """The command-line arguments that name this op."""
    axes: dict[str, Axis]
    variants: tuple[str, ...] = ()
    """The names of other ways to call the op, such as with an initial state or in eval mode."""
    base_variant: str | None = None
    """The variant in which every input is present."""
    default_variant: str | None = None
    """The variant in which the op is ordinarily called."""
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
    """Sizes in common use at which kernels compile other code, as changes to the aligned sizes."""
    warnings: tuple[str, ...] = ()
    buffers: frozenset[str] = frozenset()
    """The weights that are not trained."""
    has_many_layers = False
    """Whether the reference does more than one arithmetic operation."""
    draws_randomly = False
    """Whether the forward pass calls `torch.rand` or `randn`. The candidate is then given the same numbers."""
    mixed_roundoff = 0.0
    """If the reference mixes floating dtypes, the roundoff to which a kernel may narrow the operands of products."""
    quantises = False
    """Whether the reference rounds values to integers or to fp8."""
    is_stateful = False
    """Whether a call leaves state that changes the next call's result."""
    integer_patterns: Mapping[str, tuple[IntegerPattern, ...]] = {}
    """For each integer input, the patterns that keep it valid."""
    constructor_axes: frozenset[str] = frozenset()
    """The axes that a module's constructor is told. A kernel may refuse sizes of them that the task does not use."""
    may_alias = False
    """Whether the reference returns a view of an input."""
    gives_minus_infinity = False
    """Whether -inf is a right result on ordinary inputs, as a masked logit or the log of an empty sum is."""
    checker: Callable[[Case, Outputs], str | None] | None = None
    """The task's own test, where many results are right. It says what is wrong, in place of the comparison."""

    @property
    def fastest_dtype(self) -> DType:
        return self.contract.dtypes[-1]

    @property
    def cache_key(self) -> object:
        """The key of the op's results in the oracle's cache."""
        return self.fingerprint

    @property
    def nominal(self) -> Sizes:
        return {name: axis.nominal for name, axis in self.axes.items()}

    @property
    def emulated(self) -> Sizes:
        """The nominal sizes, shrunk as far as emulation needs."""
        return self.nominal

    @property
    def compile_only(self) -> Sizes:
        """The nominal sizes, shrunk to fit a CPU's memory, for calls that compile kernels and run none."""
        return self.nominal

    @property
    def aligned(self) -> Sizes:
        return {name: axis.aligned for name, axis in self.axes.items()}

    @property
    def ragged(self) -> Sizes:
        return {name: axis.ragged for name, axis in self.axes.items()}

    @property
    def task_sizes(self) -> list[Sizes]:
        """The sizes that the task uses, the nominal ones first. The others may also set constants that are no axes."""
        return [self.nominal]

    def dimensions(self, sizes: Sizes) -> Sizes:
        """Return the size of every dimension of the op's tensors, including the constant and the derived ones."""
        return sizes

    def capped(self, most: int) -> Sizes:
        """Return valid sizes that are nominal on every axis of up to `most`, and about `most` on the others."""
        return {name: min(axis.nominal, most) for name, axis in self.axes.items()}

    def declares(self, probe: Probe) -> bool:
        """Return whether a candidate must accept the probe."""
        return (
            probe.dtype in self.contract.dtypes
            and (probe.layout == "contiguous" or self.contract.strided_inputs)
            and self.in_range(probe.sizes)
        )

    def in_range(self, sizes: Sizes) -> bool:
        return sizes in self.task_sizes or all(sizes[name] <= axis.limit for name, axis in self.axes.items())

    def casts(self, dtype: DType) -> dict[torch.dtype, torch.dtype]:
        """Return the dtype that a probe in `dtype` gives to inputs and weights, by their own. Others keep theirs."""
        return {}

    def output_dtype(self, name: str, case: Case) -> torch.dtype:
        """Return the dtype that a floating output must have for this case's probe."""
        return self.signature.outputs[name].dtype_for(case.probe.dtype)

    def require(self, probe: Probe) -> None:
        """Raise UsageError if a probe that a user gave does not fit this op."""
        named = any(probe.sizes.keys() == sizes.keys() for sizes in self.task_sizes)
        if not named or min(probe.sizes.values(), default=1) < 1:
            raise UsageError(f"a probe for {self.name} needs a positive size for each of: {', '.join(self.axes)}")
        if probe.variant not in (None, *self.variants):
            raise UsageError(f"{self.name} has no variant '{one_line(probe.variant or '', 60)}'")
        if probe.target not in (None, UPSTREAM, *self.signature.floating):
            raise UsageError(f"{self.name} has no floating input '{one_line(probe.target or '', 60)}'")
        if probe.integers and probe.integers.pattern not in self.integer_patterns.get(probe.integers.input, ()):
            raise UsageError(
                f"{self.name} cannot have {one_line(f'{probe.integers.pattern} {probe.integers.input}', 80)}"
            )

    def scale_floors(self, case: Case, outputs: Outputs) -> dict[str, float]:
        """Return the size of the terms of each output that is a difference of larger terms."""
        return {}

    def amplification(self, case: Case) -> float:
        """Return by how much the op's tensor-core form magnifies rounding on these inputs, beyond the op itself."""
        return 1.0

    def selection(self, case: Case) -> Selection | None:
        """Return what the indices that the op returns were chosen from, if it returns any."""
        with torch.no_grad(), Selections() as selections:
            outputs = self.reference(case.widened(torch.float64))
        picker: Selection | None = selections.picker([y for y in outputs.values() if y is not None])
        return picker

    def timing_probe(self) -> Probe:
        return Probe(sizes=self.nominal, dtype=self.contract.dtypes[0], variant=self.base_variant)

    def rollable(self, case: Case) -> dict[str, int]:
        """Return the inputs that stay valid when their elements are rotated by a multiple of the given number."""
        samples = {name: case.inputs[name][0].numel() for name in self.batch.inputs} if self.batch else {}
        return samples | {name: 1 for name in self.signature.unconstrained if name in case.inputs}

    def scalars(self, case: Case) -> dict[str, float]:
        """Return the value of each real keyword argument, given or left at its default."""
        return {}

    @abstractmethod
    def reference_source(self) -> str:
        """Return the PyTorch reference as a candidate, to time others against where there is no gold kernel."""

    @abstractmethod
    def statement(self) -> str:
        """Return the op's specification in Markdown, for people and prompts."""

    @abstractmethod
    def resized(self, start: Sizes, changes: Sizes) -> Sizes | None:
        """Return valid and affordable sizes close to `start` with `changes`, if there are any."""

    @abstractmethod
    def work(self, sizes: Sizes) -> int:
        """Return the number of elements of the largest tensor, or an equivalent for heavy arithmetic."""

    def largest_tensor(self, sizes: Sizes) -> int:
        """Return the number of elements of the largest tensor, an intermediate one included. It may be too high."""
        return self.work(sizes)

    @abstractmethod
    def reduced_length(self, sizes: Sizes) -> int:
        """Return the most terms that are summed into one value."""

    def initial_weights(self, sizes: Sizes) -> list[Weight]:
        """Return a module's floating parameters and buffers, as its seeded constructor leaves them."""
        return []

    @abstractmethod
    def build(self, probe: Probe, device: torch.device) -> Case:
        """Return the probe's inputs, rounded to its dtype."""

    @abstractmethod
    def reference(self, case: Case) -> Outputs:
        """Return the right answer, computed in the dtype of the case's tensors, which it leaves intact."""

    @abstractmethod
    def reach(self, case: Case, name: str, touched: Tensor) -> Tensor:
        """Return where in an output the planted value may spread. `touched` is where the true result changes."""
