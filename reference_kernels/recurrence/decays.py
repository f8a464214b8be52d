# mypy: disable-error-code="untyped-decorator"
"""The decay between two tokens of a chunk, without overflow however strong it is."""

from __future__ import annotations

import triton
import triton.language as tl

from kgen_guard.reference_kernels.recurrence.tiles import CHUNK, LEVELS, dot


@triton.jit
def floored(g: tl.tensor) -> tl.tensor:
    """The floor changes no fp32 exponential, keeps NaN, and makes g = -inf a plain reset of the state."""
    return tl.where(g < -128.0, -128.0, g)


@triton.jit
def head_decay(running: tl.tensor, low: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    """exp(G_i - G_j) for i >= j, else 0. `low` is what rounding took from G, which only fp32 can notice."""
    rows = tl.arange(0, CHUNK)
    spans = running[:, None] - running[None, :]
    if WORK.is_fp32():
        spans += low[:, None] - low[None, :]
    return tl.exp(tl.where(rows[:, None] >= rows[None, :], spans, float("-inf")))


@triton.jit
def signed_sums(signs: tl.tensor, x: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    """Sums of rows of the fp32 tile x, on the tensor cores. For bf16 it enters as a high and a low half."""
    signs, high = signs.to(WORK), x.to(WORK)
    total = dot(signs, high)
    if not WORK.is_fp32():
        total = dot(signs, (x - high.to(tl.float32)).to(WORK), total)
    return total


@triton.jit
def channel_ends(g: tl.tensor, WORK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """from_start and to_end. Each sums only the tokens that it spans, so a strong decay drowns no weak one."""
    i, t = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    from_start = tl.exp(signed_sums(tl.where(t <= i, 1.0, 0.0), g, WORK))
    return from_start, tl.exp(signed_sums(tl.where(t > i, 1.0, 0.0), g, WORK))


@triton.jit
def _from_pivots(g: tl.tensor, level: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    """G_i - G_pivot. A level has blocks of CHUNK >> level tokens, whose first halves end in their pivots."""
    i, t = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    size = CHUNK >> level
    pivot = (i & -size) + size // 2 - 1
    return signed_sums(tl.where(t <= i, 1.0, 0.0) - tl.where(t <= pivot, 1.0, 0.0), g, WORK)


@triton.jit
def _reach(WORK: tl.constexpr) -> tl.tensor:
    """The largest exponent of a factor. bf16 is limited by range, and fp32 by the exponent's own rounding."""
    return 4.0 if WORK.is_fp32() else 40.0


@triton.jit
def deepen(g: tl.tensor, depth: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    """The first level from `depth` on whose blocks decay little enough to be factored whole."""
    found = depth == LEVELS - 1
    while not found:
        steep = tl.max(tl.max(tl.abs(_from_pivots(g, depth, WORK)), 1), 0) > _reach(WORK)
        depth += steep.to(tl.int32)
        found = (depth == LEVELS - 1) | (not steep)
    return depth


@triton.jit
def level_factors(
    g: tl.tensor, level: tl.tensor, depth: tl.tensor, WORK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """after, before, and the pairs i > j whose decay this level gives as after_i * before_j.

    Those are the pairs on two sides of a pivot, where neither factor exceeds 1. The level `depth` is the
    last, and takes all pairs inside its blocks.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    size = CHUNK >> level
    pairs = (i > j) & ((i ^ j) < size) & ((i ^ j) >= tl.where(level == depth, 0, size // 2))
    spans = _from_pivots(g, level, WORK)
    after = tl.exp(tl.minimum(spans, _reach(WORK), propagate_nan=tl.PropagateNan.ALL))
    return after, tl.exp(tl.minimum(-spans, _reach(WORK), propagate_nan=tl.PropagateNan.ALL)), pairs
