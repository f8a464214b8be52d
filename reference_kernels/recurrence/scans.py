# mypy: disable-error-code="untyped-decorator"
"""The two walks along a sequence. One program a sequence, head and block of value channels.

Tiles are transposed here, with value channels as rows. Each product's result is then the left operand of
the next, so that it stays in registers. Unless decay is per channel, queries, readers and writers are plain
q and k, and their gates scale the other operand.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kgen_guard.reference_kernels.recurrence.tiles import (
    ABSENT,
    BETA,
    CHUNK,
    FROM_START,
    PER_CHANNEL,
    PER_HEAD,
    RUNTIME_SIZES,
    TO_END,
    VECTORS,
    columns_of,
    dot,
    laid_out_like,
    locate_sequence,
    rows_of,
    square_of,
)


@triton.jit
def _outer_state(ptr: tl.tensor, program: tl.tensor, K: tl.constexpr, V: tl.constexpr, BV: tl.constexpr) -> tl.tensor:
    """Pointers to a program's part of an initial or final state, which callers keep as [K, V]."""
    values = program % (V // BV) * BV + tl.arange(0, BV)
    return ptr + (program // (V // BV)).to(tl.int64) * (K * V) + (values[:, None] + tl.arange(0, K)[None, :] * V)


@triton.jit
def _decayed(
    state: tl.tensor, vectors_ptr: tl.tensor, whole_ptr: tl.tensor, cell: tl.tensor, K: tl.constexpr,
    DECAY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if DECAY == PER_HEAD:
        state *= tl.load(vectors_ptr + cell * VECTORS + FROM_START + CHUNK - 1)
    if DECAY == PER_CHANNEL:
        state *= tl.load(whole_ptr + cell * K + tl.arange(0, K))[None, :]
    return state


@triton.jit
def _widened(x: tl.tensor) -> tl.tensor:
    """x in fp32. Triton prefetches only the operands of products, and waits for any other tile in registers."""
    if x.dtype != tl.float32:
        rows = tl.arange(0, CHUNK)
        x = dot(x, tl.where(rows[:, None] == rows[None, :], 1.0, 0.0).to(x.dtype))
    return x


@triton.jit
def _walk_forwards(
    program: tl.tensor, queries_ptr: tl.tensor, readers_ptr: tl.tensor, writers_ptr: tl.tensor, whole_ptr: tl.tensor,
    scores_ptr: tl.tensor, inverse_ptr: tl.tensor, vectors_ptr: tl.tensor, v_ptr: tl.tensor, w_ptr: tl.tensor,
    initial_ptr: tl.tensor, has_initial: tl.tensor, o_ptr: tl.tensor, states_ptr: tl.tensor, updates_ptr: tl.tensor,
    scale: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, heads: tl.tensor, group: tl.tensor,
    K: tl.constexpr, V: tl.constexpr, DECAY: tl.constexpr, DELTA: tl.constexpr, BV: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Writes the outputs if o_ptr is given, or else each chunk's state and updates. Returns the final state."""
    WORK: tl.constexpr = v_ptr.dtype.element_ty
    first, stream = program % (V // BV) * BV, program // (V // BV)
    head, rows = stream % heads, tl.arange(0, CHUNK)
    key_head, key_heads = head // group, heads // group
    start, count, slot = locate_sequence(bounds_ptr, stream // heads, length, CHUNK)
    state_tile = (first + tl.arange(0, BV))[:, None] * K + tl.arange(0, K)[None, :]

    state = tl.load(_outer_state(initial_ptr, program, K, V, BV), has_initial != 0, 0.0)
    for chunk in tl.range((count + CHUNK - 1) // CHUNK, num_stages=STAGES):
        token, cell = start + chunk * CHUNK, (slot + chunk) * heads + head
        live, across = rows[:, None] < count - chunk * CHUNK, rows[None, :] < count - chunk * CHUNK
        vectors = vectors_ptr + cell * VECTORS + rows
        rounded = state.to(WORK)
        if o_ptr is None:
            tl.store(states_ptr + cell * (K * V) + state_tile, rounded)
        writers = tl.load(rows_of(writers_ptr, token, key_head, key_heads, K, K), live, 0.0)
        updates = tl.load(columns_of(v_ptr + first, token, head, heads, V, BV), across, 0.0)
        if DELTA != ABSENT:
            updates = _widened(updates)
            if DELTA == PER_HEAD:
                w = tl.load(vectors + BETA)[None, :]
            else:
                w = _widened(tl.load(columns_of(w_ptr + first, token, head, heads, V, BV), across, 0.0))
            if DECAY == PER_HEAD:
                residual = w * (updates - tl.load(vectors + FROM_START)[None, :] * dot(rounded, tl.trans(writers)))
            else:
                readers = tl.load(rows_of(readers_ptr, token, key_head, key_heads, K, K), live, 0.0)
                residual = w * updates - dot(rounded, tl.trans(readers))
            updates = dot(residual.to(WORK), tl.trans(tl.load(square_of(inverse_ptr, cell))), residual)
            if o_ptr is None:
                tl.store(columns_of(updates_ptr + first, token, head, heads, V, BV), updates.to(WORK), across)
        if o_ptr is not None:
            o = dot(rounded, tl.trans(tl.load(rows_of(queries_ptr, token, key_head, key_heads, K, K), live, 0.0)))
            if DECAY == PER_HEAD:
                o *= scale * tl.load(vectors + FROM_START)[None, :]
            if DECAY == ABSENT:
                o *= scale
            o = dot(updates.to(WORK), tl.trans(tl.load(square_of(scores_ptr, cell))), o)
            tl.store(columns_of(o_ptr + first, token, head, heads, V, BV), o.to(WORK), across)
        if DECAY == PER_HEAD:
            updates *= tl.load(vectors + TO_END)[None, :]
        state = dot(updates.to(WORK), writers, _decayed(state, vectors_ptr, whole_ptr, cell, K, DECAY))
    return state


@triton.jit
def _walk_backwards(
    program: tl.tensor, queries_ptr: tl.tensor, readers_ptr: tl.tensor, writers_ptr: tl.tensor, whole_ptr: tl.tensor,
    scores_ptr: tl.tensor, inverse_ptr: tl.tensor, vectors_ptr: tl.tensor, do_ptr: tl.tensor,
    dfinal_ptr: tl.tensor, has_dfinal: tl.tensor, dstates_ptr: tl.tensor, dresidual_ptr: tl.tensor,
    scale: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, heads: tl.tensor, group: tl.tensor,
    K: tl.constexpr, V: tl.constexpr, DECAY: tl.constexpr, DELTA: tl.constexpr, BV: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Write each chunk's dstate and dresidual, and return the initial state's gradient."""
    WORK: tl.constexpr = do_ptr.dtype.element_ty
    first, stream = program % (V // BV) * BV, program // (V // BV)
    head, rows = stream % heads, tl.arange(0, CHUNK)
    key_head, key_heads = head // group, heads // group
    start, count, slot = locate_sequence(bounds_ptr, stream // heads, length, CHUNK)
    state_tile = (first + tl.arange(0, BV))[:, None] * K + tl.arange(0, K)[None, :]
    chunks = (count + CHUNK - 1) // CHUNK

    dstate = tl.load(_outer_state(dfinal_ptr, program, K, V, BV), has_dfinal != 0, 0.0)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step
        token, cell = start + chunk * CHUNK, (slot + chunk) * heads + head
        live, across = rows[:, None] < count - chunk * CHUNK, rows[None, :] < count - chunk * CHUNK
        vectors = vectors_ptr + cell * VECTORS + rows
        rounded = dstate.to(WORK)
        tl.store(dstates_ptr + cell * (K * V) + state_tile, rounded)
        writers = tl.load(rows_of(writers_ptr, token, key_head, key_heads, K, K), live, 0.0)
        do = tl.load(columns_of(do_ptr + first, token, head, heads, V, BV), across, 0.0)
        dresidual = dot(rounded, tl.trans(writers))
        if DECAY == PER_HEAD:
            dresidual *= tl.load(vectors + TO_END)[None, :]
        dresidual = dot(do, tl.load(square_of(scores_ptr, cell)), dresidual)
        if DELTA != ABSENT:
            dresidual = dot(dresidual.to(WORK), tl.load(square_of(inverse_ptr, cell)), dresidual)
        tl.store(columns_of(dresidual_ptr + first, token, head, heads, V, BV), dresidual.to(WORK), across)

        if DECAY != PER_CHANNEL:
            do = laid_out_like(do, dresidual, count)
        if DECAY == PER_HEAD:
            from_start = tl.load(vectors + FROM_START)[None, :]
            do = (scale * from_start * do).to(WORK)
        if DECAY == ABSENT:
            do = (scale * do.to(tl.float32)).to(WORK)
        queries = tl.load(rows_of(queries_ptr, token, key_head, key_heads, K, K), live, 0.0)
        dstate = dot(do, queries, _decayed(dstate, vectors_ptr, whole_ptr, cell, K, DECAY))
        if DELTA != ABSENT:
            if DECAY == PER_HEAD:
                dstate = dot((-from_start * tl.load(vectors + BETA)[None, :] * dresidual).to(WORK), writers, dstate)
            else:
                readers = tl.load(rows_of(readers_ptr, token, key_head, key_heads, K, K), live, 0.0)
                dstate = dot((-dresidual).to(WORK), readers, dstate)
    return dstate


@triton.jit(do_not_specialize=[*RUNTIME_SIZES, "has_initial", "has_final"])
def scan_outputs(
    queries_ptr: tl.tensor, readers_ptr: tl.tensor, writers_ptr: tl.tensor, whole_ptr: tl.tensor,
    scores_ptr: tl.tensor, inverse_ptr: tl.tensor, vectors_ptr: tl.tensor, v_ptr: tl.tensor, w_ptr: tl.tensor,
    initial_ptr: tl.tensor, has_initial: tl.tensor, o_ptr: tl.tensor, final_ptr: tl.tensor, has_final: tl.tensor,
    scale: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    group: tl.tensor, K: tl.constexpr, V: tl.constexpr, DECAY: tl.constexpr, DELTA: tl.constexpr,
    BV: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The forward pass. No state but the last is written."""
    state = _walk_forwards(
        tl.program_id(0), queries_ptr, readers_ptr, writers_ptr, whole_ptr, scores_ptr, inverse_ptr, vectors_ptr,
        v_ptr, w_ptr, initial_ptr, has_initial, o_ptr, None, None,
        scale, bounds_ptr, length, heads, group, K, V, DECAY, DELTA, BV, STAGES,
    )  # fmt: skip
    tl.store(_outer_state(final_ptr, tl.program_id(0), K, V, BV), state, has_final != 0)


@triton.jit(do_not_specialize=[*RUNTIME_SIZES, "has_initial", "has_dfinal"])
def scan_both_ways(
    queries_ptr: tl.tensor, readers_ptr: tl.tensor, writers_ptr: tl.tensor, whole_ptr: tl.tensor,
    scores_ptr: tl.tensor, inverse_ptr: tl.tensor, vectors_ptr: tl.tensor, v_ptr: tl.tensor, w_ptr: tl.tensor,
    initial_ptr: tl.tensor, has_initial: tl.tensor, states_ptr: tl.tensor, updates_ptr: tl.tensor,
    do_ptr: tl.tensor, dfinal_ptr: tl.tensor, has_dfinal: tl.tensor,
    dstates_ptr: tl.tensor, dresidual_ptr: tl.tensor, dinitial_ptr: tl.tensor,
    scale: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    group: tl.tensor, K: tl.constexpr, V: tl.constexpr, DECAY: tl.constexpr, DELTA: tl.constexpr,
    BV: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Walk both ways. Neither walk needs the other, so they share a launch, and the slower goes first."""
    program, programs = tl.program_id(0), sequences * heads * (V // BV)
    if program < programs:
        dstate = _walk_backwards(
            program, queries_ptr, readers_ptr, writers_ptr, whole_ptr, scores_ptr, inverse_ptr, vectors_ptr,
            do_ptr, dfinal_ptr, has_dfinal, dstates_ptr, dresidual_ptr,
            scale, bounds_ptr, length, heads, group, K, V, DECAY, DELTA, BV, STAGES,
        )  # fmt: skip
        tl.store(_outer_state(dinitial_ptr, program, K, V, BV), dstate, has_initial != 0)
    program -= programs
    if program >= 0:
        _walk_forwards(
            program, queries_ptr, readers_ptr, writers_ptr, whole_ptr, scores_ptr, inverse_ptr, vectors_ptr,
            v_ptr, w_ptr, initial_ptr, has_initial, None, states_ptr, updates_ptr,
            scale, bounds_ptr, length, heads, group, K, V, DECAY, DELTA, BV, STAGES,
        )  # fmt: skip
