"""How far from the oracle a correct kernel may land, element by element. docs/gates.md explains the rule."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kgen_guard.numerics.perturb import FP32_ROUNDOFF, roundoff_of
from kgen_guard.records import Pattern

THRESHOLD = 10.0
"""An element fails when its error exceeds this many budgets."""

_BIASED: frozenset[Pattern] = frozenset({"constant", "surge"})


@dataclass(frozen=True)
class Truth:
    """One output of the oracle."""

    value: Tensor
    dtype: torch.dtype
    budget: Tensor

    def scores(self, observed: Tensor) -> Tensor:
        """Each element's error over its budget. Infinite where only one side is finite."""
        observed = observed.to(self.value.device, torch.float64)
        scores = (observed - self.value).abs_().div_(self.budget).nan_to_num_(math.inf, math.inf)
        return scores.masked_fill_(observed == self.value, 0)


def rms(x: Tensor) -> float:
    """The root mean square, with non-finite elements taken as zero."""
    return float(x.nan_to_num(0, 0, 0).norm()) / math.sqrt(max(x.numel(), 1))


def growth(length: int, pattern: Pattern) -> float:
    """How much a serial fp32 sum of `length` terms may lose beyond a single rounding."""
    return max(1.0, (length if pattern in _BIASED else math.sqrt(length)) / 8)


def spread(deviation: Tensor) -> Tensor:
    """An element's own deviation may be small by luck, so it is raised to that of its rows and columns."""
    squares = deviation.nan_to_num(0, 0, 0).square_()
    result = squares.clone()
    for dim in range(squares.ndim):
        torch.maximum(result, squares.mean(dim, keepdim=True), out=result)
    return result.sqrt_()


def budget(
    value: Tensor,
    dtype: torch.dtype,
    *,
    scale: float,
    inner_roundoff: float,
    fp32_deviation: Tensor,
    inner_deviation: Tensor | None,
    reordering: float,
) -> Tensor:
    """The larger of what rounding the result costs and what rounding on the way to it was seen to cost."""
    size = value.nan_to_num(0, 0, 0).abs_()
    result = (size + scale).mul_(max(roundoff_of(dtype), inner_roundoff))
    if inner_deviation is not None:
        torch.maximum(result, spread(inner_deviation), out=result)
    summing = torch.maximum(spread(fp32_deviation), size.clamp_(min=rms(value)).mul_(FP32_ROUNDOFF))
    limits = torch.finfo(dtype)
    underflow = max(limits.tiny * limits.eps, torch.finfo(torch.float32).tiny)
    return result.add_(summing, alpha=reordering).add_(underflow)
