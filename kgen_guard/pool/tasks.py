"""What a pool is asked to do. The functions that end in `progress` run in a judge process."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import OUT_OF_MEMORY, VerifierError
from kgen_guard.core.records import INTEGRITY, Environment, GateResult, LooseResult, Report, Timing
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.gates import GATE_IDS
from kgen_guard.ops.loaders import OpRef, resolve_op
from kgen_guard.pool.process import Progress
from kgen_guard.pool.scheduler import Slot

if TYPE_CHECKING:
    pass

_SILENT_TIMEOUTS = 20
"""A judge that finishes no probe within this many timeouts is stuck in the problem's own code."""


@dataclass(frozen=True)
class Task:
    source: str
    """Always text, never a path."""
    op: OpRef
    settings: Settings
    label: str | None = None
    is_reply: bool = False
    """Whether the code has yet to be found among a model's words."""
    timed: bool = False
    limit: float = math.inf
    """Seconds for the verification, once it has begun."""


@dataclass(frozen=True)
class Judged:
    source: str
    """The code that the report is about."""
    report: Report
    timing: Timing | None = None
    untimed: str | None = None
    """Why a kernel that passed has no timing, although one was asked for."""

    @property
    def speedup(self) -> float:
        """What speed may be paid for: 0 without a strict pass and a believable time."""
        earned = self.report.passed and self.report.checks == "strict"
        return self.timing.trusted_speedup if earned and self.timing else 0.0


def carry_out(slot: Slot, task: Task, hardware: str, progress: Progress | None = None) -> Judged:
    """Raises UsageError if the op is unusable. The loss of the judge makes the report inconclusive."""
    task = replace(task, settings=task.settings.model_copy(update={"device": slot.device}))
    silence = _SILENT_TIMEOUTS * task.settings.timeout
    try:
        judged = slot.ask(_verify, task, silence=silence, limit=task.limit, progress=progress)
        if slot.shares_device and OUT_OF_MEMORY in (judged.report.reason or ""):
            judged = slot.ask(_verify, task, silence=silence, limit=task.limit, progress=progress, alone=True)
    except VerifierError as error:
        return Judged(task.source, _inconclusive(task, hardware, one_line(str(error), 600)))
    if not (task.timed and judged.report.passed):
        return judged
    if task.settings.checks != "strict":
        return replace(judged, untimed="only a strict pass is timed")
    if task.settings.emulated:
        return replace(judged, untimed="timing needs a GPU")
    try:
        timing = slot.ask(_time, replace(task, source=judged.source), silence=silence, alone=True)
    except VerifierError as error:
        return replace(judged, untimed=one_line(str(error), 600))
    return Judged(judged.source, judged.report.with_findings(timing.findings), timing)


def describe(slot: Slot, op: OpRef, settings: Settings) -> str:
    """The op's specification and the contract, as the loop's first prompt gives them."""
    return slot.ask(_describe, op, settings, silence=_SILENT_TIMEOUTS * settings.timeout)


def _verify(task: Task, progress: Progress) -> Judged:
    from kgen_guard.verifier import evaluate

    done = evaluate._verify(
        evaluate.Task(Candidate(task.source, task.label, task.is_reply), task.op, task.settings), progress
    )
    return Judged(done.candidate.source, done.report)


def _time(task: Task, progress: Progress) -> Timing:
    from kgen_guard.verifier.timing import time_against_baseline

    return time_against_baseline(Candidate(task.source), resolve_op(task.op), task.settings, 30)


def _describe(op: OpRef, settings: Settings, progress: Progress) -> str:
    from kgen_guard.loop.prompting import next_prompt
    from kgen_guard.prompts import Prompts

    return next_prompt(Prompts(Path(__file__).parents[1] / "integrations"), resolve_op(op), settings, [])


def _inconclusive(task: Task, hardware: str, reason: str) -> Report:
    integrity, *gates = (GateResult(id=id, title=id, status="skipped", reason=reason) for id in (INTEGRITY, *GATE_IDS))
    return Report(
        verdict="inconclusive",
        reason=reason,
        op=task.op.name,
        checks=task.settings.checks,
        seed=task.settings.seed,
        candidate_sha256=hashlib.sha256(task.source.encode()).hexdigest(),
        environment=Environment(device=hardware, target=task.settings.target),
        allowed=list(task.settings.allow),
        loose=LooseResult(passed=False, tolerance=task.settings.tolerance, message="the loose check did not finish"),
        integrity=integrity,
        gates=gates,
    )
