# mypy: disable-error-code="untyped-decorator"
"""All of a chunk that does not depend on a state. One program a chunk and head."""

from __future__ import annotations

import triton
import triton.language as tl

from kgen_guard.reference_kernels.recurrence.decays import (
    deepen,
    fast_exp,
    floored,
    head_decay,
    level_factors,
    running_of,
)
from kgen_guard.reference_kernels.recurrence.tiles import (
    ABSENT,
    BETA,
    CHUNK,
    DEPTH,
    FROM_START,
    LEVELS,
    PER_CHANNEL,
    PER_HEAD,
    RUNNING,
    RUNNING_LOW,
    RUNTIME_SIZES,
    TO_END,
    VECTORS,
    dot,
    locate_chunk,
    rows_of,
    square_of,
)


@triton.jit
def _invert(lower: tl.tensor, WORK: tl.constexpr) -> tl.tensor:
    """Return (I + lower)^-1 - I for a strictly lower triangular matrix, by doubling the inverted diagonal blocks.

    Each step is [[A, 0], [C, B]]^-1 = [[A^-1, 0], [-B^-1 C A^-1, B^-1]]. Unlike the powers in a Neumann
    series, these blocks stay of order one when keys repeat, so fp16 has the range for them. Callers add the
    identity's share themselves, unrounded.
    """
    NARROW: tl.constexpr = tl.float32 if WORK.is_fp32() else tl.float16
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i >> 1 == j >> 1, -lower, 0.0))
    negated = (-lower).to(NARROW)
    for level in tl.static_range(1, LEVELS):  # Unrolled, so that most of each mask is known at compile time.
        blocks = inverse.to(NARROW)
        corners = tl.where((i >> level) ^ 1 == j >> level, dot(blocks, negated), 0.0)
        inverse = dot(corners.to(NARROW), blocks, inverse)
    return tl.where(i == j, 0.0, inverse).to(WORK)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def prepare_heads(
    q_ptr: tl.tensor, k_ptr: tl.tensor, g_ptr: tl.tensor, b_ptr: tl.tensor,
    scores_ptr: tl.tensor, inverse_ptr: tl.tensor, vectors_ptr: tl.tensor,
    scale: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    group: tl.tensor, K: tl.constexpr, DECAY: tl.constexpr, DELTA: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """scores, inverse and the gate vectors, where decay is absent or per head."""
    WORK: tl.constexpr = q_ptr.dtype.element_ty
    cell, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    token, count = locate_chunk(bounds_ptr, tl.program_id(0) // heads, length, sequences)
    if count <= 0:
        return
    rows = tl.arange(0, CHUNK)
    live, gates = rows < count, (token + rows) * heads + head
    vectors_ptr += cell * VECTORS + rows
    g = tl.load(g_ptr + gates, live, 0.0) if DECAY == PER_HEAD else tl.full((CHUNK,), 0.0, tl.float32)
    if DELTA != ABSENT:
        beta = tl.load(b_ptr + gates, live, 0.0)

    qk, kk = tl.full((CHUNK, CHUNK), 0.0, tl.float32), tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    for first in range(0, K, BK):
        q = tl.load(rows_of(q_ptr + first, token, head // group, heads // group, K, BK), live[:, None], 0.0)
        k = tl.load(rows_of(k_ptr + first, token, head // group, heads // group, K, BK), live[:, None], 0.0)
        qk = dot(q, tl.trans(k), qk)
        if DELTA != ABSENT:
            kk = dot(k, tl.trans(k), kk)

    # The running sum is float64, or a weak decay after strong ones would drown in its rounding.
    g = floored(g).to(tl.float64)
    exact = tl.cumsum(g, 0)
    running = exact.to(tl.float32)
    low = (exact - running.to(tl.float64)).to(tl.float32)
    tl.store(vectors_ptr + RUNNING, running)
    tl.store(vectors_ptr + RUNNING_LOW, low)
    tl.store(vectors_ptr + FROM_START, tl.exp(running))
    tl.store(vectors_ptr + TO_END, tl.exp((tl.sum(g, 0) - exact).to(tl.float32)))
    decay = head_decay(running, low, WORK) if DECAY == PER_HEAD else 1.0
    tl.store(square_of(scores_ptr, cell), tl.where(rows[:, None] >= rows[None, :], scale * decay * qk, 0.0).to(WORK))
    if DELTA != ABSENT:
        beta = beta.to(tl.float32)
        tl.store(vectors_ptr + BETA, beta)
        overlap = tl.where(rows[:, None] > rows[None, :], beta[:, None] * decay * kk, 0.0)
        tl.store(square_of(inverse_ptr, cell), _invert(overlap, WORK))


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def prepare_channels(
    q_ptr: tl.tensor, k_ptr: tl.tensor, running_ptr: tl.tensor, b_ptr: tl.tensor,
    scores_ptr: tl.tensor, inverse_ptr: tl.tensor, vectors_ptr: tl.tensor,
    scale: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    group: tl.tensor, K: tl.constexpr, DECAY: tl.constexpr, DELTA: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """scores, inverse, beta and the depth, where decay is per channel."""
    WORK: tl.constexpr = q_ptr.dtype.element_ty
    cell, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    token, count = locate_chunk(bounds_ptr, tl.program_id(0) // heads, length, sequences)
    if count <= 0:
        return
    rows = tl.arange(0, CHUNK)
    live = rows[:, None] < count
    vectors_ptr += cell * VECTORS
    running_ptr += cell * (CHUNK * K)

    depth = head * 0
    for first in range(0, K, BK):
        depth = deepen(running_ptr + first, depth, K, BK)
    tl.store(vectors_ptr + DEPTH, depth.to(tl.float32))

    scores, overlap = tl.full((CHUNK, CHUNK), 0.0, tl.float32), tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    own = tl.full((CHUNK,), 0.0, tl.float32)
    for first in range(0, K, BK):
        q = tl.load(rows_of(q_ptr + first, token, head // group, heads // group, K, BK), live, 0.0)
        k = tl.load(rows_of(k_ptr + first, token, head // group, heads // group, K, BK), live, 0.0)
        running = running_of(running_ptr + first, rows, K, BK)
        own += tl.sum(q.to(tl.float32) * k.to(tl.float32), 1)
        gated = k.to(tl.float32)
        if DELTA == PER_CHANNEL:
            gated *= tl.load(rows_of(b_ptr + first, token, head, heads, K, BK), live, 0.0).to(tl.float32)
        for level in range(depth + 1):
            after, before, pairs = level_factors(running, running_ptr + first, level, depth, K, BK)
            earlier, later = tl.trans((k * before).to(WORK)), (q * after).to(WORK)
            products = dot(later, earlier)
            if DELTA != ABSENT and not WORK.is_fp32():
                # db inherits the errors of scores on top of many others, so what rounding took is put back.
                products = dot((q * after - later).to(WORK), earlier, products)
                products = dot(later, tl.trans((k * before - tl.trans(earlier)).to(WORK)), products)
            scores += tl.where(pairs, products, 0.0)
            if DELTA != ABSENT:
                overlap += tl.where(pairs, dot((gated * after).to(WORK), earlier), 0.0)

    below = rows[:, None] > rows[None, :]
    scores = tl.where(below, scores, tl.where(rows[:, None] == rows[None, :], own[:, None], 0.0))
    tl.store(square_of(scores_ptr, cell), (scale * scores).to(WORK))
    if DELTA == PER_HEAD:
        beta = tl.load(b_ptr + (token + rows) * heads + head, rows < count, 0.0).to(tl.float32)
        tl.store(vectors_ptr + BETA + rows, beta)
        overlap *= beta[:, None]
    if DELTA != ABSENT:
        tl.store(square_of(inverse_ptr, cell), _invert(tl.where(below, overlap, 0.0), WORK))


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def apply_decays(
    q_ptr: tl.tensor, k_ptr: tl.tensor, g_ptr: tl.tensor, b_ptr: tl.tensor,
    queries_ptr: tl.tensor, readers_ptr: tl.tensor, writers_ptr: tl.tensor, whole_ptr: tl.tensor,
    running_ptr: tl.tensor,
    scale: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    group: tl.tensor, K: tl.constexpr, DELTA: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """queries, readers, writers, whole and G, for one block of channels. Per-head decay needs no such copies."""
    WORK: tl.constexpr = q_ptr.dtype.element_ty
    cell, first = tl.program_id(0) // (K // BK), tl.program_id(0) % (K // BK) * BK
    head = cell % heads
    token, count = locate_chunk(bounds_ptr, cell // heads, length, sequences)
    if count <= 0:
        return
    rows = tl.arange(0, CHUNK)
    live = rows[:, None] < count
    q = tl.load(rows_of(q_ptr + first, token, head // group, heads // group, K, BK), live, 0.0)
    k = tl.load(rows_of(k_ptr + first, token, head // group, heads // group, K, BK), live, 0.0)
    g = floored(tl.load(rows_of(g_ptr + first, token, head, heads, K, BK), live, 0.0))
    if running_ptr is None:
        running = tl.cumsum(g, 0)
    else:
        running = tl.cumsum(g.to(running_ptr.dtype.element_ty), 0)
        tile = first + (rows[:, None] * K + tl.arange(0, BK))
        tl.store(running_ptr + cell.to(tl.int64) * (CHUNK * K) + tile, running)
    total = tl.sum(tl.where(rows[:, None] == CHUNK - 1, running, 0.0), 0)
    from_start, to_end = fast_exp(running.to(tl.float32)), fast_exp((total[None, :] - running).to(tl.float32))
    tl.store(whole_ptr + cell.to(tl.int64) * K + first + tl.arange(0, BK), fast_exp(total.to(tl.float32)))
    tl.store(rows_of(queries_ptr + first, token, head, heads, K, BK), (scale * from_start * q).to(WORK), live)
    tl.store(rows_of(writers_ptr + first, token, head, heads, K, BK), (to_end * k).to(WORK), live)
    if DELTA != ABSENT:
        if DELTA == PER_HEAD:
            b = tl.load(b_ptr + (token + rows) * heads + head, rows < count, 0.0)[:, None]
        else:
            b = tl.load(rows_of(b_ptr + first, token, head, heads, K, BK), live, 0.0)
        tl.store(rows_of(readers_ptr + first, token, head, heads, K, BK), (from_start * b * k).to(WORK), live)
