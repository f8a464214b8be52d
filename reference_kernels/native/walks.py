# mypy: disable-error-code="untyped-decorator"
"""What goes before the fused kernel, where decay is absent or per head.

One program a sequence, head and block of BV value channels. The forward walk recomputes each chunk's state and
updates. Where sequences are cut into segments, a backward walk in the same launch finds each segment's dstate.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kgen_guard.reference_kernels.native.matrix import accumulator, issue, publish, result, signals
from kgen_guard.reference_kernels.native.staging import (
    GATES,
    fetch,
    flat,
    gate,
    indices,
    opaque_zero,
    room_for,
    turned,
    whole_of,
)
from kgen_guard.reference_kernels.native.versions import copy_out
from kgen_guard.reference_kernels.recurrence.tiles import BETA, CHUNK, FROM_START, TO_END, VECTORS

AHEAD = gl.constexpr(3)
"""So many chunks' tiles are in shared memory or on their way."""


@gluon.jit
def _ring_for(source: gl.tensor) -> gl.tensor:
    return gl.allocate_shared_memory(source.dtype, [AHEAD] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit
def _stage(step: gl.tensor) -> gl.tensor:
    return step - step // AHEAD * AHEAD


@gluon.jit
def _fetch_chunk(
    arrivals: gl.tensor, stage: gl.tensor, wanted: gl.tensor, sources: gl.tuple, rings: gl.tuple, place: gl.tuple,
    chunk: gl.tensor, W: gl.constexpr, BV: gl.constexpr, DELTA: gl.constexpr,
) -> None:  # fmt: skip
    """Of vectors, k, values and inverse, and of q and scores if there are six sources."""
    sequence, key_channel, value_channel, first_cell, heads = place
    cell, token = first_cell + heads * chunk, chunk * CHUNK
    keys, values, square = (sequence, token, key_channel), (sequence, token, value_channel), (cell * CHUNK, 0)
    places = ((cell * VECTORS,), keys, values, square, keys, square)
    BOTH: gl.constexpr = len(sources) // 6
    copies = ((sources[0], places[0], rings[0].index(stage)),)
    for at in gl.static_range(1, len(sources)):
        if DELTA or at != 3:
            copies += ((sources[at], places[at], rings[at].index(stage)),)  # type: ignore[assignment]
    fetch(arrivals.index(stage), wanted, 2 * GATES + CHUNK * (W + BV + DELTA * CHUNK + BOTH * (W + CHUNK)), copies)


@gluon.jit
def _recompute(
    sources: gl.tuple, states_out: gl.tensor, updates_out: gl.tensor, state: gl.tensor,
    place: gl.tuple, first: gl.tensor, chunks: gl.tensor, for_state: gl.tensor, for_wide: gl.tensor,
    W: gl.constexpr, BV: gl.constexpr, DELTA: gl.constexpr, TMEM: gl.constexpr, WIDE: gl.constexpr, STATE: gl.constexpr,
) -> None:  # fmt: skip
    WORK: gl.constexpr = states_out.dtype
    sequence, _, value_channel, cell, heads = place
    rings = (_ring_for(sources[0]), _ring_for(sources[1]), _ring_for(sources[2]), _ring_for(sources[3]))
    rounded_ring, updates_ring = room_for(states_out), room_for(updates_out)
    spare_ring, decayed_ring = room_for(updates_out), room_for(updates_out)
    arrivals, done = signals(AHEAD), signals(3)
    publish()
    for early in gl.static_range(AHEAD - 1):
        _fetch_chunk(arrivals, early, early < chunks, sources, rings, place, early, W, BV, DELTA)

    for step in range(chunks):
        phase, stage, zero = step & 1, _stage(step), opaque_zero(step)
        k, v, inverse = flat(rings[1].index(stage)), flat(rings[2].index(stage)), rings[3].index(stage)
        rounded, updates_tile = rounded_ring.index(zero), updates_ring.index(zero)
        spare, decayed = flat(spare_ring.index(zero)), flat(decayed_ring.index(zero))
        vectors = rings[0].index(stage)

        rounded.store(state.to(WORK))
        mbarrier.wait(arrivals.index(stage), step // AHEAD & 1)
        publish()
        if DELTA:
            holding = issue(for_wide, done.index(0), None, (k, turned(rounded)), TMEM)
        later = step + (AHEAD - 1)
        _fetch_chunk(arrivals, _stage(later), chunks > later, sources, rings, place, later, W, BV, DELTA)
        # After the fetch, which would otherwise queue behind it.
        copy_out(states_out, (cell * W + first, 0), rounded)
        updates, to_end = v.load(WIDE).to(gl.float32), gate(vectors, TO_END, 0, WIDE)
        whole = whole_of(vectors, STATE)
        if DELTA:
            from_start, beta = gate(vectors, FROM_START, 0, WIDE), gate(vectors, BETA, 0, WIDE)
            residual = beta * (updates - from_start * result(holding, 0, phase, WIDE, TMEM))
            spare.store(residual.to(WORK))
            tma.store_wait(1)
            publish()
            updates = result(issue(for_wide, done.index(1), residual, (inverse, spare), TMEM), 0, phase, WIDE, TMEM)
            flat(updates_tile).store(updates.to(WORK))
        decayed.store((to_end * updates).to(WORK))
        tma.store_wait(0)
        publish()
        writing = issue(for_state, done.index(2), whole * state, (turned(decayed), k), TMEM)
        if DELTA:
            copy_out(updates_out, (sequence, step * CHUNK, value_channel), updates_tile)
        state = result(writing, 0, phase, STATE, TMEM)
        cell += heads
    tma.store_wait(0)


@gluon.jit
def _cut(
    sources: gl.tuple, starts: gl.tensor, dstate: gl.tensor, scale: gl.tensor,
    place: gl.tuple, chunks: gl.tensor, every: gl.tensor, for_state: gl.tensor, first: gl.tensor, second: gl.tensor,
    W: gl.constexpr, BV: gl.constexpr, DELTA: gl.constexpr, TMEM: gl.constexpr, WIDE: gl.constexpr, STATE: gl.constexpr,
) -> None:  # fmt: skip
    """Writes dstate at the end of each segment, the last segment first. It need not enter the first."""
    WORK: gl.constexpr = sources[1].dtype
    steps = (chunks - 1) // every * every
    rings = (
        _ring_for(sources[0]), _ring_for(sources[1]), _ring_for(sources[2]), _ring_for(sources[3]),
        _ring_for(sources[4]), _ring_for(sources[5]),
    )  # fmt: skip
    rounded_ring = gl.allocate_shared_memory(WORK, [1, BV, W], sources[3].layout)
    spare_ring, decayed_ring, solved_ring = room_for(sources[2]), room_for(sources[2]), room_for(sources[2])
    arrivals, done = signals(AHEAD), signals(5)
    publish()
    for early in gl.static_range(AHEAD - 1):
        _fetch_chunk(arrivals, early, early < steps, sources, rings, place, chunks - 1 - early, W, BV, DELTA)

    tile = indices(BV, 0, STATE) * W + indices(W, 1, STATE)
    gl.store(starts + tile, dstate)
    for step in range(steps):
        phase, stage, zero = step & 1, _stage(step), opaque_zero(step)
        k, do, inverse = flat(rings[1].index(stage)), flat(rings[2].index(stage)), rings[3].index(stage)
        q, scores, rounded = flat(rings[4].index(stage)), rings[5].index(stage), rounded_ring.index(zero)
        spare, decayed = flat(spare_ring.index(zero)), flat(decayed_ring.index(zero))
        vectors = rings[0].index(stage)

        rounded.store(dstate.to(WORK))
        mbarrier.wait(arrivals.index(stage), step // AHEAD & 1)
        publish()
        if DELTA:
            by_state = issue(second, done.index(0), None, (k, turned(rounded)), TMEM)
            by_outputs = issue(first, done.index(1), None, (turned(scores), do), TMEM)
        later = step + (AHEAD - 1)
        _fetch_chunk(arrivals, _stage(later), steps > later, sources, rings, place, chunks - 1 - later, W, BV, DELTA)
        from_start, whole = gate(vectors, FROM_START, 0, WIDE), whole_of(vectors, STATE)
        decayed.store((scale * from_start * do.load(WIDE)).to(WORK))
        if DELTA:
            to_end, beta = gate(vectors, TO_END, 0, WIDE), gate(vectors, BETA, 0, WIDE)
            dresidual = to_end * result(by_state, 1, phase, WIDE, TMEM) + result(by_outputs, 0, phase, WIDE, TMEM)
            spare.store(dresidual.to(WORK))
        publish()
        if DELTA:
            solving = issue(first, done.index(2), dresidual, (turned(inverse), spare), TMEM)
        passing = issue(for_state, done.index(3), whole * dstate, (turned(decayed), q), TMEM)
        if DELTA:
            solved = flat(solved_ring.index(zero))
            solved.store((-beta * from_start * result(solving, 1, phase, WIDE, TMEM)).to(WORK))
        dstate = result(passing, 0, phase, STATE, TMEM)
        if DELTA:
            publish()
            dstate = result(issue(for_state, done.index(4), dstate, (turned(solved), k), TMEM), 0, phase, STATE, TMEM)
        if (step + 1) % every == 0:
            gl.store(starts + ((step + 1) // every * (W * W) + tile), dstate)


@gluon.jit(do_not_specialize=["has_initial", "has_dfinal", "streams", "length", "heads", "group", "every"])
def walk_heads(
    q_in: gl.tensor, k_in: gl.tensor, v_in: gl.tensor, do_in: gl.tensor, scores_in: gl.tensor, inverse_in: gl.tensor,
    states_out: gl.tensor, updates_out: gl.tensor, vectors_in: gl.tensor, starts_ptr: gl.tensor | None,
    initial_ptr: gl.tensor, has_initial: gl.tensor, dfinal_ptr: gl.tensor, has_dfinal: gl.tensor,
    scale: gl.tensor, streams: gl.tensor, length: gl.tensor, heads: gl.tensor, group: gl.tensor, every: gl.tensor,
    W: gl.constexpr, BV: gl.constexpr, DELTA: gl.constexpr, TMEM: gl.constexpr,
    WIDE: gl.constexpr, WIDE_MEMORY: gl.constexpr, STATE: gl.constexpr, STATE_MEMORY: gl.constexpr,
) -> None:  # fmt: skip
    """Without a starts_ptr there is no backward walk, and q_in and do_in may be None."""
    stream, first = gl.program_id(0) // (W // BV) % streams, gl.program_id(0) % (W // BV) * BV
    sequence, head, chunks = stream // heads, stream % heads, (length - 1) // CHUNK + 1
    place = (sequence, head // group * W, head * W + first, sequence * chunks * heads + head, heads)
    outer = stream.to(gl.int64) * (W * W) + (first + indices(BV, 0, STATE) + indices(W, 1, STATE) * W)

    # The plan of tensor memory.
    for_state = accumulator(BV, W, STATE, STATE_MEMORY, TMEM)
    for_wide, second = accumulator(CHUNK, BV, WIDE, WIDE_MEMORY, TMEM), accumulator(CHUNK, BV, WIDE, WIDE_MEMORY, TMEM)

    if gl.program_id(0) < streams * (W // BV):
        state = gl.load(initial_ptr + outer, has_initial != 0, 0.0)
        _recompute(
            (vectors_in, k_in, v_in, inverse_in), states_out, updates_out, state, place, first, chunks,
            for_state, for_wide, W, BV, DELTA, TMEM, WIDE, STATE,
        )  # fmt: skip
    elif starts_ptr is not None:
        dstate = gl.load(dfinal_ptr + outer, has_dfinal != 0, 0.0)
        starts = starts_ptr + (stream.to(gl.int64) * ((chunks - 1) // every + 1) * W + first) * W
        _cut(
            (vectors_in, k_in, do_in, inverse_in, q_in, scores_in), starts, dstate, scale, place, chunks, every,
            for_state, for_wide, second, W, BV, DELTA, TMEM, WIDE, STATE,
        )  # fmt: skip
