# mypy: disable-error-code="untyped-decorator"
"""A chunk's gradients from its state, dstate, updates and dresidual, where decay is absent or per head."""

from __future__ import annotations

import triton
import triton.language as tl

from kgen_guard.reference_kernels.recurrence.decays import head_decay
from kgen_guard.reference_kernels.recurrence.products import through_states, through_values, value_tiles
from kgen_guard.reference_kernels.recurrence.tiles import (
    ABSENT,
    BETA,
    CHUNK,
    FROM_START,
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


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def gradients_heads(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor,
    do_ptr: tl.tensor, vectors_ptr: tl.tensor, states_ptr: tl.tensor, dstates_ptr: tl.tensor,
    updates_ptr: tl.tensor, dresidual_ptr: tl.tensor,
    dq_ptr: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor, dg_ptr: tl.tensor, db_ptr: tl.tensor,
    scale: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    group: tl.tensor, K: tl.constexpr, V: tl.constexpr, DECAY: tl.constexpr, DELTA: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """One program a chunk and head. Decay scales the matrices of pairs."""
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
    resident = value_tiles(pointers, 0, place, V, DELTA, BV)
    dqk, dkk, dbeta = through_values(pointers, resident, v_ptr, None, dv_ptr, None, vectors, place, V, DELTA, BV)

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
        dq, dreaders, dk, dwhole = through_states(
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
