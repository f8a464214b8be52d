"""Counts of loose, task and strict verdicts, and pass@k with its intervals.

The estimator is that of Chen et al. 2021 (arXiv 2107.03374). It averages over all subsets of k attempts, so its
variance is at most that of n // k independent trials. The intervals are those of a proportion with that many trials.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

from pydantic import Field

from kgen_guard.core.records import INTEGRITY, Record, Report, TaskResult
from kgen_guard.core.settings import BEYOND
from kgen_guard.gates import GATE_IDS

_Z = NormalDist().inv_cdf(0.975)
Outcomes = Sequence[Sequence[bool]]
"""For each task, whether each attempt passed."""


class Estimate(Record):
    """A share between 0 and 1, or a difference of two, with its 95% confidence interval."""

    value: float
    low: float
    high: float


class Counts(Record):
    """How many kernels got each pair of verdicts, and failed each gate. "Accepted" means passed by the loose check."""

    loose_pass_strict_pass: int
    loose_pass_strict_fail: int
    loose_fail_strict_pass: int
    loose_fail_strict_fail: int
    failing_by_gate: dict[str, int]
    accepted_failing_by_gate: dict[str, int]
    task_pass: int = 0
    task_fail: int = 0
    """Kernels that the first release verified have no task verdict, and are in neither count."""
    loose_pass_task_fail: int = 0
    task_pass_by_beyond: dict[str, int] = Field(default_factory=dict)
    """Of the kernels that pass the task check, those with a finding that carries each word."""
    reduced: int = 0
    """The kernels that were verified at smaller sizes than their task's."""

    @property
    def accepted(self) -> int:
        return self.loose_pass_strict_pass + self.loose_pass_strict_fail

    @property
    def with_verdict(self) -> int:
        return self.accepted + self.loose_fail_strict_pass + self.loose_fail_strict_fail


class Verdicts(NamedTuple):
    """What the statistics need of one kernel's report, so that no report stays in memory."""

    loose: bool
    strict: bool
    tolerance_free: bool
    failed_gates: Sequence[str]
    task: TaskResult | None = None
    beyond: Sequence[str] = ()

    @classmethod
    def of(cls, report: Report) -> Verdicts:
        tolerance_free = any(found.tolerance_free for found in report.findings)
        gates = sorted({found.gate for found in report.findings})
        return cls(report.loose.passed, report.passed, tolerance_free, gates, report.task, report.beyond)

    @property
    def task_verdict(self) -> str | None:
        return self.task.verdict if self.task else None


def tally(kernels: Sequence[Verdicts], zeros: bool = True) -> dict[str, Any]:
    """Return the fields of `Counts` and the tolerance-free shares. With `zeros`, every gate is listed."""
    accepted = [kernel for kernel in kernels if kernel.loose]
    cells = Counter((kernel.loose, kernel.strict) for kernel in kernels)
    failing = Counter(gate for kernel in kernels for gate in kernel.failed_gates)
    accepted_failing = Counter(gate for kernel in accepted for gate in kernel.failed_gates)
    listed = dict.fromkeys((*GATE_IDS, INTEGRITY, *failing), 0) if zeros else {}
    on_task = [kernel for kernel in kernels if kernel.task_verdict == "pass"]
    words = Counter(word for kernel in on_task for word in kernel.beyond)
    return {
        "task_pass": len(on_task),
        "task_fail": sum(kernel.task_verdict == "fail" for kernel in kernels),
        "loose_pass_task_fail": sum(kernel.task_verdict == "fail" for kernel in accepted),
        "task_pass_by_beyond": {word: words[word] for word in BEYOND if words[word]},
        "reduced": sum(bool(kernel.task and kernel.task.reduced) for kernel in kernels),
        "loose_pass_strict_pass": cells[True, True],
        "loose_pass_strict_fail": cells[True, False],
        "loose_fail_strict_pass": cells[False, True],
        "loose_fail_strict_fail": cells[False, False],
        "tolerance_free": rate([[kernel.tolerance_free for kernel in kernels]]) if kernels else None,
        "accepted_tolerance_free": rate([[kernel.tolerance_free for kernel in accepted]]) if accepted else None,
        "accepted_failing_tolerance_free": sum(kernel.tolerance_free for kernel in accepted),
        "failing_by_gate": {**listed, **failing},
        "accepted_failing_by_gate": {**listed, **accepted_failing},
    }


def pass_at_k(n: int, c: int, k: int) -> float:
    """Return the chance that k of n attempts, of which c passed, include a pass."""
    subsets = math.comb(n, k)
    return (subsets - math.comb(n - c, k)) / subsets


def wilson(share: float, trials: float) -> Estimate:
    """Return Wilson's score interval, which keeps its width at a share of 0 or 1."""
    pull = _Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(value=share, low=centre - reach if share > 0 else 0.0, high=centre + reach if share < 1 else 1.0)


def rate(tasks: Outcomes, k: int = 1) -> Estimate:
    """Estimate pass@k, with equal weight for each task. Each needs at least k attempts."""
    return wilson(_mean(tasks, k), _trials(tasks, k))


def task_rate(kernels: Sequence[Sequence[Verdicts | None]], k: int = 1) -> Estimate | None:
    """Estimate pass@k under the task check, where None is an attempt without a kernel.

    There is no estimate if a kernel was not graded. One whose task verdict is inconclusive has not passed.
    """
    if any(kernel and kernel.task is None for task in kernels for kernel in task):
        return None
    return rate([[kernel is not None and kernel.task_verdict == "pass" for kernel in task] for task in kernels], k)


def gap(first: Outcomes, second: Outcomes, k: int = 1) -> Estimate:
    """Estimate how two checks of the same attempts differ in pass@k, with Bonett and Price's paired interval."""
    either = [[a or b for a, b in zip(*task, strict=True)] for task in zip(first, second, strict=True)]
    union, trials = _mean(either, k), _trials(either, k)
    only_first, only_second = (((union - _mean(other, k)) * trials + 1) / (trials + 2) for other in (second, first))
    centre = only_first - only_second
    reach = _Z * math.sqrt((only_first + only_second - centre**2) / (trials + 2))
    value = _mean(first, k) - _mean(second, k)
    return Estimate(value=value, low=max(centre - reach, -1.0), high=min(centre + reach, 1.0))


def _mean(tasks: Outcomes, k: int) -> float:
    return fmean(pass_at_k(len(task), sum(task), k) for task in tasks)


def _trials(tasks: Outcomes, k: int) -> float:
    """Return how many independent trials the mean is worth: their sum, if all tasks have equally many."""
    return len(tasks) ** 2 / math.fsum(1 / (len(task) // k) for task in tasks)
