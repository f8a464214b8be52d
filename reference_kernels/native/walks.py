# mypy: disable-error-code="untyped-decorator"
"""The walks along a sequence, one program for each sequence, head and block of BV value channels.

Tiles are transposed here, with value channels as rows. Each product's result is then the left factor of the next,
and on Hopper never leaves the registers. Unless decay is per channel, queries, readers and writers are plain q and k,
and their gates scale the other factor.

A step fetches a later chunk and copies out the last step's results while its own first products run.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kgen_guard.reference_kernels.native.matrix import accumulator, issue, operand, publish, release, result, signals
from kgen_guard.reference_kernels.native.staging import (
    GATES,
    channel_gate,
    fetch,
    flat,
    gate,
    indices,
    outer_state,
    ring_for,
    ring_of,
    token_tile,
    transposed,
    whole_of,
)
from kgen_guard.reference_kernels.native.versions import barrier, copy_out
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
    locate_sequence,
)


@gluon.jit
def _rings(vectors_in: gl.tensor, values_in: gl.tensor, W: gl.constexpr, STAGES: gl.constexpr) -> gl.tuple:
    """Allocate STAGES tiles each of vectors, whole, values, writers, readers, queries, inverse and scores."""
    WORK: gl.constexpr = values_in.dtype
    return (
        ring_for(vectors_in, STAGES), gl.allocate_shared_memory(gl.float32, [STAGES, W], vectors_in.layout),
        ring_for(values_in, STAGES), ring_of(STAGES, [1, 1, CHUNK, W], WORK), ring_of(STAGES, [1, 1, CHUNK, W], WORK),
        ring_of(STAGES, [1, 1, CHUNK, W], WORK), ring_of(STAGES, [CHUNK, CHUNK], WORK),
        ring_of(STAGES, [CHUNK, CHUNK], WORK),
    )  # fmt: skip


@gluon.jit
def _fetch_chunk(
    arrivals: gl.tensor, stage: gl.tensor, wanted: gl.tensor, sources: gl.tuple, rings: gl.tuple, place: gl.tuple,
    chunk: gl.tensor, W: gl.constexpr, BV: gl.constexpr,
) -> None:  # fmt: skip
    """Fetch a chunk from each source that is not None. The sources are in the order of `_rings`."""
    start, count, key_channel, value_channel, first_cell, heads = place
    cell = first_cell + heads * chunk
    keys, square = token_tile(start, count, chunk, key_channel), (cell * CHUNK, 0)
    values = token_tile(start, count, chunk, value_channel)
    places = ((cell * VECTORS,), (cell * W,), values, keys, keys, keys, square, square)
    copies = ((sources[0], places[0], rings[0].index(stage)),)
    for at in gl.static_range(1, len(rings)):
        if sources[at] is not None:
            copies += ((sources[at], places[at], rings[at].index(stage)),)  # type: ignore[assignment]
    KEYS: gl.constexpr = 1 + (sources[4] is not None) + (sources[5] is not None)
    SQUARES: gl.constexpr = (sources[6] is not None) + (sources[7] is not None)
    FLOATS: gl.constexpr = GATES + W * (sources[1] is not None)
    fetch(arrivals.index(stage), wanted, 2 * FLOATS + CHUNK * (BV + KEYS * W + SQUARES * CHUNK), copies)


@gluon.jit
def _decayed(
    state: gl.tensor, rings: gl.tuple, stage: gl.tensor, DECAY: gl.constexpr, STATE: gl.constexpr
) -> gl.tensor:
    """Return the state times the decay over a whole chunk."""
    if DECAY == PER_HEAD:
        state *= whole_of(rings[0].index(stage), STATE)
    if DECAY == PER_CHANNEL:
        state *= gl.expand_dims(rings[1].index(stage).load(gl.SliceLayout(0, STATE)), 0)
    return state


@gluon.jit
def _copy_results(targets: gl.tuple, tiles: gl.tuple, place: gl.tuple, chunk: gl.tensor, W: gl.constexpr) -> None:
    """Copy out a chunk's tile of tokens and its state, each if it has a target."""
    start, count, _, value_channel, first_cell, heads = place
    if targets[0] is not None:
        copy_out(targets[0], token_tile(start, count, chunk, value_channel), tiles[0])
    if targets[1] is not None:
        copy_out(targets[1], ((first_cell + heads * chunk) * W + value_channel % W, 0), tiles[1])


@gluon.jit
def walk_forwards(
    sources: gl.tuple, targets: gl.tuple, w_ptr: gl.tensor | None, state: gl.tensor, scale: gl.tensor,
    place: gl.tuple, rooms: gl.tuple,
    W: gl.constexpr, BV: gl.constexpr, DECAY: gl.constexpr, DELTA: gl.constexpr, STAGES: gl.constexpr,
    TMEM: gl.constexpr, TOKENS: gl.constexpr, STATE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Return the final state. The targets take the outputs, given queries, or each chunk's updates and first state."""
    WORK: gl.constexpr = sources[2].dtype
    OUTPUTS: gl.constexpr = sources[5] is not None
    COPIES: gl.constexpr = targets[0] is not None or targets[1] is not None
    start, count, _, value_channel, _, heads = place
    for_state, first, second = rooms
    chunks = (count + CHUNK - 1) // CHUNK
    rings = _rings(sources[0], sources[2], W, STAGES)
    tiles = (ring_for(sources[2]).index(0), ring_of(1, [BV, W], WORK).index(0))
    rounded_tile, factor_tiles = ring_of(1, [BV, W], WORK).index(0), ring_of(2, [BV, CHUNK], WORK)
    arrivals, done = signals(STAGES), signals(5)
    publish()
    for early in gl.static_range(STAGES - 1):
        _fetch_chunk(arrivals, early, early < chunks, sources, rings, place, early, W, BV)

    for chunk in range(chunks):
        phase, stage = chunk & 1, chunk % STAGES
        vectors, writers = rings[0].index(stage), flat(rings[3].index(stage))
        readers = flat(rings[4 if DECAY == PER_CHANNEL else 3].index(stage))
        narrow = state.to(WORK)
        mbarrier.wait(arrivals.index(stage), chunk // STAGES & 1)
        if OUTPUTS or DELTA != ABSENT:
            rounded = operand(narrow, rounded_tile, TOKENS, TMEM)
        if DELTA != ABSENT:
            holding = issue(first, done.index(0), None, (rounded, transposed(readers)), TMEM)
        if OUTPUTS:
            reading = issue(second, done.index(1), None, (rounded, transposed(flat(rings[5].index(stage)))), TMEM)
        publish()
        later = chunk + (STAGES - 1)
        _fetch_chunk(arrivals, later % STAGES, later < chunks, sources, rings, place, later, W, BV)
        if chunk > 0:
            _copy_results(targets, tiles, place, chunk - 1, W)

        updates = transposed(flat(rings[2].index(stage))).load(TOKENS).to(gl.float32)
        if DELTA == PER_CHANNEL:
            tokens, channels = chunk * CHUNK + indices(CHUNK, 1, TOKENS), value_channel + indices(BV, 0, TOKENS)
            w_at = channel_gate(w_ptr, start + chunk * CHUNK, 0, heads, indices(CHUNK, 1, TOKENS), channels, W)
            updates *= gl.load(w_at, tokens < count, 0.0)
        if DELTA == PER_HEAD:
            beta = gate(vectors, BETA, 1, TOKENS)
            updates *= beta
        if DELTA != ABSENT:
            if DECAY == PER_HEAD:
                erased = beta * gate(vectors, FROM_START, 1, TOKENS)
                residual = updates - erased * result(holding, OUTPUTS + 0, phase, TOKENS, TMEM)
            else:
                residual = updates - result(holding, OUTPUTS + 0, phase, TOKENS, TMEM)
            factor = operand(residual.to(WORK), factor_tiles.index(0), TOKENS, TMEM)
            solving = issue(first, done.index(2), residual, (factor, transposed(rings[6].index(stage))), TMEM)
        state = _decayed(state, rings, stage, DECAY, STATE)
        if OUTPUTS:
            written = result(reading, (DELTA != ABSENT) + 0, phase, TOKENS, TMEM)
            if DECAY == PER_HEAD:
                written *= scale * gate(vectors, FROM_START, 1, TOKENS)
            if DECAY == ABSENT:
                written *= scale
        if DELTA != ABSENT:
            updates = result(solving, 0, phase, TOKENS, TMEM)

        if OUTPUTS:
            factor = operand(updates.to(WORK), factor_tiles.index(0), TOKENS, TMEM)
            reading = issue(second, done.index(3), written, (factor, transposed(rings[7].index(stage))), TMEM)
        else:
            written = updates
        if DECAY == PER_HEAD:
            updates *= gate(vectors, TO_END, 1, TOKENS)
        factor = operand(updates.to(WORK), factor_tiles.index(1), STATE, TMEM)
        writing = issue(for_state, done.index(4), state, (factor, writers), TMEM)
        if COPIES:
            tma.store_wait(0)
            barrier()
        if OUTPUTS:
            written = result(reading, 1, phase, TOKENS, TMEM)
        if targets[1] is not None:
            tiles[1].store(narrow)
        if targets[0] is not None:
            transposed(flat(tiles[0])).store(written.to(WORK))
        state = result(writing, 0, phase, STATE, TMEM)

    if COPIES:
        publish()
        if chunks > 0:
            _copy_results(targets, tiles, place, chunks - 1, W)
        tma.store_wait(0)
    release(arrivals, done)
    return state


@gluon.jit
def _walk_backwards(
    sources: gl.tuple, targets: gl.tuple, cuts: gl.tuple, dstate: gl.tensor, scale: gl.tensor,
    place: gl.tuple, rooms: gl.tuple,
    W: gl.constexpr, BV: gl.constexpr, DECAY: gl.constexpr, DELTA: gl.constexpr, STAGES: gl.constexpr,
    TMEM: gl.constexpr, TOKENS: gl.constexpr, STATE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Where decay is per channel, write each chunk's dresidual and dstate, and return the initial state's gradient.

    Otherwise write only the fp32 dstate at the end of each segment but the last, and stop `spared` chunks early.
    """
    WORK: gl.constexpr = sources[2].dtype
    WHOLLY: gl.constexpr = DECAY == PER_CHANNEL
    SOLVES: gl.constexpr = WHOLLY or DELTA != ABSENT
    _, count, _, value_channel, _, heads = place
    for_state, first, second = rooms
    ends_ptr, first_segment, every, spared = cuts
    chunks = (count + CHUNK - 1) // CHUNK
    steps = chunks if WHOLLY else chunks - spared
    rings = _rings(sources[0], sources[2], W, STAGES)
    tiles = (ring_for(sources[2]).index(0), ring_of(1, [BV, W], WORK).index(0))
    rounded_tile, factor_tiles = ring_of(1, [BV, W], WORK).index(0), ring_of(2, [BV, CHUNK], WORK)
    arrivals, done = signals(STAGES), signals(5)
    publish()
    for early in gl.static_range(STAGES - 1):
        _fetch_chunk(arrivals, early, early < steps, sources, rings, place, chunks - 1 - early, W, BV)

    for step in range(steps):
        phase, stage, chunk = step & 1, step % STAGES, chunks - 1 - step
        vectors, writers = rings[0].index(stage), flat(rings[3].index(stage))
        do, readers = transposed(flat(rings[2].index(stage))), flat(rings[4 if WHOLLY else 3].index(stage))
        narrow = dstate.to(WORK)
        mbarrier.wait(arrivals.index(stage), step // STAGES & 1)
        if SOLVES:
            by_outputs = issue(second, done.index(0), None, (do, rings[7].index(stage)), TMEM)
            rounded = operand(narrow, rounded_tile, TOKENS, TMEM)
            by_state = issue(first, done.index(1), None, (rounded, transposed(writers)), TMEM)
        publish()
        later = step + (STAGES - 1)
        _fetch_chunk(arrivals, later % STAGES, later < steps, sources, rings, place, chunks - 1 - later, W, BV)
        if WHOLLY:
            if step > 0:
                _copy_results(targets, tiles, place, chunk + 1, W)
            upstream = do
        else:
            from_start = gate(vectors, FROM_START, 1, TOKENS)
            upstream = operand((scale * from_start * do.load(TOKENS)).to(WORK), factor_tiles.index(1), STATE, TMEM)
        dstate = _decayed(dstate, rings, stage, DECAY, STATE)

        if SOLVES:
            dresidual = result(by_outputs, 1, phase, TOKENS, TMEM)
            if WHOLLY:
                dresidual += result(by_state, 0, phase, TOKENS, TMEM)
            else:
                dresidual += gate(vectors, TO_END, 1, TOKENS) * result(by_state, 0, phase, TOKENS, TMEM)
        if DELTA != ABSENT:
            factor = operand(dresidual.to(WORK), factor_tiles.index(0), TOKENS, TMEM)
            solving = issue(first, done.index(2), dresidual, (factor, rings[6].index(stage)), TMEM)
        passing = issue(for_state, done.index(3), dstate, (upstream, flat(rings[5].index(stage))), TMEM)
        if WHOLLY:
            tma.store_wait(0)
            barrier()
            tiles[1].store(narrow)
        if DELTA != ABSENT:
            dresidual = result(solving, 1, phase, TOKENS, TMEM)
            erased = -dresidual if WHOLLY else -gate(vectors, BETA, 1, TOKENS) * from_start * dresidual
            factor = operand(erased.to(WORK), factor_tiles.index(0), STATE, TMEM)
            passing = issue(for_state, done.index(4), result(passing, 0, phase, STATE, TMEM), (factor, readers), TMEM)
        if WHOLLY:
            transposed(flat(tiles[0])).store(dresidual.to(WORK))
        dstate = result(passing, 0, phase, STATE, TMEM)
        if not WHOLLY and chunk % every == 0:
            segment = first_segment + (chunk // every - 1) * heads
            gl.store(outer_state(ends_ptr, segment, value_channel % W, W, BV, STATE), dstate)

    if WHOLLY:
        publish()
        if chunks > 0:
            _copy_results(targets, tiles, place, 0, W)
        tma.store_wait(0)
    release(arrivals, done)
    return dstate


@gluon.jit
def locate_walk(
    program: gl.tensor, legs: gl.tensor, every: gl.tensor, bounds_ptr: gl.tensor | None, length: gl.tensor,
    heads: gl.tensor, group: gl.tensor, W: gl.constexpr, BV: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Return a program's sequence and head as one index, its leg, its first value channel, and its place in memory.

    A sequence is walked in one leg, or in a relay of several, each a segment of `every` chunks. See `relay.py`.
    """
    index, first = program // (W // BV), program % (W // BV) * BV
    sequence, leg, head = index // heads // legs, index // heads % legs, index % heads
    start, count, slot = locate_sequence(bounds_ptr, sequence, length, CHUNK)
    before = leg * every
    count = gl.where(leg == legs - 1, count - before * CHUNK, every * CHUNK)
    cell = (slot.to(gl.int32) + before) * heads + head
    place = (start + before * CHUNK, count, head // group * W, head * W + first, cell, heads)
    return sequence * heads + head, leg, first, place


@gluon.jit
def rooms_for_walk(
    W: gl.constexpr, BV: gl.constexpr, TMEM: gl.constexpr,
    TOKENS: gl.constexpr, TOKENS_MEMORY: gl.constexpr, STATE: gl.constexpr, STATE_MEMORY: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Return accumulators for a state and for two tiles of tokens."""
    return (
        accumulator(BV, W, STATE, STATE_MEMORY, TMEM), accumulator(BV, CHUNK, TOKENS, TOKENS_MEMORY, TMEM),
        accumulator(BV, CHUNK, TOKENS, TOKENS_MEMORY, TMEM),
    )  # fmt: skip


@gluon.jit
def _first_state(
    sources: gl.tuple, stream: gl.tensor, leg: gl.tensor, legs: gl.tensor, first: gl.tensor, heads: gl.tensor,
    W: gl.constexpr, BV: gl.constexpr, STATE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Return the initial state, or the one that the leg before hands over."""
    initial_ptr, has_initial, handed_ptr = sources
    index = gl.where(leg == 0, stream, (stream // heads * legs + leg - 1) * heads + stream % heads)
    at = outer_state(initial_ptr if leg == 0 else handed_ptr, index, first, W, BV, STATE)
    return gl.load(at, (leg > 0) | (has_initial != 0), 0.0)


@gluon.jit(do_not_specialize=[*RUNTIME_SIZES, "has_initial", "has_final", "legs", "every"])
def walk_outputs(
    vectors_in: gl.tensor, whole_in: gl.tensor | None, writers_in: gl.tensor, readers_in: gl.tensor | None,
    queries_in: gl.tensor, inverse_in: gl.tensor | None, scores_in: gl.tensor,
    v_in: gl.tensor, w_ptr: gl.tensor | None, initial_ptr: gl.tensor, has_initial: gl.tensor,
    handed_ptr: gl.tensor, legs: gl.tensor, every: gl.tensor,
    o_out: gl.tensor, final_ptr: gl.tensor, has_final: gl.tensor,
    scale: gl.tensor, bounds_ptr: gl.tensor | None, length: gl.tensor, sequences: gl.tensor, heads: gl.tensor,
    group: gl.tensor, W: gl.constexpr, BV: gl.constexpr, DECAY: gl.constexpr, DELTA: gl.constexpr,
    STAGES: gl.constexpr, TMEM: gl.constexpr,
    TOKENS: gl.constexpr, TOKENS_MEMORY: gl.constexpr, STATE: gl.constexpr, STATE_MEMORY: gl.constexpr,
) -> None:  # fmt: skip
    """Run the forward pass. No state but the last is written."""
    stream, leg, first, place = locate_walk(gl.program_id(0), legs, every, bounds_ptr, length, heads, group, W, BV)
    rooms = rooms_for_walk(W, BV, TMEM, TOKENS, TOKENS_MEMORY, STATE, STATE_MEMORY)
    state = _first_state((initial_ptr, has_initial, handed_ptr), stream, leg, legs, first, heads, W, BV, STATE)
    state = walk_forwards(
        (vectors_in, whole_in, v_in, writers_in, readers_in, queries_in, inverse_in, scores_in), (o_out, None),
        w_ptr, state, scale, place, rooms, W, BV, DECAY, DELTA, STAGES, TMEM, TOKENS, STATE,
    )  # fmt: skip
    gl.store(outer_state(final_ptr, stream, first, W, BV, STATE), state, (has_final != 0) & (leg == legs - 1))


@gluon.jit(do_not_specialize=[*RUNTIME_SIZES, "has_initial", "has_dfinal", "legs", "every"])
def walk_both_ways(
    vectors_in: gl.tensor, whole_in: gl.tensor | None, writers_in: gl.tensor, readers_in: gl.tensor | None,
    queries_in: gl.tensor, inverse_in: gl.tensor | None, scores_in: gl.tensor,
    v_in: gl.tensor, w_ptr: gl.tensor | None, initial_ptr: gl.tensor, has_initial: gl.tensor,
    handed_ptr: gl.tensor, legs: gl.tensor, every: gl.tensor,
    updates_out: gl.tensor | None, states_out: gl.tensor,
    do_in: gl.tensor | None, dfinal_ptr: gl.tensor, has_dfinal: gl.tensor,
    dresidual_out: gl.tensor | None, dstates_out: gl.tensor | None, dinitial_ptr: gl.tensor,
    scale: gl.tensor, bounds_ptr: gl.tensor | None, length: gl.tensor, sequences: gl.tensor, heads: gl.tensor,
    group: gl.tensor, W: gl.constexpr, BV: gl.constexpr, DECAY: gl.constexpr, DELTA: gl.constexpr,
    STAGES: gl.constexpr, TMEM: gl.constexpr,
    TOKENS: gl.constexpr, TOKENS_MEMORY: gl.constexpr, STATE: gl.constexpr, STATE_MEMORY: gl.constexpr,
) -> None:  # fmt: skip
    """Recompute the states, and given do_in walk backwards too. Neither walk needs the other, so they share a launch.

    Unless decay is per channel, dinitial_ptr receives the dstate at the end of each segment of `every` chunks. In a
    relay that is only the share of the segment after it.
    """
    program, backwards = gl.program_id(0), False
    if do_in is not None:  # A head's two walks are neighbours, so that those of a long sequence start together.
        backwards = program // (W // BV) % 2 == 0
        program = program // (2 * W // BV) * (W // BV) + program % (W // BV)
    stream, leg, first, place = locate_walk(program, legs, every, bounds_ptr, length, heads, group, W, BV)
    rooms = rooms_for_walk(W, BV, TMEM, TOKENS, TOKENS_MEMORY, STATE, STATE_MEMORY)
    if not backwards:
        state = _first_state((initial_ptr, has_initial, handed_ptr), stream, leg, legs, first, heads, W, BV, STATE)
        walk_forwards(
            (vectors_in, whole_in, v_in, writers_in, readers_in, None, inverse_in, None), (updates_out, states_out),
            w_ptr, state, scale, place, rooms, W, BV, DECAY, DELTA, STAGES, TMEM, TOKENS, STATE,
        )  # fmt: skip
    elif do_in is not None:
        slot = locate_sequence(bounds_ptr, stream // heads, length, every * CHUNK)[2] + leg
        cuts = (dinitial_ptr, slot * heads + stream % heads, every, gl.where(leg == 0, every, 0))
        dfinal_at = outer_state(dfinal_ptr, stream, first, W, BV, STATE)
        dstate = gl.load(dfinal_at, (has_dfinal != 0) & (leg == legs - 1), 0.0)
        dstate = _walk_backwards(
            (vectors_in, whole_in, do_in, writers_in, readers_in, queries_in, inverse_in, scores_in),
            (dresidual_out, dstates_out), cuts, dstate, scale, place, rooms,
            W, BV, DECAY, DELTA, STAGES, TMEM, TOKENS, STATE,
        )  # fmt: skip
        if DECAY == PER_CHANNEL:
            gl.store(outer_state(dinitial_ptr, stream, first, W, BV, STATE), dstate, has_initial != 0)
