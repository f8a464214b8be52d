# mypy: disable-error-code="untyped-decorator"
"""The decay between two tokens of a chunk, without overflow however strong it is."""

from __future__ import annotations

import triton
import triton.language as tl

from kgen_guard.reference_kernels.recurrence.tiles import CHUNK, LEVELS, LOG2_E


@triton.jit
def fast_exp(x: tl.tensor) -> tl.tensor:
    """Two instructions, against five for tl.exp, which keeps subnormal results."""
    return tl.exp2(x * LOG2_E)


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
    return fast_exp(tl.where(rows[:, None] >= rows[None, :], spans, float("-inf")))


@triton.jit
def running_of(ptr: tl.tensor, rows: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """Some rows of a block of a chunk's G, where decay is per channel. For fp32 inputs it is float64."""
    return tl.load(ptr + (rows[:, None] * K + tl.arange(0, BK)[None, :]))


@triton.jit
def _from_pivots(running: tl.tensor, ptr: tl.tensor, level: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """G_i - G_pivot. A level has blocks of CHUNK >> level tokens, whose first halves end in their pivots."""
    size = CHUNK >> level
    return (running - running_of(ptr, (tl.arange(0, CHUNK) & -size) + size // 2 - 1, K, BK)).to(tl.float32)


@triton.jit
def _reach(running: tl.tensor) -> tl.tensor:
    """The largest exponent of a factor. bf16 is limited by range, and fp32 by the exponent's own rounding."""
    return 4.0 if running.dtype == tl.float64 else 40.0


@triton.jit
def deepen(ptr: tl.tensor, depth: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """The first level from `depth` on whose blocks decay little enough to be factored whole."""
    running = running_of(ptr, tl.arange(0, CHUNK), K, BK)
    found = depth == LEVELS - 1
    while not found:
        steep = tl.max(tl.abs(_from_pivots(running, ptr, depth, K, BK))) > _reach(running)
        depth += steep.to(tl.int32)
        found = (depth == LEVELS - 1) | (not steep)
    return depth


@triton.jit
def level_factors(
    running: tl.tensor, ptr: tl.tensor, level: tl.tensor, depth: tl.tensor, K: tl.constexpr, BK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """after, before, and among the pairs i > j, those whose decay this level gives as after_i * before_j.

    Those are the pairs on two sides of a pivot, where neither factor exceeds 1. The level `depth` is the
    last, and takes all pairs inside its blocks.
    """
    rows, across = tl.arange(0, CHUNK), (level != depth).to(tl.int32)
    shift = LEVELS - level - across
    pairs = (rows >> shift)[:, None] == ((rows >> shift) ^ across)[None, :]
    spans = _from_pivots(running, ptr, level, K, BK)
    after = fast_exp(tl.minimum(spans, _reach(running), propagate_nan=tl.PropagateNan.ALL))
    return after, fast_exp(tl.minimum(-spans, _reach(running), propagate_nan=tl.PropagateNan.ALL)), pairs
