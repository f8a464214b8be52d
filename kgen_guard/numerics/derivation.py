"""Derives one case's error budgets, by running its reference with rounding errors of known size."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor

from kgen_guard.numerics.budget import Expected, budget, growth
from kgen_guard.numerics.perturb import FP32_ROUNDOFF, TF32_ROUNDOFF, InjectRounding, jitter
from kgen_guard.numerics.quantisation import Quantisers
from kgen_guard.ops import patterns
from kgen_guard.ops.base import Case, Op, Outputs, VoidProbe
from kgen_guard.ops.signature import TORCH_DTYPES
from kgen_guard.toolchain.floats import is_fp8, rms, roundoff_of

ExpectedOutputs = dict[str, Expected | None]

_THOROUGH_RUNS = 12
_KINK_REACH = 8
"""A gradient jumps where a relu's input changes sign, and a kernel's forward error may be several roundings. So
gradients are jittered this much harder, and the movement is divided by as much. Smooth ones get the same budget."""
_NOISE_ROOM = 100
"""Where the fp32 reference has no digit of a gradient right, its error is one draw of a noise whose size varies with
the order of operations. A candidate's is held to that size, give or take this factor."""
_QUANTISER_RUNS = 4
_MOST_IN_FLOAT64 = 2**29


def oracle_precision(op: Op, case: Case) -> torch.dtype:
    """Return float64, or fp32 for a half-precision case whose float64 copies would not fit on a GPU."""
    is_huge = sum(x.numel() for x in case.floating.values()) > _MOST_IN_FLOAT64
    return torch.float32 if is_huge and case.probe.dtype != "fp32" and not op.quantises else torch.float64


class Derivation:
    def __init__(
        self,
        op: Op,
        run: Callable[[Case], Outputs],
        case: Case,
        tf32: bool,
        thorough: bool,
        are_gradients: bool = False,
    ) -> None:
        """`run` calls the reference. `tf32` grants TF32's rounding of fp32 operands."""
        self._op, self._run, self._case, self._are_gradients = op, run, case, are_gradients
        self._precision = oracle_precision(op, case)
        self._probe, self._wide = case.probe, case.widened(self._precision)
        self._quantisers = Quantisers() if op.quantises and not are_gradients else None
        self._runs = _QUANTISER_RUNS if self._quantisers else 1
        if thorough:
            self._runs = _THOROUGH_RUNS
        tf32_roundoff = TF32_ROUNDOFF if tf32 and self._probe.dtype == "fp32" else 0.0
        self._inner = max(op.roundoff.get(self._probe.dtype, 0.0), tf32_roundoff)
        """The roundoff to which the op lets a kernel round its intermediates."""
        narrowest = torch.bfloat16 if op.mixed_roundoff > FP32_ROUNDOFF else TORCH_DTYPES[self._probe.dtype]
        with self._quantisers.recording(narrowest) if self._quantisers else nullcontext():
            self._exact = run(self._wide)
        self._floats = floating(self._exact)

    def expected(self, ordinary: dict[str, float], length: int) -> ExpectedOutputs:
        """Return the exact outputs with their budgets.

        `ordinary` holds each output's size on ordinary inputs, and `length` is that of the longest sum.
        """
        op, probe, inner = self._op, self._probe, self._inner
        single = self._floats
        if self._precision != torch.float32:
            with self._same_steps():
                single = floating(self._run(self._case.widened(torch.float32)))
        for name, y in self._floats.items():
            self._require_representable(y, single[name], self._dtype(name))
        reach = _KINK_REACH if self._are_gradients else 1
        of_inputs = reach * FP32_ROUNDOFF if self._precision == torch.float64 else 0.0
        fp32_deviations = self.deviations(of_inputs, reach * FP32_ROUNDOFF)
        inner_deviations = self._inner_deviations()
        if inner >= TF32_ROUNDOFF:
            inner *= op.amplification(self._wide)
        floors = op.scale_floors(self._wide, self._exact)
        reordering, bias = growth(length, probe.pattern, op.has_many_layers)
        slack = self._slack(reordering)
        expected: ExpectedOutputs = dict.fromkeys(self._exact)
        for name, value in self._exact.items():
            if value is None:
                continue
            if name not in self._floats:
                less_than_a_step = torch.full_like(value, 0.01, dtype=torch.float64)
                expected[name] = Expected(value, value.dtype, less_than_a_step, slack=slack.get(name))
                continue
            dtype, fp32_error = self._dtype(name), (single[name] - value).abs_().masked_fill_(value.isinf(), 0)
            allowed = budget(
                value,
                torch.float32 if is_fp8(dtype) else dtype,  # Rounding to fp8 is a step, which the slack covers.
                scale=max(rms(value), floors.get(name, 0.0), ordinary.get(name, 0.0)),
                inner_roundoff=inner,
                fp32_deviation=torch.maximum(fp32_deviations.pop(name).div_(reach), fp32_error),
                inner_deviation=inner_deviations.pop(name, None),
                reordering=reordering,
                bias=bias,
            )
            is_noise = self._are_gradients and rms(fp32_error) > rms(value) / 2
            if is_noise:
                allowed = torch.maximum(allowed, fp32_error.max()).mul_(_NOISE_ROOM)
            if is_fp8(dtype):
                # Where the reference's last rounding was not seen, the exact value lies between two steps.
                off_step = (value.to(dtype).double() - value).abs_().nan_to_num_(0)
                slack[name] = torch.maximum(off_step, slack.get(name, off_step))
            expected[name] = Expected(value, dtype, allowed, is_noise, slack.get(name))
        return expected

    def deviations(self, of_inputs: float, of_layers: float, of_products: float = 0.0) -> dict[str, Tensor]:
        """Return how far each output moves when inputs, layers and the operands of products are jittered."""
        op, wide = self._op, self._wide
        worst = {name: torch.zeros_like(y) for name, y in self._floats.items()}
        if not worst and not self._quantisers:
            return {}
        source = patterns.generator(wide.device, self._probe.seed, "jitter")
        largest = math.inf
        if op.is_composite and not self._rounds_as_written():
            largest = torch.finfo(TORCH_DTYPES[self._probe.dtype]).max
        if not (op.is_composite or (op.rounds_statistics and of_layers <= _KINK_REACH * FP32_ROUNDOFF)):
            of_layers = 0.0
        for _ in range(self._runs):
            # A weight meets a jittered operand in every product, so jittering it as well would add little.
            inputs = (name for name in wide.floating if of_inputs and name in wide.inputs)
            shaken = wide.with_values({name: jitter(wide.inputs[name], of_inputs, source) for name in inputs})
            rounding = InjectRounding(of_layers, of_products, largest, source, self._precision)
            with rounding if of_layers or of_products else nullcontext(), self._same_steps():
                moved = floating(self._run(shaken))
            for name, y in self._floats.items():
                torch.fmax(worst[name], (moved[name] - y).abs_(), out=worst[name])
        return worst

    def _rounds_as_written(self) -> bool:
        """Return whether the reference chooses each layer's dtype itself. If not, every layer has the probe's."""
        return bool(self._op.mixed_roundoff) and self._probe.dtype in self._op.contract.dtypes

    def _inner_deviations(self) -> dict[str, Tensor]:
        """Return how far each output moves through the roundings, coarser than fp32's, that a kernel may make."""
        op, inner = self._op, self._inner
        storage = max(inner, roundoff_of(TORCH_DTYPES[self._probe.dtype]))
        if not self._rounds_as_written():
            is_coarse = inner or (op.is_composite and storage > FP32_ROUNDOFF)
            deviations = self.deviations(inner, storage) if is_coarse else {}
            if op.mixed_roundoff > storage and self._probe.dtype == "fp32":
                with suppress(VoidProbe):  # The reference may cast to a narrow dtype, whatever its inputs are.
                    return self._with_own_rounding(deviations)
            return deviations
        products = max(op.mixed_roundoff, roundoff_of(TORCH_DTYPES[self._probe.dtype]))
        return self._with_own_rounding(self.deviations(inner, max(inner, FP32_ROUNDOFF), products))

    def _with_own_rounding(self, deviations: dict[str, Tensor]) -> dict[str, Tensor]:
        """Raise the deviations to the error that the reference makes in its own dtypes."""
        with self._same_steps():
            native = floating(self._run(self._case))
        for name, y in self._floats.items():
            error = (native[name].to(y.dtype) - y).abs_().masked_fill_(native[name].to(y.dtype) == y, 0)
            if not bool(error.isfinite().all()) or rms(error) > rms(y) / 2 + 1e-3:
                raise VoidProbe("in its own dtypes, the reference gets no digit of its result right")
            deviations[name] = torch.maximum(deviations[name], error) if name in deviations else error
        return deviations

    def _same_steps(self) -> AbstractContextManager[object]:
        """Make a run round to the steps that the exact run took, so that no jump is mistaken for noise."""
        return self._quantisers.replaying() if self._quantisers else nullcontext()

    def _slack(self, reordering: float) -> dict[str, Tensor]:
        """Return how far each output jumps if every value that is within rounding of a boundary crosses it."""
        slack: dict[str, Tensor] = {}
        if self._quantisers is None:
            return slack
        for direction in (-1, 1):
            with suppress(VoidProbe):  # A nudged value may be an index, and out of range.
                with self._quantisers.nudged(direction, reordering):
                    nudged = self._run(self._wide)
                for name, y in self._exact.items():
                    other = nudged[name]
                    if y is not None and other is not None and other.shape == y.shape:
                        jump = (other.double() - y.double()).abs_().nan_to_num_(0, 0, 0)
                        slack[name] = slack[name] + jump if name in slack else jump
        return slack

    def _dtype(self, name: str) -> torch.dtype:
        """Return the dtype that a result must have. That of an effect or a gradient is its tensor's."""
        tensor = self._case.floating.get(self._op.signature.effects.get(name, name))
        return self._op.output_dtype(name, self._case) if tensor is None else tensor.dtype

    def _require_representable(self, exact: Tensor, single: Tensor, dtype: torch.dtype) -> None:
        if self._op.gives_minus_infinity:
            meant = exact.isneginf() & single.isneginf()
            exact, single = exact.masked_fill(meant, 0), single.masked_fill(meant, 0)
        headroom = 16 if self._op.roundoff else 1.001
        if is_fp8(dtype):
            headroom = 0.999  # A quantiser aims at the largest value.
        if exact.numel() and not float(exact.abs().max()) * headroom < torch.finfo(dtype).max:
            raise VoidProbe(f"the true result is not finite in {self._probe.dtype}")
        if single.numel() and not math.isfinite(single.abs().amax()):
            raise VoidProbe("the reference is not finite in fp32")


def floating(outputs: Outputs) -> dict[str, Tensor]:
    return {name: y for name, y in outputs.items() if y is not None and y.is_floating_point()}
