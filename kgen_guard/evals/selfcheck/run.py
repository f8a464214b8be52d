"""Runs a selfcheck from start to summary."""

import re
import time
from collections.abc import Callable
from pathlib import Path

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import UsageError, VerifierError
from kgen_guard.core.feedback import first_fault
from kgen_guard.core.records import Report
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.evals.selfcheck.calibration import BUDGETED, smallest_caught
from kgen_guard.evals.selfcheck.records import Calibration, Outcome, Selfcheck
from kgen_guard.numerics.budget import THRESHOLD
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool.scheduler import Result, Scheduler
from kgen_guard.reference_kernels.zoo import CONTROLS, FAULTS
from kgen_guard.reference_kernels.zoo.case import TIMING, ZooCase
from kgen_guard.toolchain.versions import library_versions
from kgen_guard.verifier.evaluate import Task

_QUICKLY_CALIBRATED = ("layernorm_backward",)
_CALIBRATED = ("softmax", "matmul", "flash_attention", *_QUICKLY_CALIBRATED)


def selfcheck(
    scheduler: Scheduler, finished: Callable[[Outcome, int], None], *, quick: bool, seeds: int, only: str | None
) -> Selfcheck:
    """Run the controls on `seeds` seeds and the faults on the first. Unless `only` is given, also calibrate.

    `finished` is called with each outcome and the number of runs in all.
    """
    begun, settings = time.monotonic(), scheduler.settings
    chosen = [one for one in (*CONTROLS, *FAULTS) if one.quick or not quick]
    chosen = [one for one in chosen if (only or "").lower() in f"{one.kind}: {one.name}".lower()]
    if not chosen:
        raise UsageError(f"no kernel of the zoo has '{one_line(only or '', 60)}' in its name")
    runnable = [one for one in chosen if not (one.gpu_only and settings.emulated)]
    runs = [(one, settings.seed + at) for at in range(seeds) for one in runnable if at == 0 or one.gate is None]
    # The longest go first, so that none is left to run alone. The timed go last, as each needs the whole GPU.
    runs.sort(key=lambda run: (run[0].gate == TIMING, run[1], -len(run[0].source)))
    outcomes = []
    for run, result in scheduler.results((run, _task(*run, settings)) for run in runs):
        outcomes.append(_outcome(*run, result))
        finished(outcomes[-1], len(runs))
    order = [one.name for one in chosen]
    outcomes.sort(key=lambda outcome: (order.index(outcome.name), outcome.seed))
    controls = [outcome for outcome in outcomes if outcome.meant_for is None]
    faults = [outcome for outcome in outcomes if outcome.meant_for is not None]
    ops = _QUICKLY_CALIBRATED if quick else _CALIBRATED
    injected = {} if only else {op: smallest_caught(op, settings) for op in ops}
    names = {outcome.name for outcome in controls}
    return Selfcheck(
        hardware=settings.hardware,
        versions=library_versions(),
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


def _task(case: ZooCase, seed: int, settings: Settings) -> Task:
    changes = {**case.options, "seed": seed, "timed": case.gate == TIMING}
    return Task(Candidate(case.source), OpRef.of(case.op), settings.model_copy(update=changes))


def _outcome(case: ZooCase, seed: int, result: Result) -> Outcome:
    if isinstance(result, Report) and result.untimed:
        result = VerifierError(result.untimed)
    report = result if isinstance(result, Report) else None
    first = first_fault(report, case.source) if report else ""
    failed_gates = list(dict.fromkeys(found.gate for found in report.findings)) if report else []
    if report and report.timing and report.timing.findings:
        failed_gates = [TIMING]
    return Outcome(
        name=case.name,
        op=report.op if report else Path(case.op).name,
        seed=seed,
        meant_for=case.gate,
        verdict=report.verdict if report else "inconclusive",
        loose_passed=bool(report and report.loose.passed),
        failed_gates=failed_gates,
        scores={gate.id: gate.worst_score for gate in report.gates if gate.worst_score is not None} if report else {},
        first_fault=(first or report.reason or "") if report else str(result),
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
