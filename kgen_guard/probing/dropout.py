"""Checks dropout by its properties, since no kernel can be asked to draw the reference's masks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kgen_guard.core.records import Finding, Probe
from kgen_guard.ops.base import VoidProbe
from kgen_guard.probing.client import RunOptions
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import finding

_FOR_THE_MEAN, _FOR_THE_SPREAD, _CALLS = 16, 32, 4
_MOST_DEVIATIONS = 4
"""In standard deviations of one draw, which is eight of the mean of the candidate's calls."""
_FEWEST_ELEMENTS = 256
_ROUNDING = 0.02
_FEWEST_SUMS, _MOST_VARIANCE = 8, 3.0


def check_dropout(context: ProbeContext, probe: Probe) -> Iterator[Finding]:
    """Call the candidate a few times on the same buffers, and compare its outputs with many of the reference's."""
    case = context.case(probe)
    if context.oracle.is_large(probe):
        raise VoidProbe("dropout is checked only at small sizes")
    seeds = range(probe.seed, probe.seed + _FOR_THE_MEAN + _FOR_THE_SPREAD)
    draws = [context.oracle.exact(replace(case, probe=probe.but(seed=seed))) for seed in seeds]
    options = (RunOptions(reuse_buffers=call > 0) for call in range(_CALLS))
    calls = [context.observe(probe, lambda: draws[0], options=each).outputs for each in options]
    for name in context.op.signature.outputs:
        theirs = torch.stack([y.double() for draw in draws if (y := draw[name]) is not None])
        ours = torch.stack([y.double() for call in calls if (y := call[name]) is not None])
        if fault := _fault(ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1)) or _shared_mask(ours, theirs):
            yield finding("wrong_dropout", f"in training mode, {name} {fault[0]}", probe, output=name, cause=fault[1])
            return


def _fault(ours: Tensor, theirs: Tensor) -> tuple[str, str] | None:
    """Return what is wrong with the candidate's outputs, one in each row, and its likely cause."""
    if len(theirs.unique(dim=0)) < 0.9 * len(theirs) or not bool(theirs.isfinite().all()):
        return None
    if len(ours.unique(dim=0)) == 1:
        return "is the same on every call", "Dropout is left out, or its seed does not change from call to call."
    if theirs.shape[1] < _FEWEST_ELEMENTS:
        return None
    mean, others = theirs[:_FOR_THE_MEAN].mean(0), theirs[_FOR_THE_MEAN:]
    statistics: dict[str, tuple[Callable[[Tensor], Tensor], str]] = {
        "mean": (lambda y: y @ mean / (mean @ mean), "The values that are kept must be scaled by 1 / (1 - p)."),
        "variance": (lambda y: (y - mean).square().mean(1), "Elements are dropped at another rate than p."),
    }
    for what, (statistic, cause) in statistics.items():
        observed, expected = float(statistic(ours).mean()), statistic(others)
        room = _MOST_DEVIATIONS * float(expected.std()) + _ROUNDING * abs(float(expected.mean()))
        if not abs(observed - float(expected.mean())) <= room:
            return f"has {observed / float(expected.mean()):.3g} times the reference's {what}", cause
    return None


def _shared_mask(ours: Tensor, theirs: Tensor) -> tuple[str, str] | None:
    """Return the fault if the candidate's noise adds up along an axis far more than the reference's does."""
    if not bool(theirs.isfinite().all()) or len(theirs.unique(dim=0)) < 0.9 * len(theirs):
        return None
    mean, others = theirs[:_FOR_THE_MEAN].mean(0), theirs[_FOR_THE_MEAN:]
    for axis, size in enumerate(mean.shape):
        if mean.numel() < _FEWEST_SUMS * size:
            continue
        observed, expected = ((y - mean).sum(axis + 1).square().flatten(1).mean(1) for y in (ours, others))
        rounding = (_ROUNDING * mean.abs().sum(axis)).square().mean()
        if observed.mean() > _MOST_VARIANCE * expected.mean() + _MOST_DEVIATIONS * expected.std() + rounding:
            return f"has a mask that repeats along axis {axis}", "Each element needs a random offset of its own."
    return None
