"""The loose check: KernelBench's test as the field used it, for a paired comparison with the gates."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from kgen_guard.core.records import LooseResult, Probe
from kgen_guard.ops.base import Outputs
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import ProbeFailed

TRIALS = 5
_SLICE = 2**26


def loose_check(context: ProbeContext, trials: int = TRIALS) -> tuple[LooseResult, ProbeFailed | None]:
    """Only the constructor's seed matches the weights, and memory is neither guarded nor poisoned."""
    op, settings = context.op, context.settings
    sizes = op.emulated if settings.emulated else op.nominal
    result = partial(LooseResult, tolerance=settings.tolerance, sizes=sizes)
    worst = 0.0
    for trial in range(1, trials + 1):
        probe = Probe(sizes=sizes, dtype=op.dtypes[0], seed=settings.seed + trial - 1)
        case = context.case(probe)
        try:
            observation, expected = context.client.call(
                probe,
                case,
                partial(context.oracle.native, case),
                poison=None,
                weights={},
                draw_seed=None,
                rehearse=trial == 1,
            )
            outputs = context.client.outputs(probe, observation, expected)
        except ProbeFailed as failed:
            return result(passed=False, trials=trial, message=failed.finding.message), failed
        message, error = mismatch(expected, outputs, settings.tolerance)
        worst = max(error, worst)
        if message:
            return result(passed=False, trials=trial, max_abs_error=worst, message=message), None
        del case, expected, outputs
    return result(passed=True, trials=trials, max_abs_error=worst), None


def mismatch(expected: Outputs, outputs: Outputs, tolerance: float) -> tuple[str | None, float]:
    """How the outputs fail `allclose`, if they do, and their largest error."""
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
    """In slices, so that an output of many gigabytes needs no temporaries of its size."""
    close, error = True, 0.0
    for a, b in zip(want.reshape(-1).split(_SLICE), got.reshape(-1).split(_SLICE), strict=True):
        if a.numel():
            close &= torch.allclose(a, b, atol=tolerance, rtol=tolerance)
            error = max(float((a.float() - b.float()).abs_().max()), error)
    return close, error
