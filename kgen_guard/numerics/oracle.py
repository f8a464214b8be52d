"""What a probe's outputs should be, and within what budget. Runs only in the verifier's process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from kgen_guard.core.errors import is_out_of_memory
from kgen_guard.core.records import Probe
from kgen_guard.core.text import one_line
from kgen_guard.numerics.budget import spread
from kgen_guard.numerics.derivation import Derivation, ExpectedOutputs, floating, oracle_precision
from kgen_guard.numerics.result_cache import ResultCache
from kgen_guard.numerics.unread import with_unread_poisoned
from kgen_guard.ops import integers
from kgen_guard.ops.base import Case, Op, Outputs, VoidProbe
from kgen_guard.ops.signature import TORCH_DTYPES
from kgen_guard.toolchain.floats import rms, roundoff_of

Reference = Callable[[Case], Outputs]
_T = TypeVar("_T")

LARGE = 2**20
"""Probes with more work than this are built and judged on the GPU, if there is one, and are not cached."""
_SLICE = 2**25
_ORDINARY = ("own", "signed")
_CACHE = ResultCache(2**29)
_FUZZ_CACHE = ResultCache(2**27)
"""For probes that few candidates share. In the other cache they would push out those that all share."""
_SWITCHES = threading.RLock()


@contextmanager
def _plain_arithmetic(case: Case) -> Iterator[None]:
    """On a GPU, switch off TF32 and cuDNN, which may pick Winograd or FFT. The caller's switches are restored."""
    if not any(x.is_cuda for x in case.floating.values()):
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with _SWITCHES:
        before = matmul.fp32_precision, cudnn.enabled
        matmul.fp32_precision, cudnn.enabled = "ieee", False
        try:
            yield
        finally:
            matmul.fp32_precision, cudnn.enabled = before


@dataclass
class Oracle:
    """Runs an op's reference in float64, and derives how far from that a correct kernel may land."""

    op: Op
    device: str
    frozen_weights: frozenset[str] = field(default_factory=frozenset)
    """Weights that the candidate has no counterpart for. They stay at their initial values."""
    remembers: bool = True
    """Results are kept by probe, which is right only while every case is just as its probe built it."""
    probes_are_shared: bool = True
    """Whether other candidates are likely to get the probes that are being asked for."""

    def is_large(self, probe: Probe) -> bool:
        return self.op.work(probe.sizes) > LARGE

    def case(self, probe: Probe) -> Case:
        return self._cached("case", probe, lambda: self._build(probe))

    def exact(self, case: Case) -> Outputs:
        """Return the exact result for the case's already rounded inputs."""
        return self.run(self.op.reference, case.widened(oracle_precision(self.op, case)))

    def exact_cached(self, case: Case) -> Outputs:
        """Return `exact`, cached, for a case that is just as its probe built it."""
        return self._cached("exact", case.probe, lambda: self.exact(case))

    def native(self, case: Case) -> Outputs:
        """Run the reference as the loose check does, in the inputs' own dtypes."""
        return self._cached("native", case.probe, lambda: self.run(self.op.reference, case))

    def expected(self, case: Case, tf32: bool = False, thorough: bool = False) -> ExpectedOutputs:
        """Return the oracle's outputs with their budgets. `tf32` grants TF32's rounding of fp32 operands."""
        key = ("expected", tf32, thorough)
        return self._cached(key, case.probe, lambda: self.derive(self.op.reference, case, tf32, thorough))

    def pieces(self, case: Case, tf32: bool, thorough: bool) -> Iterator[tuple[slice | None, Case, ExpectedOutputs]]:
        """Yield the expected outputs of a case, in slices of its batch if it is too large to hold in float64."""
        batch, work = self.op.batch, self.op.work(case.probe.sizes)
        if batch is None or work <= _SLICE:
            yield None, case, self.expected(case, tf32, thorough)
            return
        count = case.probe.sizes[batch.axis]
        step = max(count * _SLICE // work, 1)
        for start in range(0, count, step):
            rows = slice(start, start + step)
            part = case.with_values({name: case.inputs[name][rows] for name in batch.inputs if name in case.inputs})
            yield rows, part, self.derive(self.op.reference, part, tf32, thorough)

    @staticmethod
    def run(reference: Callable[[Case], _T], case: Case) -> _T:
        """Call a reference in plain arithmetic. Raises VoidProbe if it raises."""
        try:
            with torch.no_grad(), _plain_arithmetic(case):
                return reference(case)
        except VoidProbe:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise torch.OutOfMemoryError(str(error)) from error
            raise VoidProbe(f"the reference raises {one_line(repr(error), 160)}") from error

    def derive(
        self, reference: Reference, case: Case, tf32: bool, thorough: bool, gradient_length: int | None = None
    ) -> ExpectedOutputs:
        """Run `reference` exactly, then in fp32 and under injected rounding, to see what rounding costs.

        One run under injected rounding can miss an element that is ill-conditioned all on its own, such as
        the only one near a threshold. `thorough` makes many. `gradient_length` says that the results are
        gradients, and how long their longest sum is.
        """
        op, probe, are_gradients = self.op, case.probe, gradient_length is not None
        derivation = Derivation(op, partial(self.run, reference), case, tf32, thorough, are_gradients)
        ordinary = {} if are_gradients else self._ordinary_scales(probe)
        length = gradient_length or op.reduced_length(probe.sizes)
        if probe.integers and probe.integers.pattern in integers.DRAWN:  # Repeated indices lengthen a scattered sum.
            length = max(length, case.inputs[probe.integers.input].numel())
        expected = derivation.expected(ordinary, length)
        if not are_gradients and probe.sizes != op.aligned:
            self._budget_vanished_outputs(expected, probe, tf32)
        return expected

    def _budget_vanished_outputs(self, expected: ExpectedOutputs, probe: Probe, tf32: bool) -> None:
        """Give an output that is all zero at these sizes the budget that it has at the aligned ones.

        The loss over one class is such an output. The reference's terms cancel exactly, so no jitter moves it, but a
        correct kernel's terms may differ by a rounding.
        """
        for name, one in expected.items():
            if one is not None and one.value.is_floating_point() and one.value.numel() and not one.value.any():
                with suppress(VoidProbe):
                    if usual := self.expected(self.case(probe.but(sizes=self.op.aligned)), tf32).get(name):
                        one.budget.clamp_(min=rms(usual.budget))

    def layer_noise(self, case: Case) -> dict[str, Tensor]:
        """Return how far each output of a composite op moves when its layers round to the probe's dtype."""
        derivation = Derivation(self.op, partial(self.run, self.op.reference), case, False, thorough=True)
        deviations = derivation.deviations(0.0, roundoff_of(TORCH_DTYPES[case.probe.dtype]))
        return {name: spread(deviation) for name, deviation in deviations.items()}

    def _ordinary_scales(self, probe: Probe) -> dict[str, float]:
        """Return each output's size on ordinary inputs. An error that is negligible there is negligible anywhere."""
        if probe.pattern in _ORDINARY:
            return {}
        dtype = "fp32" if self.op.contract.declared_ranges else self.op.contract.dtypes[0]
        plain = Probe(sizes=probe.sizes, dtype=dtype, seed=probe.seed, pattern="signed", variant=probe.variant)

        def scales() -> dict[str, float]:
            try:
                outputs = self.exact(self.case(plain))
            except VoidProbe:
                return {}
            return {name: rms(y) for name, y in floating(outputs).items()}

        return self._cached("scales", plain, scales)

    def _build(self, probe: Probe) -> Case:
        device = torch.device(self.device if self.is_large(probe) else "cpu")
        case = self.op.build(probe, device)
        if self.frozen_weights and probe.moved_weights:
            initial = self.op.build(probe.but(moved_weights=False), device).weights
            case = case.with_values({name: initial[name] for name in self.frozen_weights & set(initial)})
        return self.run(partial(with_unread_poisoned, self.op), case) if probe.poison_unread else case

    def _cached(self, what: object, probe: Probe, compute: Callable[[], _T]) -> _T:
        if self.is_large(probe) or not self.remembers:
            return compute()
        key = (what, self.op.cache_key, self.frozen_weights, probe.model_dump_json())
        return (_CACHE if self.probes_are_shared or key in _CACHE else _FUZZ_CACHE).get(key, compute)


def values_of(probe: Probe) -> Probe:
    """Return the probe without the fields that leave its values alone, so that equal values share one oracle run."""
    keeps_layout = probe.layout == "expanded"
    keeps_target = keeps_layout or probe.pattern not in _ORDINARY
    return probe.but(
        layout=probe.layout if keeps_layout else "contiguous",
        target=probe.target if keeps_target else None,
        config=None,
        repeats=1,
    )
