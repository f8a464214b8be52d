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
    flat,
    indices,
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

    queries_tile, readers_tile, writers_tile = room_for(queries_in), room_for(readers_in), room_for(writers_in)
    do_tile, updates_tile, dresidual_tile = room_for(do_in), room_for(updates_in), room_for(dresidual_out)
    state, rounded = room_for(states_in), room_for(states_in)
    scores, inverse = room_for(scores_in), room_for(inverse_in)
    do, spare = flat(do_tile), flat(room_for(do_in))

    # The plan of tensor memory.
    for_state = accumulator(W, W, STATE, STATE_MEMORY, TMEM)
    first, second = accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM), accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM)
    third = accumulator(CHUNK, W, WIDE, WIDE_MEMORY, TMEM)

    loads, done = signals(8), signals(8)
    has_queries, has_readers, has_writers, has_do = loads.index(0), loads.index(1), loads.index(2), loads.index(3)
    has_updates, has_state, has_scores, has_inverse = loads.index(4), loads.index(5), loads.index(6), loads.index(7)
    publish()
    at = (sequence, chunk * CHUNK, head * W)
    fetch(writers_in, at, writers_tile, has_writers, True)
    fetch(do_in, at, do_tile, has_do, True)
    fetch(scores_in, (cell * CHUNK, 0), scores, has_scores, True)
    fetch(updates_in, at, updates_tile, has_updates, True)
    fetch(states_in, (cell * W, 0), state, has_state, True)
    fetch(queries_in, at, queries_tile, has_queries, True)
    if DELTA:
        fetch(inverse_in, (cell * CHUNK, 0), inverse, has_inverse, True)
        fetch(readers_in, at, readers_tile, has_readers, True)

    tile = indices(CHUNK, 0, WIDE) * W + indices(W, 1, WIDE)
    unsplit = every * CHUNK >= length
    dstate = gl.load(outer_state(start_ptr, gl.program_id(0), unsplit, W, STATE), has_start != 0, 0.0)
    for step in range(steps):
        phase, more, sooner = step & 1, step + 1 < steps, (sequence, (chunk - 1) * CHUNK, head * W)
        products = products_ptr + cell.to(gl.int64) * ((3 * CHUNK + 1) * W)
        whole = gl.load(whole_ptr + cell.to(gl.int64) * W + indices(W, 1, STATE))

        rounded.store(dstate.to(WORK))
        mbarrier.wait(has_writers, phase)
        mbarrier.wait(has_do, phase)
        mbarrier.wait(has_scores, phase)
        publish()
        solving = issue(first, done.index(0), None, (flat(writers_tile), turned(rounded), turned(scores), do), TMEM)
        mbarrier.wait(has_updates, phase)
        writing = issue(second, done.index(1), None, (flat(updates_tile), rounded), TMEM)
        mbarrier.wait(has_state, phase)
        reading = issue(third, done.index(2), None, (do, state), TMEM)
        put_vector(products + 3 * CHUNK * W, gl.sum(dstate * state.load(STATE), 0))
        mbarrier.wait(has_queries, phase)
        passing = issue(for_state, done.index(3), whole * dstate, (turned(do), flat(queries_tile)), TMEM)

        dresidual = result(solving, 3, phase, WIDE, TMEM)
        if DELTA:
            spare.store(dresidual.to(WORK))
            mbarrier.wait(has_inverse, phase)
            publish()
            solving = issue(first, done.index(4), dresidual, (turned(inverse), spare), TMEM)
        gl.store(products + 2 * CHUNK * W + tile, result(writing, 2 + DELTA, phase, WIDE, TMEM))
        gl.store(products + tile, result(reading, 1 + DELTA, phase, WIDE, TMEM))
        dstate = result(passing, DELTA, phase, STATE, TMEM)
        if DELTA:
            dresidual = result(solving, 0, phase, WIDE, TMEM)
        tma.store_wait(0)
        barrier()
        fetch(writers_in, sooner, writers_tile, has_writers, more)
        fetch(do_in, sooner, do_tile, has_do, more)
        fetch(scores_in, ((cell - heads) * CHUNK, 0), scores, has_scores, more)
        fetch(updates_in, sooner, updates_tile, has_updates, more)
        fetch(queries_in, sooner, queries_tile, has_queries, more)
        flat(dresidual_tile).store(dresidual.to(WORK))
        if DELTA:
            fetch(inverse_in, ((cell - heads) * CHUNK, 0), inverse, has_inverse, more)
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
            fetch(readers_in, sooner, readers_tile, has_readers, more)
        fetch(states_in, ((cell - heads) * W, 0), state, has_state, more)
        chunk, cell = chunk - 1, cell - heads

    dinitial = outer_state(dinitial_ptr, sequence * heads + head, True, W, STATE)
    gl.store(dinitial, dstate, (has_dinitial != 0) & (chunk < 0))
    tma.store_wait(0)
