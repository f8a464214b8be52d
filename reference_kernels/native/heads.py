# mypy: disable-error-code="untyped-decorator"
"""The reverse scan and every gradient of a chunk, fused, where decay is absent or per head.

One program walks one segment of a sequence and head. dstate, dresidual and the matrices of pairs never
reach global memory. The consumer warps compute, and a producer warp, in `head_copies`, moves their tiles.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kgen_guard.reference_kernels.native.head_copies import (
    DQ_DK_READY,
    DQ_GONE,
    DV_READY,
    HANDOVERS,
    HAS_Q,
    HAS_STATES,
    HAS_UPSTREAM,
    STATES_USED,
    Inputs,
    Segment,
    copy_tiles,
)
from kgen_guard.reference_kernels.native.matrix import accumulator, issue, publish, release, result, signals
from kgen_guard.reference_kernels.native.staging import (
    flat,
    gate,
    indices,
    opaque_zero,
    outer_state,
    ring_for,
    ring_of,
    transposed,
    whole_of,
)
from kgen_guard.reference_kernels.native.sums import BY_Q, BY_V, COLUMNS, HELD, OVERLAP, PASSES, ROWS, SUMS, WRITES
from kgen_guard.reference_kernels.native.versions import barrier
from kgen_guard.reference_kernels.recurrence.tiles import (
    BETA,
    CHUNK,
    FROM_START,
    LOG2_E,
    RUNNING,
    RUNTIME_SIZES,
    TO_END,
    locate_sequence,
    sequence_of,
)


class Ends(NamedTuple):
    """Where a segment's dstate comes from, which is dfinal or the later segments, and where it goes."""

    dfinal_ptr: gl.tensor
    from_dfinal: gl.tensor
    later_ptr: gl.tensor
    from_later: gl.tensor
    dinitial_ptr: gl.tensor
    to_dinitial: gl.tensor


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


@gluon.jit
def _compute_gradients(
    rings: Inputs, spare_ring: gl.tensor, handovers: gl.tensor, done: gl.tensor, segment: Segment, ends: Ends,
    stream: gl.tensor, sums_ptr: gl.tensor, units_ptr: gl.tensor | None, scale: gl.tensor,
    W: gl.constexpr, DELTA: gl.constexpr, TMEM: gl.constexpr,
    WIDE: gl.constexpr, WIDE_MEMORY: gl.constexpr, STATE: gl.constexpr, STATE_MEMORY: gl.constexpr,
    SQUARE: gl.constexpr, SQUARE_MEMORY: gl.constexpr,
) -> None:  # fmt: skip
    """Walk the segment, on the consumer warps."""
    WORK: gl.constexpr = spare_ring.dtype
    rounded_ring, decayed_ring = ring_of(1, [W, W], WORK), ring_of(1, [CHUNK, W], WORK)
    dqk_ring, dkk_ring = ring_of(1, [CHUNK, CHUNK], WORK), ring_of(1, [CHUNK, CHUNK], WORK)

    # The plan of tensor memory.
    for_state = accumulator(W, W, STATE, STATE_MEMORY, TMEM)
    first, second = accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM), accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM)
    for_dq = accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM)
    for_pairs = accumulator(CHUNK, CHUNK, SQUARE, SQUARE_MEMORY, TMEM)
    for_kk = accumulator(CHUNK, CHUNK, SQUARE, SQUARE_MEMORY, TMEM)

    rows, j = indices(CHUNK, 0, SQUARE), indices(CHUNK, 1, SQUARE)
    if units_ptr is not None:
        upstream_unit = gl.load(units_ptr + stream * 2 + 1)
        both_units = gl.load(units_ptr + stream * 2) * upstream_unit
    else:
        upstream_unit, both_units = 1.0, 1.0
    dstate = gl.load(outer_state(ends.dfinal_ptr, stream, 0, W, W, STATE), ends.from_dfinal, 0.0)
    dstate += gl.load(outer_state(ends.later_ptr, gl.program_id(0), 0, W, W, STATE), ends.from_later, 0.0)

    for step in tl.range(segment.steps, disable_licm=True):
        phase, zero = step & 1, opaque_zero(step)
        sums = sums_ptr + (segment.last_cell - step * segment.heads).to(gl.int64) * SUMS
        vectors, i = rings.vectors.index(phase), rows + zero
        q, k, v = flat(rings.q.index(zero)), flat(rings.k.index(phase)), flat(rings.v.index(zero))
        do, updates = flat(rings.do.index(zero)), flat(rings.updates.index(zero))
        state, rounded = rings.state.index(zero), rounded_ring.index(zero)
        scores, inverse = rings.scores.index(zero), rings.inverse.index(zero)
        dqk_tile, dkk_tile = dqk_ring.index(zero), dkk_ring.index(zero)
        spare, decayed = flat(spare_ring.index(zero)), decayed_ring.index(zero)

        # dupdates, from the outputs and from dstate.
        rounded.store(dstate.to(WORK))
        mbarrier.wait(handovers.index(HAS_UPSTREAM), phase)
        publish()
        by_state = issue(second, done.index(1), None, (k, transposed(rounded)), TMEM)
        by_outputs = issue(first, done.index(0), None, (transposed(scores), do), TMEM)
        decayed.store((scale * gate(vectors, FROM_START, 0, WIDE) * do.load(WIDE)).to(WORK))
        dresidual = gate(vectors, TO_END, 0, WIDE) * result(by_state, 1, phase, WIDE, TMEM)
        dresidual += result(by_outputs, 0, phase, WIDE, TMEM)

        # Through the inverse. Meanwhile, all that do contributes.
        mbarrier.wait(handovers.index(DQ_GONE), 1 - phase)  # The last step's. At first this waits for nothing.
        if DELTA:
            spare.store(dresidual.to(WORK))
        mbarrier.wait(handovers.index(HAS_STATES), phase)
        publish()
        dscores = issue(for_pairs, done.index(2), None, (do, transposed(updates)), TMEM)
        if DELTA:
            solving = issue(first, done.index(3), dresidual, (transposed(inverse), spare), TMEM)
        _put_vector(sums + PASSES, gl.sum(dstate * state.load(STATE), 1))
        mbarrier.wait(handovers.index(HAS_Q), phase)
        passing = issue(for_state, done.index(5), whole_of(vectors, STATE) * dstate, (transposed(decayed), q), TMEM)

        decay = gl.exp2(gl.where(i >= j, _spans(vectors, SQUARE), float("-inf")))
        dqk = result(dscores, 1 + DELTA, phase, SQUARE, TMEM)
        pairs = dqk * scores.load(SQUARE)
        dqk_tile.store((scale * decay * dqk).to(WORK))
        reading = issue(for_dq, done.index(4), None, (decayed, state), TMEM)
        if DELTA:
            dresidual = result(solving, 2, phase, WIDE, TMEM)
            barrier()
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
        mbarrier.arrive(handovers.index(DV_READY))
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
        publish()
        mbarrier.arrive(handovers.index(STATES_USED))
        _put_row_sums(sums + WRITES, dk * keys)
        if DELTA:
            factors = (transposed(dqk_tile), q, dkk_tile, k, transposed(dkk_tile), k)
            dk -= gate(vectors, BETA, 0, WIDE) * dreaders
            finishing_dk = issue(first, done.index(12), dk, factors, TMEM)
        else:
            finishing_dk = issue(first, done.index(12), dk, (transposed(dqk_tile), q), TMEM)

        spare.store((both_units * result(finishing_dq, 1 + 2 * DELTA, phase, WIDE, TMEM)).to(WORK))
        dk = result(finishing_dk, 0, phase, WIDE, TMEM)
        barrier()
        k.store((both_units * dk).to(WORK))
        publish()
        mbarrier.arrive(handovers.index(DQ_DK_READY))

    gl.store(outer_state(ends.dinitial_ptr, stream, 0, W, W, STATE), upstream_unit * dstate, ends.to_dinitial)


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
    slot, head = gl.program_id(0) // heads, gl.program_id(0) % heads
    sequence = sequence_of(bounds_ptr, slot, length, sequences, every * CHUNK)
    number = slot - locate_sequence(bounds_ptr, sequence, length, every * CHUNK)[2].to(gl.int32)
    start, count, first_slot = locate_sequence(bounds_ptr, sequence, length, CHUNK)
    chunks = (count + CHUNK - 1) // CHUNK
    chunk = gl.minimum(chunks, (number + 1) * every) - 1
    steps, is_last = gl.where(number < 0, 0, chunk + 1 - number * every), chunk == chunks - 1
    cell, stream = (first_slot.to(gl.int32) + chunk) * heads + head, sequence * heads + head
    segment = Segment(start.to(gl.int32), count, chunk, cell, steps, heads, head * W, head // group * W)
    ends = Ends(
        dfinal_ptr, is_last & (has_dfinal != 0), ends_ptr, (steps > 0) & ~is_last,
        dinitial_ptr, (has_dinitial != 0) & (number == 0),
    )  # fmt: skip

    sources = Inputs(q_in, k_in, v_in, do_in, updates_in, states_in, scores_in, inverse_in, vectors_in)
    rings = Inputs(
        ring_for(q_in), ring_for(k_in, 2), ring_for(v_in), ring_for(do_in), ring_for(updates_in),
        ring_for(states_in), ring_for(scores_in), ring_for(scores_in), ring_for(vectors_in, 2),
    )  # fmt: skip
    spare_ring, handovers, done = ring_for(dq_out), signals(HANDOVERS), signals(13)
    publish()
    gl.warp_specialize(
        [
            (_compute_gradients, (
                rings, spare_ring, handovers, done, segment, ends, stream, sums_ptr, units_ptr, scale,
                W, DELTA, TMEM, WIDE, WIDE_MEMORY, STATE, STATE_MEMORY, SQUARE, SQUARE_MEMORY,
            )),
            (copy_tiles, (sources, rings, handovers, segment, dq_out, dk_out, dv_out, spare_ring, W, DELTA)),
        ],
        worker_num_warps=[1], worker_num_regs=[24],
    )  # fmt: skip
    release(handovers, done)
