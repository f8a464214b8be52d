"""Describes an error: where the bad elements lie, and what simple relation explains them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_SAMPLE = 2**16


def locate(bad: Tensor, axes: Sequence[str], first_row: int = 0) -> str:
    """Describe a mask of bad elements, such as "12 of 96 elements: only index 1 of H, index 64 and up of T"."""
    clauses, spans_every_axis = [], True
    for dim, name in enumerate(axes):
        hit = bad.movedim(dim, 0).reshape(bad.shape[dim], -1).any(dim=1).nonzero().flatten().tolist()
        spans_every_axis &= len(hit) == bad.shape[dim]
        offset = first_row if dim == 0 else 0
        if clause := _along(name, [at + offset for at in hit], bad.shape[dim] + offset, offset):
            clauses.append(clause)
    count = f"{int(bad.sum()):,} of {bad.numel():,} elements"
    if clauses:
        return f"{count}: {', '.join(clauses)}"
    return f"{count}, along every axis" if spans_every_axis else f"{count}, scattered"


def _along(name: str, hit: list[int], size: int, start: int) -> str | None:
    if not hit or len(hit) == size - start:
        return None
    first, last = hit[0], hit[-1]
    dense = len(hit) > 0.8 * (last - first + 1)
    if dense and last == size - 1 and (tile := _partial_tile(first, size)):
        return f"index {first} and up of {name} (the last partial tile of {tile})"
    if first == last:
        return f"only index {first} of {name}"
    if dense and last == size - 1:
        return f"index {first} and up of {name}" if first > start else None
    if dense:
        return f"indices {first} to {last} of {name}"
    period = math.gcd(*(at - first for at in hit))
    return f"every {period}th index of {name} from {first}" if period > 3 and len(hit) > 2 else None


def _partial_tile(first: int, size: int) -> int | None:
    """Return the largest power-of-two tile whose ragged remainder starts exactly at `first`."""
    tile = first & -first
    return tile if tile >= 8 and size - first < tile else None


def relation(observed: Tensor, expected: Tensor, bad: Tensor) -> str | None:
    """Describe a simple rule that turns the expected values into the observed ones, if one fits."""
    got, want = observed[bad][:_SAMPLE].double(), expected[bad][:_SAMPLE].double()
    if not bool(got.isfinite().all()) or len(got) < 4:
        return None
    if not bool(got.any()):
        return "The bad elements are exactly zero."
    if _is_constant(got) and not _is_constant(want):
        return f"The bad elements all equal {float(got[0]):.6g}: the result is clamped or ignores its input."
    if _is_constant(got.abs()) and not _is_constant(want.abs()):
        return f"The bad elements all have the size {abs(float(got[0])):.6g}: the result is clamped."
    if _is_constant(want):
        return None
    ratio = got / want
    # Any small error gives ratios near 1, so the scatter must be small beside the departure from 1 too.
    if _is_constant(ratio) and _is_constant(ratio - 1, within=0.25):
        return f"The result is {float(ratio.median()):.6g} times the true one: a scale or a divisor is off."
    if _is_constant(difference := got - want):
        return f"The result is off by a constant {float(difference.median()):.6g}."
    if observed.ndim > 1 and observed.shape[-1] == observed.shape[-2] and _close(observed.mT, expected):
        return "The result is the transpose of the true one."
    if observed.ndim > 1 and observed.shape[-1] > 3 and observed.numel() < 2**22:
        ratios = (observed.double() / expected)[bad.any(dim=-1)]
        if bool(((ratios - ratios[:, :1]).abs() <= 0.02 * (ratios[:, :1] - 1).abs()).all()):
            return "Each row is off by a factor of its own: its normaliser takes in too much or too little."
    return None


def _is_constant(x: Tensor, within: float = 1e-3) -> bool:
    """Return whether nine elements in ten lie within this share of the median."""
    middle = x.nanmedian()
    return bool(middle.isfinite()) and float(((x - middle).abs() <= within * middle.abs()).double().mean()) > 0.9


def _close(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a.double(), b, rtol=1e-2, atol=1e-2 * float(b.abs().mean()))
