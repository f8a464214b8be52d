# mypy: disable-error-code="untyped-decorator"
"""The reverse scan fused with every product of a state, where decay is per channel.

One program walks one segment of a sequence and head. It leaves dresidual, and in fp32 dqueries, -dreaders,
dwriters and dwhole, for `gradients_channels` to take through the decays.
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
    put_vector,
    room_for,
    segment_of,
    turned,
)
from kgen_guard.reference_kernels.native.versions import barrier, copy_out
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK


@gluon.jit(do_not_specialize=["has_start", "has_dinitial", "length", "heads", "every"])
def reverse_channels(
    queries_in: gl.tensor, readers_in: gl.tensor, writers_in: gl.tensor, do_in: gl.tensor, updates_in: gl.tensor,
    states_in: gl.tensor, scores_in: gl.tensor, inverse_in: gl.tensor, dresidual_out: gl.tensor,
    whole_ptr: gl.tensor, products_ptr: gl.tensor,
    start_ptr: gl.tensor, has_start: gl.tensor, dinitial_ptr: gl.tensor, has_dinitial: gl.tensor,
    length: gl.tensor, heads: gl.tensor, every: gl.tensor,
    W: gl.constexpr, DELTA: gl.constexpr, TMEM: gl.constexpr, WIDE: gl.constexpr, WIDE_MEMORY: gl.constexpr,
    STATE: gl.constexpr, STATE_MEMORY: gl.constexpr,
) -> None:  # fmt: skip
    WORK: gl.constexpr = do_in.dtype
    sequence, head, chunk, cell, steps = segment_of(length, heads, every)

    queries_ring, readers_ring, writers_ring = room_for(queries_in), room_for(readers_in), room_for(writers_in)
    do_ring, updates_ring, dresidual_ring = room_for(do_in), room_for(updates_in), room_for(dresidual_out)
    state_ring, rounded_ring, spare_ring = room_for(states_in), room_for(states_in), room_for(do_in)
    scores_ring, inverse_ring = room_for(scores_in), room_for(inverse_in)

    # The plan of tensor memory.
    for_state = accumulator(W, W, STATE, STATE_MEMORY, TMEM)
    first, second = accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM), accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM)
    third = accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM)

    loads, done = signals(4), signals(7)
    has_keys, has_readers, has_upstream, has_states = loads.index(0), loads.index(1), loads.index(2), loads.index(3)
    publish()
    at = (sequence, chunk * CHUNK, head * W)
    upstream = (do_in, scores_in, inverse_in, do_ring, scores_ring, inverse_ring)
    states = (updates_in, states_in, updates_ring, state_ring)
    keys = ((writers_in, at, writers_ring.index(0)), (queries_in, at, queries_ring.index(0)))
    fetch(has_keys, True, 2 * CHUNK * W, keys)
    fetch_upstream(has_upstream, True, upstream, at, cell, W, DELTA)
    fetch_states(has_states, True, states, at, cell, W)
    if DELTA:
        fetch(has_readers, True, CHUNK * W, ((readers_in, at, readers_ring.index(0)),))

    tile = indices(CHUNK, 0, WIDE) * W + indices(W, 1, WIDE)
    unsplit = every * CHUNK >= length
    dstate = gl.load(outer_state(start_ptr, gl.program_id(0), unsplit, W, STATE), has_start != 0, 0.0)
    for step in range(steps):
        phase, more, sooner = step & 1, step + 1 < steps, (sequence, (chunk - 1) * CHUNK, head * W)
        products = products_ptr + cell.to(gl.int64) * ((3 * CHUNK + 1) * W)
        whole = gl.load(whole_ptr + cell.to(gl.int64) * W + indices(W, 1, STATE))
        zero = opaque_zero(step)
        queries_tile, writers_tile = queries_ring.index(zero), writers_ring.index(zero)
        readers_tile, dresidual_tile = readers_ring.index(zero), dresidual_ring.index(zero)
        do, updates, spare = flat(do_ring.index(zero)), flat(updates_ring.index(zero)), flat(spare_ring.index(zero))
        state, rounded = state_ring.index(zero), rounded_ring.index(zero)
        scores, inverse = scores_ring.index(zero), inverse_ring.index(zero)

        rounded.store(dstate.to(WORK))
        mbarrier.wait(has_keys, phase)
        mbarrier.wait(has_upstream, phase)
        publish()
        solving = issue(first, done.index(0), None, (flat(writers_tile), turned(rounded), turned(scores), do), TMEM)
        mbarrier.wait(has_states, phase)
        writing = issue(second, done.index(1), None, (updates, rounded), TMEM)
        reading = issue(third, done.index(2), None, (do, state), TMEM)
        put_vector(products + 3 * CHUNK * W, gl.sum(dstate * state.load(STATE), 0))
        passing = issue(for_state, done.index(3), whole * dstate, (turned(do), flat(queries_tile)), TMEM)

        dresidual = result(solving, 3, phase, WIDE, TMEM)
        if DELTA:
            spare.store(dresidual.to(WORK))
            publish()
            solving = issue(first, done.index(4), dresidual, (turned(inverse), spare), TMEM)
        gl.store(products + 2 * CHUNK * W + tile, result(writing, 2 + DELTA, phase, WIDE, TMEM))
        gl.store(products + tile, result(reading, 1 + DELTA, phase, WIDE, TMEM))
        dstate = result(passing, DELTA, phase, STATE, TMEM)
        if DELTA:
            dresidual = result(solving, 0, phase, WIDE, TMEM)
        tma.store_wait(0)
        barrier()
        fetch(has_keys, more, 2 * CHUNK * W, ((writers_in, sooner, writers_tile), (queries_in, sooner, queries_tile)))
        fetch_upstream(has_upstream, more, upstream, sooner, cell - heads, W, DELTA)
        flat(dresidual_tile).store(dresidual.to(WORK))
        if DELTA:
            spare.store((-dresidual).to(WORK))
            mbarrier.wait(has_readers, phase)
        publish()
        copy_out(dresidual_out, (sequence, chunk * CHUNK, head * W), dresidual_tile)

        if DELTA:
            holding = issue(second, done.index(5), None, (flat(dresidual_tile), state), TMEM)
            passing = issue(for_state, done.index(6), dstate, (turned(spare), flat(readers_tile)), TMEM)
            gl.store(products + CHUNK * W + tile, result(holding, 1, phase, WIDE, TMEM))
            dstate = result(passing, 0, phase, STATE, TMEM)
            barrier()
            fetch(has_readers, more, CHUNK * W, ((readers_in, sooner, readers_tile),))
        fetch_states(has_states, more, states, sooner, cell - heads, W)
        chunk, cell = chunk - 1, cell - heads

    dinitial = outer_state(dinitial_ptr, sequence * heads + head, True, W, STATE)
    gl.store(dinitial, dstate, (has_dinitial != 0) & (chunk < 0))
    tma.store_wait(0)
