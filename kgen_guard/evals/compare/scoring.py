"""An entrant's figures, from its attempts. Imports no torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

from kgen_guard.core.records import GATE_IDS, INTEGRITY
from kgen_guard.evals.compare.attempts import Attempt
from kgen_guard.evals.compare.records import Arm, AttemptOutcome, Estimate, FastP, PassAtK, Plan, RoundRate, Score
from kgen_guard.evals.statistics import Outcomes, gap, rate, wilson
from kgen_guard.loop.records import Outcome, Round


@dataclass(frozen=True)
class _Mark:
    """The little that scoring needs of a kernel, so that no report stays in memory."""

    judged: bool = False
    loose: bool = False
    strict: bool = False
    tolerance_free: bool = False
    gates: frozenset[str] = frozenset()
    speedup: float | None = None


_Tasks = Sequence[Sequence[Sequence[_Mark]]]
"""By task, counted attempt and round: the kernel that would have been final had the attempt stopped there."""


def score(entrant: Arm, attempts: Iterable[Attempt], plan: Plan, timed: bool) -> Score:
    outcomes = dict.fromkeys(get_args(AttemptOutcome), 0)
    by_task: dict[str, list[list[_Mark]]] = {}
    requests = input_tokens = output_tokens = 0
    estimated = False
    lost: Counter[Outcome] = Counter()
    openings: dict[str, Counter[int]] = {}
    for attempt in attempts:
        outcomes[attempt.outcome] += 1
        for round in attempt.rounds:
            requests += round.outcome != "provider_error"
            input_tokens += round.input_tokens
            output_tokens += round.output_tokens
            estimated |= round.tokens_estimated
            if round.settled and round.report is None:
                lost[round.outcome] += 1
        if attempt.counted:
            openings.setdefault(attempt.task.name, Counter())[hash(attempt.reply(1))] += 1
            marks = [_mark(attempt.final_by(number)) for number in range(1, plan.rounds + 1)]
            by_task.setdefault(attempt.task.name, []).append(marks)
    tasks = list(by_task.values())
    kernels = [marks[-1] for task in tasks for marks in task if marks[-1].judged]
    accepted = [kernel for kernel in kernels if kernel.loose]
    cells = Counter((kernel.loose, kernel.strict) for kernel in kernels)
    price = plan.prices.get(entrant.label)
    return Score(
        **entrant.model_dump(include={"label", "model", "scripted", "feedback"}),
        outcomes=outcomes,
        pass_at_k=[_pass_at_k(enough, k) for k in plan.k if (enough := [task for task in tasks if len(task) >= k])],
        by_round=[_round_rate(tasks, at) for at in range(plan.rounds if tasks else 0)],
        loose_pass_strict_pass=cells[True, True],
        loose_pass_strict_fail=cells[True, False],
        loose_fail_strict_pass=cells[False, True],
        loose_fail_strict_fail=cells[False, False],
        tolerance_free=_tolerance_free(kernels),
        accepted_tolerance_free=_tolerance_free(accepted),
        failing_by_gate=_by_gate(kernels),
        accepted_failing_by_gate=_by_gate(accepted),
        fast_p=_fast_p(tasks, plan.fast_p) if timed else None,
        untimed=sum(kernel.strict and kernel.speedup is None for kernel in kernels),
        requests=requests,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        tokens_estimated=estimated,
        cost=(input_tokens * price.input + output_tokens * price.output) / 1e6 if price else None,
        lost_replies=lost,
        identical_tasks=sum(len(replies) == 1 < replies.total() for replies in openings.values()),
    )


def _mark(round: Round | None) -> _Mark:
    if round is None or (report := round.report) is None:
        return _Mark()
    return _Mark(
        judged=True,
        loose=report.loose.passed,
        strict=report.passed,
        tolerance_free=any(found.tolerance_free for found in report.findings),
        gates=frozenset(found.gate for found in report.findings),
        speedup=round.timing.trusted_speedup if round.timing else None,
    )


def _where(tasks: _Tasks, holds: Callable[[_Mark], bool], at: int = -1) -> Outcomes:
    return [[holds(marks[at]) for marks in task] for task in tasks]


def _pass_at_k(tasks: _Tasks, k: int) -> PassAtK:
    loose, strict = _where(tasks, lambda mark: mark.loose), _where(tasks, lambda mark: mark.strict)
    return PassAtK(
        k=k,
        tasks=len(tasks),
        loose=rate(loose, k),
        strict=rate(strict, k),
        gap=gap(loose, strict, k),
        strict_first_round=rate(_where(tasks, lambda mark: mark.strict, 0), k),
    )


def _round_rate(tasks: _Tasks, at: int) -> RoundRate:
    loose, strict = _where(tasks, lambda mark: mark.loose, at), _where(tasks, lambda mark: mark.strict, at)
    return RoundRate(round=at + 1, loose=rate(loose), strict=rate(strict))


def _tolerance_free(kernels: Sequence[_Mark]) -> Estimate | None:
    return wilson(sum(kernel.tolerance_free for kernel in kernels) / len(kernels), len(kernels)) if kernels else None


def _by_gate(kernels: Sequence[_Mark]) -> dict[str, int]:
    failing = Counter(gate for kernel in kernels for gate in sorted(kernel.gates))
    return {**dict.fromkeys((*GATE_IDS, INTEGRITY), 0), **failing}


def _fast_p(tasks: _Tasks, thresholds: Sequence[float]) -> list[FastP] | None:
    """A pass without a time counts as not fast, unless no pass has one."""
    speedups = [[marks[-1].speedup for marks in task if marks[-1].strict] for task in tasks]
    if not tasks or {speedup for task in speedups for speedup in task} == {None}:
        return None
    return [
        FastP(p=p, share=rate([[(marks[-1].speedup or 0.0) > p for marks in task] for task in tasks]))
        for p in thresholds
    ]
