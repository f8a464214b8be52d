# mypy: disable-error-code="untyped-decorator"
"""The reverse scan and every gradient of a chunk, fused, where decay is absent or per head.

One program walks one segment of a sequence and head. dstate, dresidual and the matrices of pairs never
reach global memory. Shared memory is full at W = 128, so each tile is fetched again as soon as its last
product is done, and results leave through tiles that are free by then.
"""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kgen_guard.reference_kernels.native.matrix import accumulator, issue, publish, release, result, signals
from kgen_guard.reference_kernels.native.staging import (
    GATES,
    fetch,
    flat,
    gate,
    indices,
    opaque_zero,
    outer_state,
    ring_for,
    token_tile,
    transposed,
    whole_of,
)
from kgen_guard.reference_kernels.native.sums import BY_Q, BY_V, COLUMNS, HELD, OVERLAP, PASSES, ROWS, SUMS, WRITES
from kgen_guard.reference_kernels.native.versions import barrier, copy_out
from kgen_guard.reference_kernels.recurrence.tiles import (
    BETA,
    CHUNK,
    FROM_START,
    LOG2_E,
    RUNNING,
    RUNTIME_SIZES,
    TO_END,
    VECTORS,
    locate_sequence,
    sequence_of,
)


@gluon.jit
def _fetch_upstream(
    arrived: gl.tensor, wanted: gl.tensor, parts: gl.tuple, at: gl.tuple, cell: gl.tensor,
    W: gl.constexpr, DELTA: gl.constexpr,
) -> None:  # fmt: skip
    """Fetch do, scores and, under a delta rule, inverse. `parts` has their sources and then their rings."""
    do, scores = (parts[0], at, parts[3].index(0)), (parts[1], (cell * CHUNK, 0), parts[4].index(0))
    if DELTA:
        inverse = (parts[2], (cell * CHUNK, 0), parts[5].index(0))
        fetch(arrived, wanted, CHUNK * (W + 2 * CHUNK), (do, scores, inverse))
    else:
        fetch(arrived, wanted, CHUNK * (W + CHUNK), (do, scores))


@gluon.jit
def _fetch_states(
    arrived: gl.tensor, wanted: gl.tensor, parts: gl.tuple, at: gl.tuple, cell: gl.tensor,
    W: gl.constexpr, DELTA: gl.constexpr,
) -> None:  # fmt: skip
    """Fetch updates, state and, under a delta rule, v, likewise."""
    updates, state = (parts[0], at, parts[3].index(0)), (parts[1], (cell * W, 0), parts[4].index(0))
    if DELTA:
        fetch(arrived, wanted, W * (2 * CHUNK + W), (updates, state, (parts[2], at, parts[5].index(0))))
    else:
        fetch(arrived, wanted, W * (CHUNK + W), (updates, state))


@gluon.jit
def _fetch_keys(
    arrived: gl.tensor, wanted: gl.tensor, parts: gl.tuple, at: gl.tuple, cell: gl.tensor, stage: gl.tensor,
    W: gl.constexpr,
) -> None:  # fmt: skip
    """Fetch k and the vectors, likewise. They are used throughout a step, so their rings have two stages."""
    k, vectors = (parts[0], at, parts[2].index(stage)), (parts[1], (cell * VECTORS,), parts[3].index(stage))
    fetch(arrived, wanted, CHUNK * W + 2 * GATES, (k, vectors))


@gluon.jit
def _spans(vectors: gl.tensor, SQUARE: gl.constexpr) -> gl.tensor:
    """Return G_i - G_j in base 2."""
    return (gate(vectors, RUNNING, 0, SQUARE) - gate(vectors, RUNNING, 1, SQUARE)) * LOG2_E


@gluon.jit
def _put_vector(ptr: gl.tensor, x: gl.tensor) -> None:
    gl.store(ptr + gl.arange(0, x.shape[0], x.type.layout), x)


@gluon.jit
def _put_row_sums(ptr: gl.tensor, x: gl.tensor) -> None:
    """Store [CHUNK, 2] sums of half rows, so that no warp waits for another. A later kernel adds them up."""
    _put_vector(ptr, gl.sum(x.reshape([2 * CHUNK, x.shape[1] // 2]), 1))


@gluon.jit
def _put_column_sums(ptr: gl.tensor, x: gl.tensor) -> None:
    """Store [4, CHUNK] sums of quarter columns."""
    _put_vector(ptr, gl.sum(x.reshape([4, CHUNK // 4, CHUNK]), 1).reshape([4 * CHUNK]))


@gluon.jit(do_not_specialize=[*RUNTIME_SIZES, "has_dfinal", "has_dinitial", "every"])
def reverse_heads(
    q_in: gl.tensor, k_in: gl.tensor, v_in: gl.tensor, do_in: gl.tensor, updates_in: gl.tensor, states_in: gl.tensor,
    scores_in: gl.tensor, inverse_in: gl.tensor | None, vectors_in: gl.tensor,
    dq_out: gl.tensor, dk_out: gl.tensor, dv_out: gl.tensor, sums_ptr: gl.tensor, units_ptr: gl.tensor | None,
    ends_ptr: gl.tensor, dfinal_ptr: gl.tensor, has_dfinal: gl.tensor, dinitial_ptr: gl.tensor, has_dinitial: gl.tensor,
    every: gl.tensor,
    scale: gl.tensor, bounds_ptr: gl.tensor | None, length: gl.tensor, sequences: gl.tensor, heads: gl.tensor,
    group: gl.tensor, W: gl.constexpr, DELTA: gl.constexpr, TMEM: gl.constexpr,
    WIDE: gl.constexpr, WIDE_MEMORY: gl.constexpr, STATE: gl.constexpr, STATE_MEMORY: gl.constexpr,
    SQUARE: gl.constexpr, SQUARE_MEMORY: gl.constexpr,
) -> None:  # fmt: skip
    """Write dq, dk, dv and the partial sums of dg and dbeta, for one segment of `every` chunks."""
    WORK: gl.constexpr = q_in.dtype
    slot, head = gl.program_id(0) // heads, gl.program_id(0) % heads
    sequence = sequence_of(bounds_ptr, slot, length, sequences, every * CHUNK)
    segment = slot - locate_sequence(bounds_ptr, sequence, length, every * CHUNK)[2].to(gl.int32)
    start, count, first_slot = locate_sequence(bounds_ptr, sequence, length, CHUNK)
    start, chunks = start.to(gl.int32), (count + CHUNK - 1) // CHUNK
    chunk = gl.minimum(chunks, (segment + 1) * every) - 1
    steps = gl.where(segment < 0, 0, chunk + 1 - segment * every)
    cell, stream = (first_slot.to(gl.int32) + chunk) * heads + head, sequence * heads + head
    own, shared = head * W, head // group * W

    q_ring, v_ring, do_ring, updates_ring = ring_for(q_in), ring_for(v_in), ring_for(do_in), ring_for(updates_in)
    k_ring, vectors_ring = ring_for(k_in, 2), ring_for(vectors_in, 2)
    state_ring, rounded_ring = ring_for(states_in), ring_for(states_in)
    scores_ring, inverse_ring = ring_for(scores_in), ring_for(scores_in)
    dqk_ring, dkk_ring = ring_for(scores_in), ring_for(scores_in)
    spare_ring, decayed_ring = ring_for(dq_out), ring_for(do_in)

    # The plan of tensor memory.
    for_state = accumulator(W, W, STATE, STATE_MEMORY, TMEM)
    first, second = accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM), accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM)
    for_dq = accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM)
    for_pairs = accumulator(CHUNK, CHUNK, SQUARE, SQUARE_MEMORY, TMEM)
    for_kk = accumulator(CHUNK, CHUNK, SQUARE, SQUARE_MEMORY, TMEM)

    loads, done = signals(4), signals(13)
    has_q, has_k, has_upstream, has_states = loads.index(0), loads.index(1), loads.index(2), loads.index(3)
    publish()
    upstream = (do_in, scores_in, inverse_in, do_ring, scores_ring, inverse_ring)
    states = (updates_in, states_in, v_in, updates_ring, state_ring, v_ring)
    keyed = (k_in, vectors_in, k_ring, vectors_ring)
    next_own, next_shared = token_tile(start, count, chunk, own), token_tile(start, count, chunk, shared)
    _fetch_upstream(has_upstream, steps > 0, upstream, next_own, cell, W, DELTA)
    _fetch_keys(has_k, steps > 0, keyed, next_shared, cell, 0, W)
    _fetch_states(has_states, steps > 0, states, next_own, cell, W, DELTA)
    fetch(has_q, steps > 0, CHUNK * W, ((q_in, next_shared, q_ring.index(0)),))

    rows, j = indices(CHUNK, 0, SQUARE), indices(CHUNK, 1, SQUARE)
    if units_ptr is not None:
        upstream_unit = gl.load(units_ptr + stream * 2 + 1)
        both_units = gl.load(units_ptr + stream * 2) * upstream_unit
    else:
        upstream_unit, both_units = 1.0, 1.0
    is_last = chunk == chunks - 1
    dstate = gl.load(outer_state(dfinal_ptr, stream, 0, W, W, STATE), is_last & (has_dfinal != 0), 0.0)
    dstate += gl.load(outer_state(ends_ptr, gl.program_id(0), 0, W, W, STATE), (steps > 0) & ~is_last, 0.0)

    for step in tl.range(steps, disable_licm=True):
        phase, more, zero = step & 1, step + 1 < steps, opaque_zero(step)
        sums, vectors = sums_ptr + cell.to(gl.int64) * SUMS, vectors_ring.index(phase)
        here, i = token_tile(start, count, chunk, own), rows + zero
        next_own, next_shared = token_tile(start, count, chunk - 1, own), token_tile(start, count, chunk - 1, shared)
        q_tile, k_tile, v_tile = q_ring.index(zero), k_ring.index(phase), v_ring.index(zero)
        q, k, v, do = flat(q_tile), flat(k_tile), flat(v_tile), flat(do_ring.index(zero))
        updates, state, rounded = flat(updates_ring.index(zero)), state_ring.index(zero), rounded_ring.index(zero)
        scores, inverse = scores_ring.index(zero), inverse_ring.index(zero)
        dqk_tile, dkk_tile, spare_tile = dqk_ring.index(zero), dkk_ring.index(zero), spare_ring.index(zero)
        spare, decayed = flat(spare_tile), flat(decayed_ring.index(zero))

        # dupdates, from the outputs and from dstate.
        rounded.store(dstate.to(WORK))
        mbarrier.wait(has_upstream, phase)
        mbarrier.wait(has_k, phase)
        publish()
        by_state = issue(second, done.index(1), None, (k, transposed(rounded)), TMEM)
        by_outputs = issue(first, done.index(0), None, (transposed(scores), do), TMEM)
        decayed.store((scale * gate(vectors, FROM_START, 0, WIDE) * do.load(WIDE)).to(WORK))
        tma.store_wait(0)
        barrier()
        _fetch_keys(has_k, more, keyed, next_shared, cell - heads, 1 - phase, W)
        dresidual = gate(vectors, TO_END, 0, WIDE) * result(by_state, 1, phase, WIDE, TMEM)
        dresidual += result(by_outputs, 0, phase, WIDE, TMEM)

        # Through the inverse. Meanwhile, all that do contributes.
        if DELTA:
            spare.store(dresidual.to(WORK))
        mbarrier.wait(has_states, phase)
        publish()
        dscores = issue(for_pairs, done.index(2), None, (do, transposed(updates)), TMEM)
        if DELTA:
            solving = issue(first, done.index(3), dresidual, (transposed(inverse), spare), TMEM)
        _put_vector(sums + PASSES, gl.sum(dstate * state.load(STATE), 1))
        mbarrier.wait(has_q, phase)
        passing = issue(for_state, done.index(5), whole_of(vectors, STATE) * dstate, (transposed(decayed), q), TMEM)

        decay = gl.exp2(gl.where(i >= j, _spans(vectors, SQUARE), float("-inf")))
        dqk = result(dscores, 1 + DELTA, phase, SQUARE, TMEM)
        pairs = dqk * scores.load(SQUARE)
        dqk_tile.store((scale * decay * dqk).to(WORK))
        reading = issue(for_dq, done.index(4), None, (decayed, state), TMEM)
        if DELTA:
            dresidual = result(solving, 2, phase, WIDE, TMEM)
        barrier()
        _fetch_upstream(has_upstream, more, upstream, next_own, cell - heads, W, DELTA)
        if DELTA:
            spare.store(dresidual.to(WORK))
            _put_row_sums(sums + BY_V, dresidual * v.load(WIDE))
            beta = gate(vectors, BETA, 0, WIDE)
            v.store((upstream_unit * beta * dresidual).to(WORK))
        else:
            v.store((upstream_unit * dresidual).to(WORK))
        dstate = result(passing, 1, phase, STATE, TMEM)
        dq = result(reading, 0, phase, WIDE, TMEM)

        # All that dresidual contributes.
        if DELTA:
            barrier()
            decayed.store((-beta * gate(vectors, FROM_START, 0, WIDE) * dresidual).to(WORK))
        publish()
        copy_out(dv_out, here, v_tile)
        if DELTA:
            doverlap = issue(for_pairs, done.index(6), None, (spare, transposed(updates)), TMEM)
            overlapping = issue(for_kk, done.index(7), None, (k, transposed(k)), TMEM)
            passing = issue(for_state, done.index(9), dstate, (transposed(decayed), k), TMEM)
        _put_row_sums(sums + BY_Q, dq * q.load(WIDE))
        if DELTA:
            decay = gl.exp2(_spans(vectors, SQUARE))  # Kept from above, it would be spilled.
            dkk = gl.where(i > j, -decay * result(doverlap, 2, phase, SQUARE, TMEM), 0.0)
            overlaps = dkk * result(overlapping, 1, phase, SQUARE, TMEM)
            beta_i = gate(vectors, BETA, 0, SQUARE)
            dkk_tile.store((beta_i * dkk).to(WORK))
            _put_row_sums(sums + OVERLAP, overlaps)
            pairs += beta_i * overlaps
            holding = issue(second, done.index(8), None, (spare, state), TMEM)
        writing = issue(first, done.index(10), None, (updates, rounded), TMEM)
        finishing_dq = issue(for_dq, done.index(11), dq, (dqk_tile, k), TMEM)
        pairs = gl.where(i > j, pairs, 0.0)
        _put_row_sums(sums + ROWS, pairs)
        _put_column_sums(sums + COLUMNS, pairs)

        keys = k.load(WIDE)
        if DELTA:
            dstate = result(passing, 3, phase, STATE, TMEM)
            dreaders = gate(vectors, FROM_START, 0, WIDE) * result(holding, 2, phase, WIDE, TMEM)
            _put_row_sums(sums + HELD, dreaders * keys)
        dk = gate(vectors, TO_END, 0, WIDE) * result(writing, 1, phase, WIDE, TMEM)
        if DELTA:
            tma.store_wait(0)
        publish()
        _fetch_states(has_states, more, states, next_own, cell - heads, W, DELTA)
        _put_row_sums(sums + WRITES, dk * keys)
        if DELTA:
            factors = (transposed(dqk_tile), q, dkk_tile, k, transposed(dkk_tile), k)
            dk -= gate(vectors, BETA, 0, WIDE) * dreaders
            finishing_dk = issue(first, done.index(12), dk, factors, TMEM)
        else:
            finishing_dk = issue(first, done.index(12), dk, (transposed(dqk_tile), q), TMEM)

        chunk, cell = chunk - 1, cell - heads
        spare.store((both_units * result(finishing_dq, 1 + 2 * DELTA, phase, WIDE, TMEM)).to(WORK))
        dk = result(finishing_dk, 0, phase, WIDE, TMEM)
        barrier()
        fetch(has_q, more, CHUNK * W, ((q_in, next_shared, q_tile),))
        k.store((both_units * dk).to(WORK))
        publish()
        copy_out(dq_out, here, spare_tile)
        copy_out(dk_out, here, k_tile)

    dinitial = outer_state(dinitial_ptr, stream, 0, W, W, STATE)
    gl.store(dinitial, upstream_unit * dstate, (has_dinitial != 0) & (segment == 0))
    tma.store_wait(0)
    release(loads, done)
