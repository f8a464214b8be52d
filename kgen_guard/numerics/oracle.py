"""What a probe's outputs should be, and within what budget. Runs only in the verifier's process."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from kgen_guard.core.errors import is_out_of_memory
from kgen_guard.core.records import Probe
from kgen_guard.core.text import one_line
from kgen_guard.numerics.budget import Expected, budget, growth, spread
from kgen_guard.numerics.perturb import FP32_ROUNDOFF, TF32_ROUNDOFF, RoundEachLayer, jitter
from kgen_guard.ops import patterns
from kgen_guard.ops.base import Case, Op, Outputs, VoidProbe
from kgen_guard.ops.signature import TORCH_DTYPES
from kgen_guard.toolchain.floats import rms, roundoff_of

ExpectedOutputs = dict[str, Expected | None]
Reference = Callable[[Case], Outputs]
_T = TypeVar("_T")

LARGE = 2**20
"""Probes with more work than this are built and judged on the GPU, if there is one, and are not cached."""
_SLICE = 2**25
_CACHE_ELEMENTS = 2**25
_THOROUGH_RUNS = 12
_KINK_REACH = 8
"""A gradient jumps where a relu's input changes sign, and a kernel's forward error may be several roundings. So
gradients are jittered this much harder, and the movement is divided by as much. Smooth ones get the same budget."""
_NOISE_ROOM = 100
"""Where the fp32 reference has no digit of a gradient right, its error is one draw of a noise whose size varies with
the order of operations. A candidate's is held to that size, give or take this factor."""
_ORDINARY = ("own", "signed")


class _Cache:
    """The most recent results of all ops, so that a second candidate for an op costs no oracle runs."""

    def __init__(self) -> None:
        self._entries: OrderedDict[object, tuple[Any, int]] = OrderedDict()
        self._elements = 0
        self._lock = threading.Lock()

    def get(self, key: object, elements: int, compute: Callable[[], _T]) -> _T:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                found: _T = self._entries[key][0]
                return found
        value = compute()
        with self._lock:
            if key not in self._entries:
                self._entries[key] = (value, elements)
                self._elements += elements
            while self._elements > _CACHE_ELEMENTS:
                self._elements -= self._entries.popitem(last=False)[1][1]
        return value


_CACHE = _Cache()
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

    def is_large(self, probe: Probe) -> bool:
        return self.op.work(probe.sizes) > LARGE

    def case(self, probe: Probe) -> Case:
        return self._cached("case", probe, lambda: self._build(probe))

    def exact(self, case: Case) -> Outputs:
        """Return the float64 result for the case's already rounded inputs."""
        return self.run(self.op.reference, case.mapped(Tensor.double))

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

    def pieces(self, case: Case, tf32: bool, thorough: bool) -> Iterator[tuple[slice | None, ExpectedOutputs]]:
        """Yield the expected outputs of a case, in slices of its batch if it is too large to hold in float64."""
        batch, work = self.op.batch, self.op.work(case.probe.sizes)
        if batch is None or work <= _SLICE:
            yield None, self.expected(case, tf32, thorough)
            return
        count = case.probe.sizes[batch.axis]
        step = max(count * _SLICE // work, 1)
        for start in range(0, count, step):
            rows = slice(start, start + step)
            part = case.with_values({name: case.inputs[name][rows] for name in batch.inputs if name in case.inputs})
            yield rows, self.derive(self.op.reference, part, tf32, thorough)

    @staticmethod
    def run(reference: Reference, case: Case) -> Outputs:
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
        are_gradients = gradient_length is not None
        probe, wide = case.probe, case.mapped(Tensor.double)
        exact = self.run(reference, wide)
        floats = _floating(exact)
        dtypes = {name: self._dtype(name, case) for name in floats}
        single = _floating(self.run(reference, case.mapped(Tensor.float)))
        for name, y in floats.items():
            self._require_representable(y, single[name], dtypes[name], probe)
        tf32_roundoff = TF32_ROUNDOFF if tf32 and probe.dtype == "fp32" else 0.0
        inner = max(self.op.roundoff.get(probe.dtype, 0.0), tf32_roundoff)
        storage = max(inner, roundoff_of(TORCH_DTYPES[probe.dtype]))
        runs = _THOROUGH_RUNS if thorough else 1
        reach = _KINK_REACH if are_gradients else 1
        shaken = self._deviations(reference, wide, floats, reach * FP32_ROUNDOFF, reach * FP32_ROUNDOFF, runs)
        fp32_deviation = {name: deviation.div_(reach) for name, deviation in shaken.items()}
        inner_deviation = {}
        if inner or (self.op.is_composite and storage > FP32_ROUNDOFF):
            inner_deviation = self._deviations(reference, wide, floats, inner, storage, runs)
        if inner >= TF32_ROUNDOFF:
            inner *= self.op.amplification(wide)
        floors = self.op.scale_floors(wide, exact)
        ordinary = {} if are_gradients else self._ordinary_scales(probe)
        length = gradient_length or self.op.reduced_length(probe.sizes)
        reordering, bias = growth(length, probe.pattern, self.op.has_many_layers)
        expected: ExpectedOutputs = dict.fromkeys(exact)
        for name, value in exact.items():
            if value is not None and name not in floats:
                expected[name] = Expected(value, value.dtype, torch.full_like(value, 0.01, dtype=torch.float64))
            elif value is not None:
                allowed = budget(
                    value,
                    dtypes[name],
                    scale=max(rms(value), floors.get(name, 0.0), ordinary.get(name, 0.0)),
                    inner_roundoff=inner,
                    fp32_deviation=torch.maximum(fp32_deviation.pop(name), (single[name] - value).abs_()),
                    inner_deviation=inner_deviation.pop(name, None),
                    reordering=reordering,
                    bias=bias,
                )
                is_noise = are_gradients and rms(single[name] - value) > rms(value) / 2
                if is_noise:
                    allowed = torch.maximum(allowed, (single[name] - value).abs_().max()).mul_(_NOISE_ROOM)
                expected[name] = Expected(value, dtypes[name], allowed, is_noise)
        return expected

    def layer_noise(self, case: Case) -> dict[str, Tensor]:
        """Return how far each output of a composite op moves when its layers round to the probe's dtype."""
        exact = _floating(self.exact_cached(case))
        roundoff = roundoff_of(TORCH_DTYPES[case.probe.dtype])
        deviations = self._deviations(
            self.op.reference, case.mapped(Tensor.double), exact, 0.0, roundoff, _THOROUGH_RUNS
        )
        return {name: spread(deviation) for name, deviation in deviations.items()}

    def _dtype(self, name: str, case: Case) -> torch.dtype:
        """Return the dtype that an output must have. One that is named after an input is that input's gradient."""
        return (
            case.floating[name].dtype
            if name in case.floating
            else self.op.signature.output_dtype(name, case.probe.dtype)
        )

    def _require_representable(self, exact: Tensor, single: Tensor, dtype: torch.dtype, probe: Probe) -> None:
        headroom = 16 if self.op.roundoff else 1.001
        if exact.numel() and not float(exact.abs().max()) * headroom < torch.finfo(dtype).max:
            raise VoidProbe(f"the true result is not finite in {probe.dtype}")
        if not bool(single.isfinite().all()):
            raise VoidProbe("the reference is not finite in fp32")

    def _deviations(
        self, reference: Reference, wide: Case, exact: dict[str, Tensor], of_inputs: float, of_layers: float, runs: int
    ) -> dict[str, Tensor]:
        """Return how far each output moves when the inputs, and a composite op's layers, are jittered."""
        if not exact:
            return {}
        source = patterns.generator(next(iter(exact.values())).device, wide.probe.seed, "jitter")
        largest = torch.finfo(TORCH_DTYPES[wide.probe.dtype]).max if self.op.is_composite else math.inf
        by_layer = self.op.is_composite or (self.op.rounds_statistics and of_layers <= _KINK_REACH * FP32_ROUNDOFF)
        worst = {name: torch.zeros_like(y) for name, y in exact.items()}
        for _ in range(runs):
            # A weight meets a jittered operand in every product, so jittering it as well would add little.
            inputs = (name for name in wide.floating if of_inputs and name in wide.inputs)
            shaken = wide.with_values({name: jitter(wide.inputs[name], of_inputs, source) for name in inputs})
            with RoundEachLayer(of_layers, largest, source) if by_layer else nullcontext():
                moved = _floating(self.run(reference, shaken))
            for name, y in exact.items():
                torch.fmax(worst[name], (moved[name] - y).abs_(), out=worst[name])
        return worst

    def _ordinary_scales(self, probe: Probe) -> dict[str, float]:
        """Return each output's size on ordinary inputs. An error that is negligible there is negligible anywhere."""
        if probe.pattern in _ORDINARY:
            return {}
        plain = Probe(sizes=probe.sizes, seed=probe.seed, pattern="signed", variant=probe.variant)

        def scales() -> dict[str, float]:
            try:
                outputs = self.exact(self.case(plain))
            except VoidProbe:
                return {}
            return {name: rms(y) for name, y in _floating(outputs).items()}

        return self._cached("scales", plain, scales)

    def _build(self, probe: Probe) -> Case:
        device = torch.device(self.device if self.is_large(probe) else "cpu")
        case = self.op.build(probe, device)
        if self.frozen_weights and probe.moved_weights:
            initial = self.op.build(probe.but(moved_weights=False), device).weights
            return case.with_values({name: initial[name] for name in self.frozen_weights & set(initial)})
        return case

    def _cached(self, what: object, probe: Probe, compute: Callable[[], _T]) -> _T:
        if self.is_large(probe) or not self.remembers:
            return compute()
        key = (what, self.op.cache_key, self.frozen_weights, probe.model_dump_json())
        return _CACHE.get(key, 4 * self.op.work(probe.sizes) + 1024, compute)


def _floating(outputs: Outputs) -> dict[str, Tensor]:
    return {name: y for name, y in outputs.items() if y is not None and y.is_floating_point()}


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
