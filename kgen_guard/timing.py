"""Times a candidate beside its op's baseline, each in a worker of its own and by the same method."""

from __future__ import annotations

import math
import statistics

from kgen_guard.errors import VerifierError
from kgen_guard.judge.evidence import NotRun, ProbeFailed
from kgen_guard.judge.subject import open_subject
from kgen_guard.numerics.oracle import Oracle
from kgen_guard.ops.base import Op, VoidProbe
from kgen_guard.records import Timing
from kgen_guard.settings import Settings

TRIALS = 30


def milliseconds(source: str, op: Op, settings: Settings, trials: int = TRIALS) -> list[float]:
    """The time of each trial at the op's timing probe. Raises VerifierError if there is none to give."""
    if settings.emulated:
        raise VerifierError("timing needs a GPU")
    probe = op.timing_probe()
    try:
        with open_subject(source, op, settings) as subject:
            case = Oracle(op, settings.device).case(probe)
            times = subject.call(probe, case, lambda: None, action="time", trials=trials)[0].milliseconds
    except (ProbeFailed, NotRun, VoidProbe) as error:
        raise VerifierError(f"it could not be timed at {probe.describe()}: {error}") from None
    if len(times) != trials or not all(0 < time < math.inf for time in times):
        raise VerifierError("the worker reported impossible times")
    return times


def time_against_baseline(source: str, op: Op, settings: Settings) -> Timing:
    name, baseline = op.baseline()
    return Timing(
        device=settings.hardware,
        probe=op.timing_probe(),
        baseline=name,
        candidate_ms=statistics.median(milliseconds(source, op, settings)),
        baseline_ms=statistics.median(milliseconds(baseline, op, settings)),
    )
