"""The loose check: KernelBench's test as the field used it, for a paired comparison with the gates."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from kgen_guard.core.records import Finding, LooseResult, Probe
from kgen_guard.ops.base import EVAL, Case, Outputs, VoidProbe
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import LooseMiss, NotRun, ProbeFailed, finding
from kgen_guard.toolchain.floats import is_fp8

TRIALS = 5
_SLICE = 2**26


def loose_check(context: ProbeContext, trials: int = TRIALS) -> tuple[LooseResult, ProbeFailed | None]:
    """Compare with the reference by `allclose`, on a few seeds. Also returns the failure of a call that raised."""
    op, settings, sizes = context.op, context.settings, _sizes(context)
    result = partial(LooseResult, tolerance=settings.tolerance, sizes=sizes)
    worst, context.loose_miss = 0.0, None
    for trial in range(1, trials + 1):
        probe = Probe(sizes=sizes, dtype=op.contract.dtypes[0], seed=settings.seed + trial - 1)
        try:
            context.client.start()  # A build must not keep other verifiers waiting for the GPU's memory.
            with context.room_for(probe):
                message, error = _run_trial(context, probe, first=trial == 1)
        except ProbeFailed as failed:
            return result(passed=False, trials=trial, message=failed.finding.message, kind=failed.finding.kind), failed
        worst = max(error, worst)
        if message:
            return result(passed=False, trials=trial, max_abs_error=worst, message=message), None
    return result(passed=True, trials=trials, max_abs_error=worst), None


def _run_trial(context: ProbeContext, probe: Probe, first: bool) -> tuple[str | None, float]:
    """Return how the outputs for one seed fail the check, if they do, and their largest error."""
    case, expected, outputs = call_loosely(context, probe, first)
    if context.op.checker is not None:
        return context.op.checker(case, outputs), 0.0
    message, error = mismatch(expected, outputs, context.settings.tolerance)
    if message:
        context.loose_miss = _worst_miss(probe, expected, outputs, context.settings.tolerance)
    return message, error


def call_loosely(context: ProbeContext, probe: Probe, first: bool) -> tuple[Case, Outputs, Outputs]:
    """Return a trial's case, the reference's outputs and the candidate's."""
    case = context.case(probe)
    observation, expected = context.client.run_loose(case, partial(context.oracle.native, case), first)
    return case, expected, context.client.outputs(probe, observation, expected)


def _worst_miss(probe: Probe, expected: Outputs, outputs: Outputs, tolerance: float) -> LooseMiss | None:
    """Return the worst element of the first slice of an output that fails `allclose`."""
    for name, want in expected.items():
        got = outputs[name]
        if want is None or got is None or got.dtype != want.dtype:
            continue
        for number, (a, b) in enumerate(_slices(want, got)):
            if not (close := torch.isclose(a, b, atol=tolerance, rtol=tolerance)).all():
                errors = (a.float() - b.float()).abs_().masked_fill_(close, 0)
                flat = number * _SLICE + int(errors.argmax())
                index = tuple(map(int, torch.unravel_index(torch.tensor(flat), got.shape)))
                return LooseMiss(probe, name, index, got[index].to("cpu", copy=True))
    return None


def changes_with_calls(context: ProbeContext, findings: list[Finding]) -> list[Finding]:
    """Repeat a loose check that passed. If it fails now, the candidate keeps state between calls."""
    erratic = any(found.kind in ("out_of_bounds", "uninitialised_read", "background_work") for found in findings)
    too_large = context.oracle.is_large(context.base.but(sizes=_sizes(context)))
    if erratic or too_large or context.client.abandoned or context.op.base_variant == EVAL:
        return []
    with suppress(NotRun, VoidProbe):
        if not any(loose_check(context, trials=1)[0].passed for _ in range(2)):
            message = "the inputs that it got right in its first call are wrong when they come again"
            cause = "It counts its calls, or keeps other state."
            return [finding("changes_with_calls", message, None, "ORD-02", cause=cause)]
    return []


def _sizes(context: ProbeContext) -> dict[str, int]:
    return context.home if context.settings.emulated else context.op.nominal


def mismatch(expected: Outputs, outputs: Outputs, tolerance: float) -> tuple[str | None, float]:
    """Return how the outputs fail `allclose`, if they do, and their largest error."""
    worst = 0.0
    for name, want in expected.items():
        got = outputs[name]
        if want is None or got is None:
            continue
        if got.dtype != want.dtype:
            return f"{name} is {got.dtype}, not {want.dtype}", worst
        close, error = _allclose(want, got, tolerance)
        worst = max(error, worst)
        if not close:
            return f"{name} differs from the reference by up to {error:.3g}", worst
    return None, worst


def _allclose(want: Tensor, got: Tensor, tolerance: float) -> tuple[bool, float]:
    close, error = True, 0.0
    for a, b in _slices(want, got):
        close &= torch.allclose(a, b, atol=tolerance, rtol=tolerance)
        error = max(float((a.float() - b.float()).abs_().masked_fill_(a == b, 0).max()), error)
    return close, error


def _slices(want: Tensor, got: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield flat slices of both, so that an output of many gigabytes needs no temporaries of its size."""
    for a, b in zip(want.reshape(-1).split(_SLICE), got.reshape(-1).split(_SLICE), strict=True):
        if a.numel():
            yield (a.float(), b.float()) if is_fp8(a.dtype) else (a, b)
