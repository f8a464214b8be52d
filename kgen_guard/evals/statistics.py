"""pass@k and its intervals.

The estimator is that of Chen et al. 2021 (arXiv 2107.03374). It averages over all subsets of k attempts, so its
variance is at most that of n // k independent trials. The intervals are those of a proportion with that many trials.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

from kgen_guard.evals.compare.records import Estimate

_Z = NormalDist().inv_cdf(0.975)
Outcomes = Sequence[Sequence[bool]]
"""For each task, whether each attempt passed."""


def pass_at_k(n: int, c: int, k: int) -> float:
    """The chance that k of n attempts, of which c passed, include a pass."""
    subsets = math.comb(n, k)
    return (subsets - math.comb(n - c, k)) / subsets


def wilson(share: float, trials: float) -> Estimate:
    """Wilson's score interval, which keeps its width at a share of 0 or 1."""
    pull = _Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(value=share, low=centre - reach if share > 0 else 0.0, high=centre + reach if share < 1 else 1.0)


def rate(tasks: Outcomes, k: int = 1) -> Estimate:
    """pass@k, with equal weight for each task. Each needs at least k attempts."""
    return wilson(_mean(tasks, k), _trials(tasks, k))


def gap(first: Outcomes, second: Outcomes, k: int = 1) -> Estimate:
    """The difference in pass@k between two checks of the same attempts, with Bonett and Price's paired interval."""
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
    """The independent trials that the mean is worth: their sum, if every task has as many as the others."""
    return len(tasks) ** 2 / math.fsum(1 / (len(task) // k) for task in tasks)
