# mypy: disable-error-code="untyped-decorator"
"""All of a chunk that does not depend on a state, where decay is per channel. One program for each chunk and head."""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kgen_guard.reference_kernels.native.levels import REACH, exponents, pairs_of, span_signs, split
from kgen_guard.reference_kernels.native.matrix import accumulator, issue, operand, publish, release, result, signals
from kgen_guard.reference_kernels.native.prepare import invert_overlap, tiles_for_inverse
from kgen_guard.reference_kernels.native.staging import (
    channel_gate,
    fetch,
    flat,
    indices,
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


@gluon.jit(do_not_specialize=RUNTIME_SIZES)
def prepare_decayed(
    q_in: gl.tensor, k_in: gl.tensor, g_ptr: gl.tensor, b_ptr: gl.tensor | None,
    queries_out: gl.tensor, readers_out: gl.tensor | None, writers_out: gl.tensor, whole_ptr: gl.tensor,
    scores_out: gl.tensor, inverse_out: gl.tensor | None, vectors_ptr: gl.tensor,
    scale: gl.tensor, bounds_ptr: gl.tensor | None, length: gl.tensor, sequences: gl.tensor, heads: gl.tensor,
    group: gl.tensor, W: gl.constexpr, DELTA: gl.constexpr, TMEM: gl.constexpr,
    SQUARE: gl.constexpr, SQUARE_MEMORY: gl.constexpr,
) -> None:  # fmt: skip
    """Write queries, readers, writers, whole, scores, inverse, beta and the depth.

    Channels are taken in blocks of CHUNK, so that every tile is square. Each block finds its own last level.
    """
    WORK: gl.constexpr = q_in.dtype
    BLOCKS: gl.constexpr = W // CHUNK
    ROWS: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    cell, head = gl.program_id(0), gl.program_id(0) % heads
    token, count = locate_chunk(bounds_ptr, cell // heads, length, sequences)
    first, second = (
        accumulator(CHUNK, CHUNK, SQUARE, SQUARE_MEMORY, TMEM), accumulator(CHUNK, CHUNK, SQUARE, SQUARE_MEMORY, TMEM),
    )  # fmt: skip
    if count > 0:
        q_ring, k_ring = ring_for(q_in, BLOCKS), ring_for(k_in, BLOCKS)
        high_ring, low_ring = ring_for(q_in, BLOCKS), ring_for(q_in, BLOCKS)
        sums, earliers = ring_of(2, [CHUNK, CHUNK], WORK), ring_of(2, [CHUNK, CHUNK], WORK)
        factors, narrows = ring_of(2, [CHUNK, CHUNK], WORK), tiles_for_inverse()
        loads, done = signals(BLOCKS), signals(7)
        publish()
        for part in gl.static_range(BLOCKS):
            at = token_tile(token, count, 0, head // group * W + part * CHUNK)
            copies = ((q_in, at, q_ring.index(part)), (k_in, at, k_ring.index(part)))
            fetch(loads.index(part), True, 2 * CHUNK * CHUNK, copies)

        i, j, rows = indices(CHUNK, 0, SQUARE), indices(CHUNK, 1, SQUARE), indices(CHUNK, 0, ROWS)
        vectors_ptr += cell.to(gl.int64) * VECTORS
        g_at = channel_gate(g_ptr, token, head, heads, rows, indices(CHUNK, 1, ROWS), W)
        loaded = (gl.load(g_at, rows < count, 0.0),)
        for part in gl.static_range(1, BLOCKS):
            loaded += (gl.load(g_at + part * CHUNK, rows < count, 0.0),)  # type: ignore[assignment]
        if DELTA == PER_HEAD:
            tokens = gl.arange(0, CHUNK, gl.SliceLayout(1, SQUARE))
            beta = gl.load(b_ptr + (token + tokens) * heads + head, tokens < count, 0.0).to(gl.float32)
            b = gl.expand_dims(beta, 1)
        sums.index(0).store(gl.where(j <= i, 1.0, 0.0).to(WORK))
        sums.index(1).store(gl.where(j > i, 1.0, 0.0).to(WORK))
        for part in gl.static_range(BLOCKS):
            halves = split(exponents(loaded[part]))
            flat(high_ring.index(part)).store(halves[0])
            flat(low_ring.index(part)).store(halves[1])
        publish()

        scores = gl.full([CHUNK, CHUNK], 0.0, gl.float32, SQUARE)
        overlap, own = scores, gl.full([CHUNK], 0.0, gl.float32, gl.SliceLayout(1, SQUARE))
        depth, levels_done = cell * 0, cell * 0
        for block in tl.range(BLOCKS, disable_licm=True):
            q_tile, k_tile, high_tile = q_ring.index(block), k_ring.index(block), high_ring.index(block)
            high, low = flat(high_tile), flat(low_ring.index(block))
            if DELTA == PER_CHANNEL:
                b = gl.load(channel_gate(b_ptr, token, head, heads, i, block * CHUNK + j, W), i < count, 0.0)
            mbarrier.wait(loads.index(block), 0)
            level, more = cell * 0, cell >= 0
            while tl.condition(more, disable_licm=True):
                phase = levels_done & 1
                signs = operand(span_signs(i, j, level).to(WORK), factors.index(0), SQUARE, TMEM)
                spans = result(
                    issue(first, done.index(0), None, (signs, high, signs, low), TMEM), 0, phase, SQUARE, TMEM
                )
                crossing = (gl.max(gl.max(gl.abs(spans), 1), 0) > REACH) | (level == LEVELS - 1)
                after = gl.exp2(gl.where(crossing, -gl.abs(spans), spans))
                before = gl.exp2(gl.where(crossing, -gl.abs(spans), -spans))
                k = flat(k_tile).load(SQUARE).to(gl.float32)
                earlier, later = k * before, flat(q_tile).load(SQUARE) * after
                barrier()
                right = transposed(earliers.index(0))
                if DELTA == PER_CHANNEL:
                    # db inherits the errors of scores on top of many others, so what rounding took is put back.
                    earlier_halves, later_halves = split(earlier), split(later)
                    earliers.index(0).store(earlier_halves[0])
                    earliers.index(1).store(earlier_halves[1])
                    left = operand(later_halves[0], factors.index(0), SQUARE, TMEM)
                    rest = operand(later_halves[1], factors.index(1), SQUARE, TMEM)
                    terms = (left, right, rest, right, left, transposed(earliers.index(1)))
                else:
                    earliers.index(0).store(earlier.to(WORK))
                    terms = (operand(later.to(WORK), factors.index(0), SQUARE, TMEM), right)  # type: ignore[assignment]
                publish()
                scoring = issue(first, done.index(1), None, terms, TMEM)
                if DELTA != ABSENT:
                    gated = (k * after * b if DELTA == PER_CHANNEL else k * after).to(WORK)
                pairs = pairs_of(i, j, level, crossing)
                scores += gl.where(pairs, result(scoring, 0, phase, SQUARE, TMEM), 0.0)
                if DELTA != ABSENT:
                    left = operand(gated, factors.index(0), SQUARE, TMEM)
                    overlapping = issue(second, done.index(2), None, (left, right), TMEM)
                    overlap += gl.where(pairs, result(overlapping, 0, phase, SQUARE, TMEM), 0.0)
                depth, more = gl.maximum(depth, level), crossing & (level < LEVELS - 1)
                level, levels_done = level + 1, levels_done + 1

            starting = issue(first, done.index(3), None, (sums.index(0), high, sums.index(0), low), TMEM)
            ending = issue(second, done.index(4), None, (sums.index(1), high, sums.index(1), low), TMEM)
            q, k = flat(q_tile).load(SQUARE).to(gl.float32), flat(k_tile).load(SQUARE).to(gl.float32)
            own += gl.sum(q * k, 1)
            from_start = gl.exp2(result(starting, 2, block & 1, SQUARE, TMEM))
            gl.store(whole_ptr + cell.to(gl.int64) * W + block * CHUNK + (j + 0 * i), from_start, i == CHUNK - 1)
            flat(q_tile).store((scale * from_start * q).to(WORK))
            flat(k_tile).store((gl.exp2(result(ending, 0, block & 1, SQUARE, TMEM)) * k).to(WORK))
            if DELTA != ABSENT:
                barrier()
                high.store((from_start * k * b).to(WORK))
            publish()
            at = token_tile(token, count, 0, head * W + block * CHUNK)
            copy_out(queries_out, at, q_tile)
            copy_out(writers_out, at, k_tile)
            if DELTA != ABSENT:
                copy_out(readers_out, at, high_tile)

        scores = gl.where(i > j, scores, gl.where(i == j, gl.expand_dims(own, 1), 0.0))
        earliers.index(0).store((scale * scores).to(WORK))
        if DELTA == PER_HEAD:
            overlap *= b
        if DELTA != ABSENT:
            lower = gl.where(i > j, overlap, 0.0)
            inverse = invert_overlap(lower, narrows, first, second, done.index(5), done.index(6), TMEM, SQUARE)
            earliers.index(1).store(inverse.to(WORK))
        publish()
        copy_out(scores_out, (cell * CHUNK, 0), earliers.index(0))
        if DELTA != ABSENT:
            copy_out(inverse_out, (cell * CHUNK, 0), earliers.index(1))
        if DELTA == PER_HEAD:
            gl.store(vectors_ptr + BETA + tokens, beta)
        gl.store(vectors_ptr + DEPTH, depth.to(gl.float32))
        tma.store_wait(0)
        release(loads, done)
