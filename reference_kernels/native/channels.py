# mypy: disable-error-code="untyped-decorator"
"""A chunk's gradients from its state, dstate, updates and dresidual, where decay is per channel.

One program on each multiprocessor takes chunk after chunk, and fetches the next one's states while it works through
the levels of this one. Tiles are transposed, with channels as rows, so that decayed q and k are left factors.
"""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kgen_guard.reference_kernels.native.levels import exponents, narrowed, pairs_of, span_signs, split
from kgen_guard.reference_kernels.native.matrix import accumulator, issue, operand, publish, release, result, signals
from kgen_guard.reference_kernels.native.staging import (
    channel_gate,
    fetch,
    flat,
    gate,
    indices,
    opaque_zero,
    ring_for,
    ring_of,
    token_tile,
    transposed,
)
from kgen_guard.reference_kernels.native.versions import barrier, copy_out
from kgen_guard.reference_kernels.recurrence.tiles import (
    ABSENT,
    BETA,
    CHUNK,
    DEPTH,
    LEVELS,
    PER_CHANNEL,
    PER_HEAD,
    RUNTIME_SIZES,
    VECTORS,
    locate_chunk,
)


@gluon.jit
def _locate_cell(
    cell: gl.tensor, bounds_ptr: gl.tensor | None, length: gl.tensor, sequences: gl.tensor, heads: gl.tensor
) -> gl.tuple:
    """Return a cell's first token and its number of tokens. An unused cell has none, so nothing of it is written."""
    token, count = locate_chunk(bounds_ptr, cell // heads, length, sequences)
    count = gl.minimum(gl.maximum(count, 0), CHUNK)
    return gl.where(count > 0, token, 0), count


@gluon.jit
def _fetch_factors(
    arrived: gl.tensor, wanted: gl.tensor, sources: gl.tuple, rings: gl.tuple, at: gl.tuple, cell: gl.tensor,
    W: gl.constexpr, DELTA: gl.constexpr,
) -> None:  # fmt: skip
    """Fetch do, updates, state, dstate and, under a delta rule, dresidual."""
    copies = (
        (sources[0], at, rings[0].index(0)), (sources[1], at, rings[1].index(0)),
        (sources[2], (cell * W, 0), rings[2].index(0)), (sources[3], (cell * W, 0), rings[3].index(0)),
    )  # fmt: skip
    if DELTA != ABSENT:
        copies += ((sources[4], at, rings[4].index(0)),)  # type: ignore[assignment]
    fetch(arrived, wanted, W * (2 * W + CHUNK * (2 + (DELTA != ABSENT))), copies)


@gluon.jit
def _token_shares(x: gl.tensor, channels: gl.tensor, tokens: gl.tensor, W: gl.constexpr) -> gl.tensor:
    """Return [W / 16, CHUNK] sums over each warp's 16 channels.

    A warp's sum leaves all its threads with the same 16 values. Each keeps two, and no warp waits for another.
    """
    sums = gl.expand_dims(gl.sum(x.reshape([W // 16, 16, CHUNK]), 1), 1)
    kept = (channels % 16 == tokens // 8).reshape([W // 16, 16, CHUNK])
    spread = gl.sum(gl.where(kept, sums, 0.0).reshape([W // 16, 16, 8, 8]), 2)
    return gl.sum(spread.reshape([W // 16, 2, CHUNK]), 1)


@gluon.jit
def _through_sums(
    x: gl.tensor, start: gl.tensor | None, right: gl.tensor, staging: gl.tuple, room: gl.tensor, done: gl.tensor,
    phase: gl.tensor, TMEM: gl.constexpr, TILE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Return start + x right, for an fp32 `x` and a tile of ones, zeros and minus ones."""
    high, low = split(x)
    factors = (operand(high, staging[0], TILE, TMEM), right, operand(low, staging[1], TILE, TMEM), right)
    return result(issue(room, done, start, factors, TMEM), 0, phase, TILE, TMEM)


@gluon.jit
def _enter_level(
    level: gl.tensor, depth: gl.tensor, weights: gl.tensor, g: gl.tensor, rings: gl.tuple, staging: gl.tuple,
    room: gl.tensor, done: gl.tensor, phase: gl.tensor,
    ERASES: gl.constexpr, TMEM: gl.constexpr, TILE: gl.constexpr, SQUARE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Put a level's part of dqk and of dkk's transpose into their tiles, and return the later token's factor."""
    zero, crossing = opaque_zero(level), _is_crossing(level, depth)
    i, j = indices(CHUNK, 0, SQUARE) + zero, indices(CHUNK, 1, SQUARE)
    signs, taken = span_signs(j, i, level), gl.where(pairs_of(i, j, level, crossing), weights, 0.0)
    barrier()
    rings[0].index(zero).store(gl.where(crossing, gl.abs(signs), signs).to(gl.bfloat16))
    rings[1].index(zero).store(gl.where(i > j, taken, 0.0).to(gl.bfloat16))
    if ERASES:
        rings[2].index(zero).store(gl.where(i < j, taken, 0.0).to(gl.bfloat16))
    publish()
    exponent = exponents(g.load(TILE))
    return gl.exp2(_through_sums(exponent, None, rings[0].index(zero), staging, room, done, phase, TMEM, TILE))


@gluon.jit
def _is_crossing(level: gl.tensor, depth: gl.tensor) -> gl.tensor:
    return (level < depth) | (level == LEVELS - 1)


@gluon.jit
def _before(after: gl.tensor, level: gl.tensor, depth: gl.tensor) -> gl.tensor:
    """Return the earlier token's factor. At a crossing level, a token is either earlier or later in all its pairs."""
    root = gl.rsqrt(after)
    return gl.where(_is_crossing(level, depth), after, root * root)


@gluon.jit(do_not_specialize=[*RUNTIME_SIZES, "cells"])
def chunk_gradients(
    q_in: gl.tensor, k_in: gl.tensor, g_in: gl.tensor, v_in: gl.tensor | None, beta_in: gl.tensor | None,
    do_in: gl.tensor, updates_in: gl.tensor, states_in: gl.tensor, dstates_in: gl.tensor,
    dresidual_in: gl.tensor | None, dq_out: gl.tensor, dk_out: gl.tensor, dg_out: gl.tensor, dv_out: gl.tensor | None,
    vectors_ptr: gl.tensor, whole_ptr: gl.tensor, b_ptr: gl.tensor | None, w_ptr: gl.tensor | None,
    db_ptr: gl.tensor | None, dw_ptr: gl.tensor | None, cells: gl.tensor,
    scale: gl.tensor, bounds_ptr: gl.tensor | None, length: gl.tensor, sequences: gl.tensor, heads: gl.tensor,
    group: gl.tensor, W: gl.constexpr, DELTA: gl.constexpr, TMEM: gl.constexpr,
    TILE: gl.constexpr, TILE_MEMORY: gl.constexpr, SQUARE: gl.constexpr, SQUARE_MEMORY: gl.constexpr,
    STATE: gl.constexpr,
) -> None:  # fmt: skip
    """Write dq, dk and dg, and under a delta rule dv, db and dw.

    Registers do not hold all of that at once. So the reads and each pair's later token come first, and the writes and
    each pair's earlier token second.
    """
    WORK: gl.constexpr = q_in.dtype
    ERASES: gl.constexpr = (DELTA != ABSENT) + 0
    q_ring, k_ring, g_ring, v_ring = ring_for(q_in), ring_for(k_in), ring_for(g_in), ring_for(do_in)
    sources = (do_in, updates_in, states_in, dstates_in, dresidual_in)
    rings = (ring_for(do_in), ring_for(do_in), ring_for(states_in), ring_for(states_in), ring_for(do_in))
    below_ring = ring_of(1, [CHUNK, CHUNK], WORK)
    level_rings = (ring_of(1, [CHUNK, CHUNK], WORK), ring_of(1, [CHUNK, CHUNK], WORK), ring_of(1, [CHUNK, CHUNK], WORK))
    if ERASES:
        beta_ring = ring_for(beta_in)

    first, second = accumulator(W, CHUNK, TILE, TILE_MEMORY, TMEM), accumulator(W, CHUNK, TILE, TILE_MEMORY, TMEM)
    for_dqk = accumulator(CHUNK, CHUNK, SQUARE, SQUARE_MEMORY, TMEM)
    for_dkk = accumulator(CHUNK, CHUNK, SQUARE, SQUARE_MEMORY, TMEM)

    loads, done = signals(2), signals(13)
    has_factors, has_tokens = loads.index(0), loads.index(1)
    rows, j = indices(CHUNK, 0, SQUARE), indices(CHUNK, 1, SQUARE)
    channels, tokens = indices(W, 0, TILE), indices(CHUNK, 1, TILE)
    below_ring.index(0).store(gl.where(rows > j, 1.0, 0.0).to(WORK))
    publish()
    cell = gl.program_id(0)
    levels_done, entered = cell * 0, cell * 0  # Their parities are the phases of the levels' products.
    token, count = _locate_cell(cell, bounds_ptr, length, sequences, heads)
    _fetch_factors(has_factors, True, sources, rings, token_tile(token, count, 0, cell % heads * W), cell, W, DELTA)

    for step in tl.range((cells - 1 - cell) // gl.num_programs(0) + 1, disable_licm=True):
        phase, zero, head = step & 1, opaque_zero(step), cell % heads
        q_tile, k_tile, g_tile, v_tile = q_ring.index(zero), k_ring.index(zero), g_ring.index(zero), v_ring.index(zero)
        q, k = transposed(flat(q_tile)), transposed(flat(k_tile))
        g, v = transposed(flat(g_tile)), transposed(flat(v_tile))
        do, updates = transposed(flat(rings[0].index(zero))), transposed(flat(rings[1].index(zero)))
        state, dstate = transposed(rings[2].index(zero)), transposed(rings[3].index(zero))
        dresidual, below = transposed(flat(rings[4].index(zero))), below_ring.index(zero)
        own, shared = token_tile(token, count, 0, head * W), token_tile(token, count, 0, head // group * W)
        staging, i = (do, dresidual), rows + zero

        # The products over value channels.
        depth = gl.load(vectors_ptr + cell.to(gl.int64) * VECTORS + DEPTH, count > 0, 0.0).to(gl.int32)
        whole = gl.load(whole_ptr + cell.to(gl.int64) * W + gl.arange(0, W, gl.SliceLayout(1, TILE)))
        mbarrier.wait(has_factors, phase)
        scoring = issue(for_dqk, done.index(0), None, (transposed(do), updates), TMEM)
        if ERASES:
            overlapping = issue(for_dkk, done.index(1), None, (transposed(updates), dresidual), TMEM)
        tma.store_wait(0)
        barrier()
        copies = ((g_in, own, g_tile), (q_in, shared, q_tile), (k_in, shared, k_tile))
        if ERASES:
            beta = beta_ring.index(zero)
            copies += ((v_in, own, v_tile), (beta_in, (cell * VECTORS + BETA,), beta))  # type: ignore[assignment]
        fetch(has_tokens, True, CHUNK * (4 * W + ERASES * (W + 2)), copies)
        reading = issue(first, done.index(2), None, (state, do), TMEM)
        if ERASES:
            holding = issue(second, done.index(3), None, (state, dresidual), TMEM)
        dwhole = gl.sum(state.load(STATE).to(gl.float32) * dstate.load(STATE).to(gl.float32), 1)
        opening = whole * gl.convert_layout(dwhole, gl.SliceLayout(1, TILE))
        weights = scale * result(scoring, 1 + 2 * ERASES, phase, SQUARE, TMEM)
        diagonal = gl.sum(gl.where(i == j, weights, 0.0), 1)
        if ERASES:  # dqk below the diagonal, and the transpose of dkk above it.
            weights = gl.where(i > j, weights, -result(overlapping, 2, phase, SQUARE, TMEM))
        dq = result(reading, ERASES, phase, TILE, TMEM)
        if ERASES:
            dgated = result(holding, 0, phase, TILE, TMEM)
        mbarrier.wait(has_tokens, phase)
        if DELTA == PER_HEAD:
            valuing = issue(for_dqk, done.index(12), None, (transposed(dresidual), v), TMEM)
            dv = (gate(beta, 0, 1, TILE) * dresidual.load(TILE)).to(WORK)
            dbeta = gl.sum(gl.where(i == j, result(valuing, 0, phase, SQUARE, TMEM), 0.0), 1)
            barrier()
            v.store(dv)
        if DELTA == PER_CHANNEL:
            dw = dresidual.load(TILE).to(gl.float32) * v.load(TILE)
            gl.store(channel_gate(dw_ptr, token, head, heads, tokens, channels, W), dw, tokens < count)
            w = gl.load(channel_gate(w_ptr, token, head, heads, tokens, channels, W), tokens < count, 0.0)
            v.store((w.to(gl.float32) * dresidual.load(TILE)).to(WORK))
            b = gl.load(channel_gate(b_ptr, token, head, heads, tokens, channels, W), tokens < count, 0.0)
        if ERASES:
            publish()
            copy_out(dv_out, own, v_tile)

        # dg at the first token is all that reads the state. From there on, each token's reads leave the sum and its
        # write joins. A pair's term joins and leaves as the same product of rounded factors, so nothing of it remains.
        exponent = exponents(g.load(TILE))
        running = _through_sums(exponent, exponent, transposed(below), staging, first, done.index(4), phase, TMEM, TILE)
        after = gl.exp2(running)
        dq *= scale * after
        leaving = dq * q.load(TILE)
        if ERASES:
            dgated *= -after
            leaving += dgated * k.load(TILE) * (gate(beta, 0, 1, TILE) if DELTA == PER_HEAD else b)
        opening += gl.sum(leaving, 1)

        for level in tl.range(depth + 1, disable_licm=True):
            turn, dqk, dkk = (levels_done + level) & 1, level_rings[1].index(zero), level_rings[2].index(zero)
            after = _enter_level(
                level, depth, weights, g, level_rings, staging, first, done.index(5), entered & 1,
                ERASES, TMEM, TILE, SQUARE,
            )  # fmt: skip
            entered += 1
            left = operand((k.load(TILE) * _before(after, level, depth)).to(WORK), do, TILE, TMEM)
            dlater = result(issue(first, done.index(6), None, (left, transposed(dqk)), TMEM), 0, turn, TILE, TMEM)
            dq += after * dlater
            leaving += narrowed(q.load(TILE) * after) * dlater
            if ERASES:
                dlater = result(issue(second, done.index(7), None, (left, dkk), TMEM), 0, turn, TILE, TMEM)
                dgated += after * dlater
                gated = k.load(TILE) * after * (gate(beta, 0, 1, TILE) if DELTA == PER_HEAD else b)
                leaving += narrowed(gated) * dlater

        tma.store_wait(0)
        barrier()
        own_pair = gl.convert_layout(diagonal, gl.SliceLayout(0, TILE))
        v.store((dq + gl.expand_dims(own_pair, 0) * k.load(TILE)).to(WORK))
        dk = gl.expand_dims(own_pair, 0) * q.load(TILE)
        if DELTA == PER_HEAD:
            dk += gate(beta, 0, 1, TILE) * dgated
            shares = dgated * k.load(TILE)
            if not TMEM:  # It is made for wgmma's layout, and Triton 3.8 cannot compile it for tensor memory's.
                shares = _token_shares(shares, channels, tokens, W)
            by_keys = gl.sum(shares, 0)
            by_values, offsets = gl.convert_layout(dbeta, by_keys.type.layout), gl.arange(0, CHUNK, by_keys.type.layout)
            gl.store(db_ptr + (token + offsets) * heads + head, by_keys + by_values, offsets < count)
        if DELTA == PER_CHANNEL:
            db_at = channel_gate(db_ptr, token, head, heads, tokens, channels, W)
            gl.store(db_at, dgated * k.load(TILE), tokens < count)
            dk += b * dgated

        # The last token's write has no decay in it, would swamp the rest, and never joins.
        exponent = exponents(g.load(TILE))
        to_end = gl.exp2(_through_sums(exponent, None, below, staging, first, done.index(8), phase, TMEM, TILE))
        written = to_end * result(issue(second, done.index(9), None, (dstate, updates), TMEM), 0, phase, TILE, TMEM)
        dk += written
        leaving -= gl.where(tokens < count - 1, written * k.load(TILE), 0.0)
        publish()
        following = cell + gl.num_programs(0)
        next_token, next_count = _locate_cell(following, bounds_ptr, length, sequences, heads)
        ahead = token_tile(next_token, next_count, 0, following % heads * W)
        if not TMEM:  # tcgen05 takes its left factors from these tiles, until the step's end.
            _fetch_factors(has_factors, following < cells, sources, rings, ahead, following, W, DELTA)
        copy_out(dq_out, own, v_tile)

        for back in tl.range(depth + 1, disable_licm=True):
            turn, dqk, dkk = (levels_done + back) & 1, level_rings[1].index(zero), level_rings[2].index(zero)
            if back > 0:
                after = _enter_level(
                    depth - back, depth, weights, g, level_rings, staging, first, done.index(5), entered & 1,
                    ERASES, TMEM, TILE, SQUARE,
                )  # fmt: skip
                entered += 1
            terms = (operand((q.load(TILE) * after).to(WORK), do, TILE, TMEM), dqk)
            if ERASES:
                gated = k.load(TILE) * after * (gate(beta, 0, 1, TILE) if DELTA == PER_HEAD else b)
                terms += (operand(gated.to(WORK), dresidual, TILE, TMEM), transposed(dkk))  # type: ignore[assignment]
            summing = issue(first, done.index(10), None, terms, TMEM)
            before = _before(after, depth - back, depth)
            earlier = narrowed(k.load(TILE) * before)
            dearlier = result(summing, 0, turn, TILE, TMEM)
            dk += before * dearlier
            leaving -= earlier * dearlier
        levels_done += depth + 1

        k.store(dk.to(WORK))
        gone = _through_sums(leaving, None, transposed(below), staging, first, done.index(11), phase, TMEM, TILE)
        g.store(gl.expand_dims(opening, 1) - gone)
        publish()
        if TMEM:
            _fetch_factors(has_factors, following < cells, sources, rings, ahead, following, W, DELTA)
        copy_out(dg_out, own, g_tile)
        copy_out(dk_out, own, k_tile)
        cell, token, count = following, next_token, next_count
    tma.store_wait(0)
    release(loads, done)
