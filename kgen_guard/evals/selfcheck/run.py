"""A selfcheck from start to summary."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

from kgen_guard.core.errors import UsageError
from kgen_guard.core.feedback import first_fault
from kgen_guard.core.records import Report, Timing
from kgen_guard.core.text import one_line
from kgen_guard.evals.selfcheck.calibration import BUDGETED, smallest_caught
from kgen_guard.evals.selfcheck.records import Calibration, Outcome, Selfcheck
from kgen_guard.numerics.budget import THRESHOLD
from kgen_guard.pool.judges.pool import JudgePool
from kgen_guard.pool.judges.site import Site
from kgen_guard.pool.judges.work import Result, Work, crowded_out
from kgen_guard.reference_kernels.zoo import CONTROLS, FAULTS
from kgen_guard.reference_kernels.zoo.case import TIMING, ZooCase

_QUICKLY_CALIBRATED = ("layernorm_backward",)
_CALIBRATED = ("softmax", "matmul", "flash_attention", *_QUICKLY_CALIBRATED)

Run = tuple[ZooCase, int]


def selfcheck(
    site: Site,
    *,
    quick: bool = False,
    seeds: int = 1,
    only: str | None = None,
    started: Callable[[int], None] = lambda _: None,
    finished: Callable[[Outcome], None] = lambda _: None,
) -> Selfcheck:
    """Controls run on `seeds` seeds, and faults on the first. With `only`, errors are injected into no op."""
    begun, settings = time.monotonic(), site.settings
    chosen = [one for one in (*CONTROLS, *FAULTS) if one.quick or not quick]
    chosen = [one for one in chosen if (only or "").lower() in f"{_kind(one)}: {one.name}".lower()]
    if not chosen:
        raise UsageError(f"no kernel of the zoo has '{one_line(only or '', 60)}' in its name")
    runnable = [one for one in chosen if not (one.gpu_only and settings.emulated)]
    runs = [(one, settings.seed + at) for at in range(seeds) for one in runnable if not (at and one.gate)]
    started(len(runs))
    outcomes = []
    for outcome in _outcomes(site, runs):
        outcomes.append(outcome)
        finished(outcome)
    order = [one.name for one in chosen]
    outcomes.sort(key=lambda outcome: (order.index(outcome.name), outcome.seed))
    controls = [outcome for outcome in outcomes if outcome.meant_for is None]
    faults = [outcome for outcome in outcomes if outcome.meant_for is not None]
    ops = () if only else _QUICKLY_CALIBRATED if quick else _CALIBRATED
    injected = {op: smallest_caught(op, settings) for op in ops}
    names = {outcome.name for outcome in controls}
    return Selfcheck(
        hardware=settings.hardware,
        versions={name: version(name) for name in ("torch", "triton")},
        passed=all(outcome.as_expected for outcome in outcomes),
        seeds=seeds,
        controls=len(names),
        controls_passed=len(names - {outcome.name for outcome in controls if not outcome.as_expected}),
        faults=len(faults),
        caught_by_loose=sum(outcome.verdict != "inconclusive" and not outcome.loose_passed for outcome in faults),
        caught_by_strict=sum(outcome.verdict == "fail" for outcome in faults),
        caught_by_their_gate=sum(outcome.as_expected for outcome in faults),
        causes_named=sum(outcome.cause_named for outcome in faults),
        need_a_gpu=[one.name for one in chosen if one not in runnable],
        calibration=[_calibration(gate, controls, injected) for gate in BUDGETED],
        outcomes=outcomes,
        seconds=round(time.monotonic() - begun, 1),
    )


def _kind(case: ZooCase) -> str:
    return "fault" if case.gate else "control"


def _work(case: ZooCase, seed: int, timed: bool = False) -> Work:
    return Work(case.source, op=case.op, seed=seed, options=case.options, timed=timed)


def _outcomes(site: Site, runs: list[Run]) -> Iterator[Outcome]:
    """What is timed, or finds no room beside the others, has the GPU to itself at the end."""
    later: list[tuple[Run, Result]] = []
    with JudgePool(site) as judges:
        longest_first = sorted(runs, key=lambda run: (run[1], -len(run[0].source)))
        for run, result in judges.results((run, _work(*run)) for run in longest_first):
            if isinstance(result, Report) and (crowded_out(result) or (run[0].gate == TIMING and result.passed)):
                later.append((run, result))
            else:
                yield _outcome(*run, result)
    with JudgePool(site, alone=True) as judges:
        for (case, seed), report in later:
            assert isinstance(report, Report)
            result = judges.submit(_work(case, seed, timed=report.passed)).result()
            if isinstance(result, Timing):
                outcome = _outcome(case, seed, report.with_findings(result.findings))
                yield outcome.model_copy(update={"failed_gates": [TIMING] * bool(result.findings)})
            else:
                yield _outcome(case, seed, result)


def _outcome(case: ZooCase, seed: int, result: Result) -> Outcome:
    report = result if isinstance(result, Report) else None
    first = first_fault(report, case.source) if report else ""
    return Outcome(
        name=case.name,
        op=report.op if report else Path(case.op).name,
        seed=seed,
        meant_for=case.gate,
        verdict=report.verdict if report else "inconclusive",
        loose_passed=bool(report and report.loose.passed),
        failed_gates=list(dict.fromkeys(found.gate for found in report.findings)) if report else [],
        scores={gate.id: gate.worst_score for gate in report.gates if gate.worst_score is not None} if report else {},
        first_fault=first or getattr(result, "reason", None) or "",
        cause_named=bool(case.told and re.search(case.told, first)),
        seconds=report.seconds if report else 0.0,
    )


def _calibration(gate: str, controls: list[Outcome], injected: dict[str, dict[str, float | None]]) -> Calibration:
    worst = max((one for one in controls if gate in one.scores), key=lambda one: one.scores[gate], default=None)
    errors = {op: caught[gate] for op, caught in injected.items() if gate in caught}
    return Calibration(
        gate=gate,
        worst_control=worst.name if worst else None,
        worst_score=worst.scores[gate] if worst else None,
        threshold=THRESHOLD,
        injected_into=list(errors),
        dtype=BUDGETED[gate],
        smallest_caught=None if None in errors.values() else max(filter(None, errors.values()), default=None),
    )
