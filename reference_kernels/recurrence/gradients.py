# mypy: disable-error-code="untyped-decorator"
"""A chunk's gradients, once the scans have given its state, dstate, updates and dresidual.

One program a chunk and head. Where BV is all of V, the value tiles are loaded once. Where it is not, the
launch must have one stage: Triton 3.6 gives a tile that feeds both a running product and other arithmetic
one buffer too few on Hopper, and refills it while the product still reads it.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kgen_guard.reference_kernels.recurrence.decays import channel_ends, floored, head_decay, level_factors, signed_sums
from kgen_guard.reference_kernels.recurrence.tiles import (
    ABSENT,
    BETA,
    CHUNK,
    DEPTH,
    FROM_START,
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
)


@triton.jit
def _value_tiles(
    pointers: tl.tuple, first: tl.tensor, place: tl.tuple, V: tl.constexpr, DELTA: tl.constexpr, BV: tl.constexpr
) -> tl.tuple:
    """do, updates and dresidual, from channel `first` on. Without a delta rule nothing uses the last."""
    token, head, heads, live = place
    do = tl.load(rows_of(pointers[0] + first, token, head, heads, V, BV), live, 0.0)
    updates = tl.load(rows_of(pointers[1] + first, token, head, heads, V, BV), live, 0.0)
    dresidual = do if DELTA == ABSENT else tl.load(rows_of(pointers[2] + first, token, head, heads, V, BV), live, 0.0)
    return do, updates, dresidual


@triton.jit
def _through_values(
    pointers: tl.tuple, resident: tl.tuple, v_ptr: tl.tensor, w_ptr: tl.tensor, dv_ptr: tl.tensor, dw_ptr: tl.tensor,
    vectors: tl.tensor, place: tl.tuple, V: tl.constexpr, DELTA: tl.constexpr, BV: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Writes dv and dw. Returns dscores and -doverlap, both unmasked, and the values' share of dbeta."""
    token, head, heads, live = place
    dscores, dlower = tl.full((CHUNK, CHUNK), 0.0, tl.float32), tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    dbeta = tl.full((CHUNK,), 0.0, tl.float32)
    for first in range(0, V, BV):
        do, updates, dresidual = resident if BV == V else _value_tiles(pointers, first, place, V, DELTA, BV)
        dscores = dot(do, tl.trans(updates), dscores)
        if DELTA != ABSENT:
            dlower = dot(dresidual, tl.trans(updates), dlower)
            dw = dresidual.to(tl.float32) * tl.load(rows_of(v_ptr + first, token, head, heads, V, BV), live, 0.0)
            if DELTA == PER_HEAD:
                w = tl.load(vectors + BETA)[:, None]
                dbeta += tl.sum(dw, 1)
            else:
                w = tl.load(rows_of(w_ptr + first, token, head, heads, V, BV), live, 0.0).to(tl.float32)
                tl.store(rows_of(dw_ptr + first, token, head, heads, V, BV), dw, live)
            tl.store(rows_of(dv_ptr + first, token, head, heads, V, BV), w * dresidual, live)
    return dscores, dlower, dbeta


@triton.jit
def _through_states(
    pointers: tl.tuple, resident: tl.tuple, states_ptr: tl.tensor, dstates_ptr: tl.tensor, place: tl.tuple,
    K: tl.constexpr, V: tl.constexpr, DECAY: tl.constexpr, DELTA: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For a block of key channels: dqueries, -dreaders, dwriters, and dwhole or, per head, its terms."""
    tile = tl.arange(0, BV)[:, None] * K + tl.arange(0, BK)[None, :]
    dqueries, dreaders = tl.full((CHUNK, BK), 0.0, tl.float32), tl.full((CHUNK, BK), 0.0, tl.float32)
    dwriters = tl.full((CHUNK, BK), 0.0, tl.float32)
    dwhole = tl.full((BK if DECAY == PER_CHANNEL else BV,), 0.0, tl.float32)
    for first in range(0, V, BV):
        do, updates, dresidual = resident if BV == V else _value_tiles(pointers, first, place, V, DELTA, BV)
        state, dstate = tl.load(states_ptr + first * K + tile), tl.load(dstates_ptr + first * K + tile)
        dqueries, dwriters = dot(do, state, dqueries), dot(updates, dstate, dwriters)
        if DELTA != ABSENT:
            dreaders = dot(dresidual, state, dreaders)
        dwhole += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 0 if DECAY == PER_CHANNEL else 1)
    return dqueries, dreaders, dwriters, dwhole


@triton.jit
def _finished_products(ptr: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tl.tuple:
    """The same four, as the native kernel leaves them."""
    tile = ptr + tl.arange(0, CHUNK)[:, None] * K + tl.arange(0, BK)[None, :]
    dwhole = tl.load(ptr + 3 * CHUNK * K + tl.arange(0, BK))
    return tl.load(tile), tl.load(tile + CHUNK * K), tl.load(tile + 2 * CHUNK * K), dwhole


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def gradients_heads(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, g_ptr: tl.tensor, b_ptr: tl.tensor, w_ptr: tl.tensor,
    do_ptr: tl.tensor, vectors_ptr: tl.tensor, states_ptr: tl.tensor, dstates_ptr: tl.tensor,
    updates_ptr: tl.tensor, dresidual_ptr: tl.tensor,
    dq_ptr: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor, dg_ptr: tl.tensor, db_ptr: tl.tensor, dw_ptr: tl.tensor,
    scale: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    group: tl.tensor, K: tl.constexpr, V: tl.constexpr, DECAY: tl.constexpr, DELTA: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """Where decay is absent or per head, it scales the matrices of pairs."""
    WORK: tl.constexpr = q_ptr.dtype.element_ty
    cell, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    token, count = locate_chunk(bounds_ptr, tl.program_id(0) // heads, length, sequences)
    if count <= 0:
        return
    rows = tl.arange(0, CHUNK)
    live, below = rows[:, None] < count, rows[:, None] > rows[None, :]
    vectors, gates = vectors_ptr + cell * VECTORS + rows, (token + rows) * heads + head
    pointers, place = (do_ptr, updates_ptr, dresidual_ptr), (token, head, heads, live)
    key_head, key_heads = head // group, heads // group

    if DECAY == PER_HEAD:
        qk, kk = tl.full((CHUNK, CHUNK), 0.0, tl.float32), tl.full((CHUNK, CHUNK), 0.0, tl.float32)
        WIDE: tl.constexpr = min(K, BV)
        for first in range(0, K, WIDE):
            q = tl.load(rows_of(q_ptr + first, token, key_head, key_heads, K, WIDE), live, 0.0)
            k = tl.load(rows_of(k_ptr + first, token, key_head, key_heads, K, WIDE), live, 0.0)
            qk = dot(q, tl.trans(k), qk)
            if DELTA != ABSENT:
                kk = dot(k, tl.trans(k), kk)
    resident = _value_tiles(pointers, 0, place, V, DELTA, BV)
    dqk, dkk, dbeta = _through_values(pointers, resident, v_ptr, w_ptr, dv_ptr, dw_ptr, vectors, place, V, DELTA, BV)

    if DECAY == PER_HEAD:
        decay = head_decay(tl.load(vectors + RUNNING), tl.load(vectors + RUNNING_LOW), WORK)
        from_start, to_end = tl.load(vectors + FROM_START), tl.load(vectors + TO_END)
        dqk *= scale * decay
        pairs = dqk * qk
        if DELTA != ABSENT:
            beta = tl.load(vectors + BETA)
            dkk = tl.where(below, -decay * dkk, 0.0)
            dbeta += tl.sum(dkk * kk, 1)
            dkk *= beta[:, None]
            pairs += dkk * kk
            dkk = (dkk + tl.trans(dkk)).to(WORK)
        # A pair (i, j) spans the tokens that a read by i does, less those that a read by j does.
        pairs = tl.where(below, pairs, 0.0)
        reads = tl.sum(pairs, 1) - tl.sum(pairs, 0)
        writes, passes = tl.full((CHUNK,), 0.0, tl.float32), tl.full((BV,), 0.0, tl.float32)
    else:
        dqk = tl.where(rows[:, None] >= rows[None, :], scale * dqk, 0.0)
    dqk = dqk.to(WORK)

    for first_key in range(0, K, BK):
        offset = cell * (K * V) + first_key
        dq, dreaders, dk, dwhole = _through_states(
            pointers, resident, states_ptr + offset, dstates_ptr + offset, place, K, V, DECAY, DELTA, BK, BV
        )
        queries = tl.load(rows_of(q_ptr + first_key, token, key_head, key_heads, K, BK), live, 0.0)
        keys = tl.load(rows_of(k_ptr + first_key, token, key_head, key_heads, K, BK), live, 0.0)
        if DECAY == PER_HEAD:
            dq *= (scale * from_start)[:, None]
            dk *= to_end[:, None]
            reads += tl.sum(dq * queries, 1)
            writes += tl.sum(dk * keys, 1)
            passes += dwhole
        else:
            dq *= scale
        if DELTA != ABSENT:
            held = from_start * tl.sum(dreaders * keys, 1)
            dbeta -= held
            reads -= beta * held
            dk = dot(dkk, keys, dk - (beta * from_start)[:, None] * dreaders)
        dq, dk = dot(dqk, keys, dq), dot(tl.trans(dqk), queries, dk)
        tl.store(rows_of(dq_ptr + first_key, token, head, heads, K, BK), dq, live)
        tl.store(rows_of(dk_ptr + first_key, token, head, heads, K, BK), dk, live)

    if DECAY == PER_HEAD:
        dg = tl.sum(tl.where(rows[:, None] >= rows[None, :], reads[:, None], writes[:, None]), 0)
        whole = tl.load(vectors_ptr + cell * VECTORS + FROM_START + CHUNK - 1)
        tl.store(dg_ptr + gates, dg + whole * tl.sum(passes, 0), rows < count)
    if DELTA != ABSENT:
        tl.store(db_ptr + gates, dbeta, rows < count)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def gradients_channels(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, g_ptr: tl.tensor, b_ptr: tl.tensor, w_ptr: tl.tensor,
    do_ptr: tl.tensor, vectors_ptr: tl.tensor, states_ptr: tl.tensor, dstates_ptr: tl.tensor,
    updates_ptr: tl.tensor, dresidual_ptr: tl.tensor,
    dq_ptr: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor, dg_ptr: tl.tensor, db_ptr: tl.tensor, dw_ptr: tl.tensor,
    scale: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    group: tl.tensor, K: tl.constexpr, V: tl.constexpr, DECAY: tl.constexpr, DELTA: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """Where decay is per channel, it scales q and k, level by level.

    Without a dstates_ptr, states_ptr holds finished products.
    """
    WORK: tl.constexpr = q_ptr.dtype.element_ty
    cell, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    token, count = locate_chunk(bounds_ptr, tl.program_id(0) // heads, length, sequences)
    if count <= 0:
        return
    rows = tl.arange(0, CHUNK)
    live, vectors = rows[:, None] < count, vectors_ptr + cell * VECTORS + rows
    pointers, place = (do_ptr, updates_ptr, dresidual_ptr), (token, head, heads, live)
    depth = tl.load(vectors_ptr + cell * VECTORS + DEPTH).to(tl.int32)

    resident = _value_tiles(pointers, 0, place, V, DELTA, BV)
    dqk, dkk, dbeta = _through_values(pointers, resident, v_ptr, w_ptr, dv_ptr, dw_ptr, vectors, place, V, DELTA, BV)
    diagonal = scale * tl.sum(tl.where(rows[:, None] == rows[None, :], dqk, 0.0), 1)[:, None]
    dqk, dkk = (scale * dqk).to(WORK), (-dkk).to(WORK)

    for first_key in range(0, K, BK):
        if dstates_ptr is None:
            dq, dgated, dk, dwhole = _finished_products(states_ptr + cell * ((3 * CHUNK + 1) * K) + first_key, K, BK)
        else:
            offset = cell * (K * V) + first_key
            dq, dgated, dk, dwhole = _through_states(
                pointers, resident, states_ptr + offset, dstates_ptr + offset, place, K, V, DECAY, DELTA, BK, BV
            )
        q = tl.load(rows_of(q_ptr + first_key, token, head // group, heads // group, K, BK), live, 0.0)
        k = tl.load(rows_of(k_ptr + first_key, token, head // group, heads // group, K, BK), live, 0.0)
        g = floored(tl.load(rows_of(g_ptr + first_key, token, head, heads, K, BK), live, 0.0))
        from_start, to_end = channel_ends(g, WORK)
        dq *= scale * from_start
        dk *= to_end
        reads, writes = dq * q, (dk * k).to(WORK)
        if DELTA != ABSENT:
            if DELTA == PER_HEAD:
                b = tl.load(vectors + BETA)[:, None]
            else:
                b = tl.load(rows_of(b_ptr + first_key, token, head, heads, K, BK), live, 0.0)
            dgated *= -from_start
            reads += dgated * b * k
        # The state that passes through spans what a read by the last token does.
        reads += tl.where(rows[:, None] == CHUNK - 1, (tl.exp(tl.sum(g, 0)) * dwhole)[None, :], 0.0)

        # A pair's term enters `reads` twice, from the same rounded factors, so that it cancels outside its span.
        for level in range(depth + 1):
            after, before, pairs = level_factors(g, level, depth, WORK)
            earlier, later, weights = (k * before).to(WORK), (q * after).to(WORK), tl.where(pairs, dqk, 0.0).to(WORK)
            dlater, dearlier = dot(weights, earlier), dot(tl.trans(weights), later)
            dq += after * dlater
            reads += later * dlater
            if DELTA != ABSENT:
                later, weights = (after * b * k).to(WORK), tl.where(pairs, dkk, 0.0).to(WORK)
                dlater, dearlier = dot(weights, earlier), dot(tl.trans(weights), later, dearlier)
                dgated += after * dlater
                reads += later * dlater
            dk += before * dearlier
            reads -= earlier * dearlier

        if DELTA != ABSENT:
            dk += b * dgated
        if DELTA == PER_HEAD:
            dbeta += tl.sum(dgated * k, 1)
        if DELTA == PER_CHANNEL:
            tl.store(rows_of(db_ptr + first_key, token, head, heads, K, BK), dgated * k, live)
        tl.store(rows_of(dq_ptr + first_key, token, head, heads, K, BK), dq + diagonal * k, live)
        tl.store(rows_of(dk_ptr + first_key, token, head, heads, K, BK), dk + diagonal * q, live)
        onwards = tl.where(rows[:, None] <= rows[None, :], 1.0, 0.0)
        dg = dot((1.0 - onwards).to(WORK), writes, signed_sums(onwards, reads, WORK))
        tl.store(rows_of(dg_ptr + first_key, token, head, heads, K, BK), dg, live)

    if DELTA == PER_HEAD:
        tl.store(db_ptr + (token + rows) * heads + head, dbeta, rows < count)
