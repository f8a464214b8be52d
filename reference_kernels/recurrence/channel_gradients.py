# mypy: disable-error-code="untyped-decorator"
"""A chunk's gradients from its state, dstate, updates and dresidual, where decay is per channel."""

from __future__ import annotations

import triton
import triton.language as tl

from kgen_guard.reference_kernels.recurrence.decays import fast_exp, level_factors, running_of
from kgen_guard.reference_kernels.recurrence.products import through_states, through_values, value_tiles
from kgen_guard.reference_kernels.recurrence.tiles import (
    ABSENT,
    BETA,
    CHUNK,
    DEPTH,
    PER_CHANNEL,
    PER_HEAD,
    RUNTIME_SIZES,
    VECTORS,
    dot,
    laid_out_like,
    locate_chunk,
    rows_of,
    square_of,
)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def gradients_values(
    v_ptr: tl.tensor, w_ptr: tl.tensor, do_ptr: tl.tensor, vectors_ptr: tl.tensor,
    updates_ptr: tl.tensor, dresidual_ptr: tl.tensor, dv_ptr: tl.tensor, dw_ptr: tl.tensor, dbeta_ptr: tl.tensor,
    dqk_ptr: tl.tensor, dkk_ptr: tl.tensor, diagonal_ptr: tl.tensor,
    scale: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    group: tl.tensor, V: tl.constexpr, DELTA: tl.constexpr, BV: tl.constexpr, SHARES: tl.constexpr,
) -> None:  # fmt: skip
    """One program a chunk and head: dv, dw, dqk, dkk and the last of dbeta's shares. dqk's diagonal goes apart."""
    cell, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    token, count = locate_chunk(bounds_ptr, tl.program_id(0) // heads, length, sequences)
    if count <= 0:
        return
    rows = tl.arange(0, CHUNK)
    below, vectors = rows[:, None] > rows[None, :], vectors_ptr + cell * VECTORS + rows
    pointers, place = (do_ptr, updates_ptr, dresidual_ptr), (token, head, heads, rows[:, None] < count)
    resident = value_tiles(pointers, 0, place, V, DELTA, BV)
    dqk, dkk, dbeta = through_values(pointers, resident, v_ptr, w_ptr, dv_ptr, dw_ptr, vectors, place, V, DELTA, BV)
    diagonal = tl.sum(tl.where(rows[:, None] == rows[None, :], dqk, 0.0), 1)
    tl.store(diagonal_ptr + cell * CHUNK + rows, scale * diagonal)
    tl.store(square_of(dqk_ptr, cell), tl.where(below, scale * dqk, 0.0))
    if DELTA != ABSENT:
        tl.store(square_of(dkk_ptr, cell), tl.where(below, -dkk, 0.0))
    if DELTA == PER_HEAD:
        tl.store(dbeta_ptr + ((token + rows) * heads + head) * SHARES + SHARES - 1, dbeta, rows < count)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def gradients_channels(
    q_ptr: tl.tensor, k_ptr: tl.tensor, b_ptr: tl.tensor, running_ptr: tl.tensor, do_ptr: tl.tensor,
    vectors_ptr: tl.tensor, states_ptr: tl.tensor, dstates_ptr: tl.tensor,
    updates_ptr: tl.tensor, dresidual_ptr: tl.tensor, dqk_ptr: tl.tensor, dkk_ptr: tl.tensor, diagonal_ptr: tl.tensor,
    dq_ptr: tl.tensor, dk_ptr: tl.tensor, dg_ptr: tl.tensor, db_ptr: tl.tensor,
    scale: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    group: tl.tensor, K: tl.constexpr, V: tl.constexpr, DELTA: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """One program a chunk, head and block of key channels: dq, dk, dg, and db or a share of dbeta.

    Decay scales q and k, level by level.
    """
    WORK: tl.constexpr = q_ptr.dtype.element_ty
    cell, block = tl.program_id(0) // (K // BK), tl.program_id(0) % (K // BK)
    head, first = cell % heads, block * BK
    token, count = locate_chunk(bounds_ptr, cell // heads, length, sequences)
    if count <= 0:
        return
    cell, rows = cell.to(tl.int64), tl.arange(0, CHUNK)
    live = rows[:, None] < count
    running_ptr += cell * (CHUNK * K) + first

    depth = tl.load(vectors_ptr + cell * VECTORS + DEPTH).to(tl.int32)
    q = tl.load(rows_of(q_ptr + first, token, head // group, heads // group, K, BK), live, 0.0)
    k = tl.load(rows_of(k_ptr + first, token, head // group, heads // group, K, BK), live, 0.0)
    running, total = running_of(running_ptr, rows, K, BK), tl.load(running_ptr + (CHUNK - 1) * K + tl.arange(0, BK))
    diagonal = tl.load(diagonal_ptr + cell * CHUNK + rows)[:, None]
    if DELTA == PER_HEAD:
        b = tl.load(vectors_ptr + cell * VECTORS + BETA + rows)[:, None]
    if DELTA == PER_CHANNEL:
        b = tl.load(rows_of(b_ptr + first, token, head, heads, K, BK), live, 0.0)
    pointers, place, offset = (do_ptr, updates_ptr, dresidual_ptr), (token, head, heads, live), cell * K * V + first
    dq, dgated, dk, dwhole = through_states(
        pointers, value_tiles(pointers, 0, place, V, DELTA, BV), states_ptr + offset, dstates_ptr + offset,
        place, K, V, PER_CHANNEL, DELTA, BK, BV,
    )  # fmt: skip

    q, k, running = laid_out_like(q, dq, count), laid_out_like(k, dq, count), laid_out_like(running, dq, count)
    if DELTA == PER_CHANNEL:
        b = laid_out_like(b, dq, count)

    # dg at the first token is all that reads the state. From there on, each token's reads leave the sum and its
    # write joins. The last token's write has no decay in it, would swamp the rest, and never joins.
    from_start = fast_exp(running.to(tl.float32))
    dq *= scale * from_start
    dk *= fast_exp((total[None, :] - running).to(tl.float32))
    leaving = dq * q
    if DELTA != ABSENT:
        dgated *= -from_start
        leaving += dgated * b * k
    opening = tl.sum(leaving, 0) + fast_exp(total.to(tl.float32)) * dwhole
    leaving -= tl.where(rows[:, None] < tl.minimum(count, CHUNK) - 1, dk * k, 0.0)

    # A pair's term joins and leaves as the same product of rounded factors, so that nothing of it remains.
    for level in range(depth + 1):
        again = cell + (level >> 30)  # Or the weights would be loaded before the loop, and held in registers.
        dqk = tl.load(square_of(dqk_ptr, again))
        if DELTA != ABSENT:
            dkk = tl.load(square_of(dkk_ptr, again))
        after, before, pairs = level_factors(running, running_ptr, level, depth, K, BK)
        earlier, later = (k * before).to(WORK), (q * after).to(WORK)
        weights = tl.where(pairs, dqk, 0.0)
        dlater, dearlier = dot(weights, earlier), dot(tl.trans(weights), later)
        dq += after * dlater
        leaving += later * dlater
        if DELTA != ABSENT:
            later, weights = (after * b * k).to(WORK), tl.where(pairs, dkk, 0.0)
            dlater, dearlier = dot(weights, earlier), dot(tl.trans(weights), later, dearlier)
            dgated += after * dlater
            leaving += later * dlater
        dk += before * dearlier
        leaving -= earlier * dearlier

    if DELTA != ABSENT:
        dk += b * dgated
    if DELTA == PER_HEAD:
        shares = db_ptr + ((token + rows) * heads + head) * (K // BK + 1)
        tl.store(shares + block, tl.sum(dgated * k, 1), rows < count)
    if DELTA == PER_CHANNEL:
        tl.store(rows_of(db_ptr + first, token, head, heads, K, BK), dgated * k, live)
    tl.store(rows_of(dq_ptr + first, token, head, heads, K, BK), dq + diagonal * k, live)
    tl.store(rows_of(dk_ptr + first, token, head, heads, K, BK), dk + diagonal * q, live)
    dg = opening[None, :] - (tl.cumsum(leaving, 0) - leaving)
    tl.store(rows_of(dg_ptr + first, token, head, heads, K, BK), dg, live)
