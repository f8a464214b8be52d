# mypy: disable-error-code="untyped-decorator"
"""The reverse scan and every gradient of a chunk, fused, where decay is absent or per head.

One program walks one segment of a sequence and head. dstate, dresidual and the matrices of pairs never
reach global memory. Shared memory is full at W = 128, so each tile is fetched again as soon as its last
product is done, and results leave through tiles that are free by then.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kgen_guard.reference_kernels.native.matrix import accumulator, issue, publish, result, signals
from kgen_guard.reference_kernels.native.staging import (
    fetch,
    fetch_states,
    fetch_upstream,
    flat,
    indices,
    opaque_zero,
    outer_state,
    put_column_sums,
    put_row_sums,
    put_vector,
    room_for,
    segment_of,
    turned,
)
from kgen_guard.reference_kernels.native.sums import BY_Q, BY_V, COLUMNS, HELD, OVERLAP, PASSES, ROWS, SUMS, WRITES
from kgen_guard.reference_kernels.native.versions import barrier, copy_out
from kgen_guard.reference_kernels.recurrence.tiles import BETA, CHUNK, FROM_START, RUNNING, TO_END, VECTORS


@gluon.jit(do_not_specialize=["has_start", "has_dinitial", "length", "heads", "group", "every"])
def reverse_heads(
    q_in: gl.tensor, k_in: gl.tensor, v_in: gl.tensor, do_in: gl.tensor, updates_in: gl.tensor, states_in: gl.tensor,
    scores_in: gl.tensor, inverse_in: gl.tensor, dq_out: gl.tensor, dk_out: gl.tensor, dv_out: gl.tensor,
    vectors_ptr: gl.tensor, sums_ptr: gl.tensor, units_ptr: gl.tensor | None,
    start_ptr: gl.tensor, has_start: gl.tensor, dinitial_ptr: gl.tensor, has_dinitial: gl.tensor,
    scale: gl.tensor, length: gl.tensor, heads: gl.tensor, group: gl.tensor, every: gl.tensor,
    W: gl.constexpr, DELTA: gl.constexpr, TMEM: gl.constexpr, WIDE: gl.constexpr, WIDE_MEMORY: gl.constexpr,
    STATE: gl.constexpr, STATE_MEMORY: gl.constexpr, SQUARE: gl.constexpr, SQUARE_MEMORY: gl.constexpr,
) -> None:  # fmt: skip
    WORK: gl.constexpr = q_in.dtype
    sequence, head, chunk, cell, steps = segment_of(length, heads, every)
    own, shared = head * W, head // group * W

    q_ring, v_ring, do_ring, updates_ring = room_for(q_in), room_for(v_in), room_for(do_in), room_for(updates_in)
    k_ring = gl.allocate_shared_memory(WORK, [2, 1, CHUNK, W], k_in.layout)
    state_ring, rounded_ring = room_for(states_in), room_for(states_in)
    scores_ring, inverse_ring = room_for(scores_in), room_for(inverse_in)
    dqk_ring, dkk_ring = room_for(scores_in), room_for(scores_in)
    spare_ring, decayed_ring = room_for(dq_out), room_for(do_in)

    # The plan of tensor memory.
    for_state = accumulator(W, W, STATE, STATE_MEMORY, TMEM)
    first, second = accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM), accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM)
    for_dq = accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM)
    for_pairs = accumulator(CHUNK, CHUNK, SQUARE, SQUARE_MEMORY, TMEM)
    for_kk = accumulator(CHUNK, CHUNK, SQUARE, SQUARE_MEMORY, TMEM)

    loads, done = signals(5), signals(13)
    has_q, has_k, has_v = loads.index(0), loads.index(1), loads.index(2)
    has_upstream, has_states = loads.index(3), loads.index(4)
    publish()
    upstream = (do_in, scores_in, inverse_in, do_ring, scores_ring, inverse_ring)
    states = (updates_in, states_in, updates_ring, state_ring)
    fetch_upstream(has_upstream, True, upstream, (sequence, chunk * CHUNK, own), cell, W, DELTA)
    fetch(has_k, True, CHUNK * W, ((k_in, (sequence, chunk * CHUNK, shared), k_ring.index(0)),))
    fetch_states(has_states, True, states, (sequence, chunk * CHUNK, own), cell, W)
    fetch(has_q, True, CHUNK * W, ((q_in, (sequence, chunk * CHUNK, shared), q_ring.index(0)),))
    if DELTA:
        fetch(has_v, True, CHUNK * W, ((v_in, (sequence, chunk * CHUNK, own), v_ring.index(0)),))

    rows, i, j = indices(CHUNK, 0, WIDE), indices(CHUNK, 0, SQUARE), indices(CHUNK, 1, SQUARE)
    from_start = gl.load(vectors_ptr + cell.to(gl.int64) * VECTORS + FROM_START + rows)
    to_end = gl.load(vectors_ptr + cell.to(gl.int64) * VECTORS + TO_END + rows)
    if units_ptr is not None:
        upstream_unit = gl.load(units_ptr + (sequence * heads + head) * 2 + 1)
        both_units = gl.load(units_ptr + (sequence * heads + head) * 2) * upstream_unit
    else:
        upstream_unit, both_units = 1.0, 1.0
    unsplit = every * CHUNK >= length
    dstate = gl.load(outer_state(start_ptr, gl.program_id(0), unsplit, W, STATE), has_start != 0, 0.0)

    for step in range(steps):
        phase, more, token, sooner = step & 1, step + 1 < steps, chunk * CHUNK, (chunk - 1) * CHUNK
        vectors, sums = vectors_ptr + cell.to(gl.int64) * VECTORS, sums_ptr + cell.to(gl.int64) * SUMS
        zero = opaque_zero(step)
        q_tile, k_tile, v_tile = q_ring.index(zero), k_ring.index(phase), v_ring.index(zero)
        q, k, v, do = flat(q_tile), flat(k_tile), flat(v_tile), flat(do_ring.index(zero))
        updates, state, rounded = flat(updates_ring.index(zero)), state_ring.index(zero), rounded_ring.index(zero)
        scores, inverse = scores_ring.index(zero), inverse_ring.index(zero)
        dqk_tile, dkk_tile, spare_tile = dqk_ring.index(zero), dkk_ring.index(zero), spare_ring.index(zero)
        spare, decayed = flat(spare_tile), flat(decayed_ring.index(zero))
        running_i, running_j = gl.load(vectors + RUNNING + i), gl.load(vectors + RUNNING + j)
        whole = gl.load(vectors + FROM_START + CHUNK - 1)
        if DELTA:
            beta, beta_i = gl.load(vectors + BETA + rows), gl.load(vectors + BETA + i)

        # dupdates, from the outputs and from dstate.
        rounded.store(dstate.to(WORK))
        mbarrier.wait(has_upstream, phase)
        mbarrier.wait(has_k, phase)
        publish()
        by_state = issue(second, done.index(1), None, (k, turned(rounded)), TMEM)
        by_outputs = issue(first, done.index(0), None, (turned(scores), do), TMEM)
        decayed.store((scale * from_start * do.load(WIDE)).to(WORK))
        tma.store_wait(0)
        barrier()
        fetch(has_k, more, CHUNK * W, ((k_in, (sequence, sooner, shared), k_ring.index(1 - phase)),))
        dresidual = to_end * result(by_state, 1, phase, WIDE, TMEM) + result(by_outputs, 0, phase, WIDE, TMEM)

        # Through the inverse. Meanwhile, all that do contributes.
        if DELTA:
            spare.store(dresidual.to(WORK))
        mbarrier.wait(has_states, phase)
        publish()
        dscores = issue(for_pairs, done.index(2), None, (do, turned(updates)), TMEM)
        if DELTA:
            solving = issue(first, done.index(3), dresidual, (turned(inverse), spare), TMEM)
        put_vector(sums + PASSES, gl.sum(dstate * state.load(STATE), 1))
        mbarrier.wait(has_q, phase)
        passing = issue(for_state, done.index(5), whole * dstate, (turned(decayed), q), TMEM)

        decay = gl.exp(gl.where(i >= j, running_i - running_j, float("-inf")))
        dqk = result(dscores, 1 + DELTA, phase, SQUARE, TMEM)
        pairs = dqk * scores.load(SQUARE)
        dqk_tile.store((scale * decay * dqk).to(WORK))
        reading = issue(for_dq, done.index(4), None, (decayed, state), TMEM)
        if DELTA:
            dresidual = result(solving, 2, phase, WIDE, TMEM)
        barrier()
        fetch_upstream(has_upstream, more, upstream, (sequence, sooner, own), cell - heads, W, DELTA)
        if DELTA:
            spare.store(dresidual.to(WORK))
            mbarrier.wait(has_v, phase)
            put_row_sums(sums + BY_V, dresidual * v.load(WIDE))
            v.store((upstream_unit * beta * dresidual).to(WORK))
        else:
            v.store((upstream_unit * dresidual).to(WORK))
        dstate = result(passing, 1, phase, STATE, TMEM)
        dq = result(reading, 0, phase, WIDE, TMEM)

        # All that dresidual contributes.
        if DELTA:
            barrier()
            decayed.store((-beta * from_start * dresidual).to(WORK))
        publish()
        copy_out(dv_out, (sequence, token, own), v_tile)
        if DELTA:
            doverlap = issue(for_pairs, done.index(6), None, (spare, turned(updates)), TMEM)
            overlapping = issue(for_kk, done.index(7), None, (k, turned(k)), TMEM)
            passing = issue(for_state, done.index(9), dstate, (turned(decayed), k), TMEM)
        put_row_sums(sums + BY_Q, dq * q.load(WIDE))
        if DELTA:
            dkk = gl.where(i > j, -decay * result(doverlap, 2, phase, SQUARE, TMEM), 0.0)
            overlaps = dkk * result(overlapping, 1, phase, SQUARE, TMEM)
            dkk_tile.store((beta_i * dkk).to(WORK))
            put_row_sums(sums + OVERLAP, overlaps)
            pairs += beta_i * overlaps
            holding = issue(second, done.index(8), None, (spare, state), TMEM)
        writing = issue(first, done.index(10), None, (updates, rounded), TMEM)
        finishing_dq = issue(for_dq, done.index(11), dq, (dqk_tile, k), TMEM)
        pairs = gl.where(i > j, pairs, 0.0)
        put_row_sums(sums + ROWS, pairs)
        put_column_sums(sums + COLUMNS, pairs)

        keys = k.load(WIDE)
        if DELTA:
            dstate = result(passing, 3, phase, STATE, TMEM)
            dreaders = from_start * result(holding, 2, phase, WIDE, TMEM)
            put_row_sums(sums + HELD, dreaders * keys)
        dk = to_end * result(writing, 1, phase, WIDE, TMEM)
        if DELTA:
            tma.store_wait(0)
        publish()
        fetch_states(has_states, more, states, (sequence, sooner, own), cell - heads, W)
        put_row_sums(sums + WRITES, dk * keys)
        if DELTA:
            fetch(has_v, more, CHUNK * W, ((v_in, (sequence, sooner, own), v_tile),))
            factors = (turned(dqk_tile), q, dkk_tile, k, turned(dkk_tile), k)
            finishing_dk = issue(first, done.index(12), dk - beta * dreaders, factors, TMEM)
        else:
            finishing_dk = issue(first, done.index(12), dk, (turned(dqk_tile), q), TMEM)

        chunk, cell = chunk - 1, cell - heads
        from_start = gl.load(vectors_ptr + cell.to(gl.int64) * VECTORS + FROM_START + rows, more, 0.0)
        to_end = gl.load(vectors_ptr + cell.to(gl.int64) * VECTORS + TO_END + rows, more, 0.0)
        spare.store((both_units * result(finishing_dq, 1 + 2 * DELTA, phase, WIDE, TMEM)).to(WORK))
        dk = result(finishing_dk, 0, phase, WIDE, TMEM)
        barrier()
        fetch(has_q, more, CHUNK * W, ((q_in, (sequence, sooner, shared), q_tile),))
        k.store((both_units * dk).to(WORK))
        publish()
        copy_out(dq_out, (sequence, token, own), spare_tile)
        copy_out(dk_out, (sequence, token, own), k_tile)

    dinitial = outer_state(dinitial_ptr, sequence * heads + head, True, W, STATE)
    gl.store(dinitial, upstream_unit * dstate, (has_dinitial != 0) & (chunk < 0))
    tma.store_wait(0)
