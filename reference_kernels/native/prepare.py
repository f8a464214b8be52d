# mypy: disable-error-code="untyped-decorator"
"""All of a chunk that does not depend on a state, where decay is absent or per head. One program for each cell."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kgen_guard.reference_kernels.native.levels import narrowed
from kgen_guard.reference_kernels.native.matrix import accumulator, issue, operand, publish, release, result, signals
from kgen_guard.reference_kernels.native.staging import fetch, flat, indices, ring_for, ring_of, token_tile, transposed
from kgen_guard.reference_kernels.native.versions import barrier, copy_out
from kgen_guard.reference_kernels.recurrence.decays import floored
from kgen_guard.reference_kernels.recurrence.tiles import (
    BETA,
    CHUNK,
    FROM_START,
    LEVELS,
    LOG2_E,
    RUNNING,
    RUNTIME_SIZES,
    TO_END,
    VECTORS,
    locate_chunk,
)


@gluon.jit
def halved(x: gl.tensor) -> gl.tensor:
    """Round to fp16 in pairs, like `narrowed`. After a `where`, `.to` rounds singly."""
    return gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.float16, True, 2)


@gluon.jit
def tiles_for_inverse() -> gl.tuple:
    """Allocate the tiles of `invert_overlap`. Only tcgen05 uses the last."""
    return ring_of(2, [CHUNK, CHUNK], gl.float16), ring_of(1, [CHUNK, CHUNK], gl.float16)


@gluon.jit
def invert_overlap(
    lower: gl.tensor, tiles: gl.tuple, first: gl.tensor, second: gl.tensor, has_corners: gl.tensor,
    has_inverse: gl.tensor, TMEM: gl.constexpr, SQUARE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Return (I + lower)^-1 - I, by the steps of the Triton kernels' `_invert`."""
    i, j = indices(CHUNK, 0, SQUARE), indices(CHUNK, 1, SQUARE)
    inverse = gl.where(i == j, 1.0, gl.where(i >> 1 == j >> 1, -lower, 0.0))
    negated, blocks = tiles[0].index(0), tiles[0].index(1)
    negated.store(halved(-lower))
    for level in gl.static_range(1, LEVELS):
        barrier()
        blocks.store(halved(inverse))
        publish()
        corners = result(issue(first, has_corners, None, (blocks, negated), TMEM), 0, level - 1 & 1, SQUARE, TMEM)
        corners = gl.where((i >> level) ^ 1 == j >> level, corners, 0.0)
        left = operand(halved(corners), tiles[1].index(0), SQUARE, TMEM)
        inverse = result(issue(second, has_inverse, inverse, (left, blocks), TMEM), 0, level - 1 & 1, SQUARE, TMEM)
    return gl.where(i == j, 0.0, inverse)


@gluon.jit
def _plus(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def running_sum(x: gl.tensor) -> gl.tensor:
    return gl.associative_scan(x, 0, _plus)


@gluon.jit
def _along(vector: gl.tensor, AXIS: gl.constexpr, SQUARE: gl.constexpr) -> gl.tensor:
    return gl.expand_dims(gl.convert_layout(vector, gl.SliceLayout(1 - AXIS, SQUARE)), 1 - AXIS)


@gluon.jit(do_not_specialize=RUNTIME_SIZES)
def prepare_chunks(
    q_in: gl.tensor, k_in: gl.tensor, g_ptr: gl.tensor | None, b_ptr: gl.tensor | None,
    scores_out: gl.tensor, inverse_out: gl.tensor | None, vectors_ptr: gl.tensor,
    scale: gl.tensor, bounds_ptr: gl.tensor | None, length: gl.tensor, sequences: gl.tensor, heads: gl.tensor,
    group: gl.tensor, W: gl.constexpr, TMEM: gl.constexpr, SQUARE: gl.constexpr, SQUARE_MEMORY: gl.constexpr,
) -> None:  # fmt: skip
    """Write scores, inverse and the gate vectors."""
    WORK: gl.constexpr = q_in.dtype
    IN_EACH_WARP: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    cell, head = gl.program_id(0), gl.program_id(0) % heads
    token, count = locate_chunk(bounds_ptr, cell // heads, length, sequences)
    first, second = (
        accumulator(CHUNK, CHUNK, SQUARE, SQUARE_MEMORY, TMEM), accumulator(CHUNK, CHUNK, SQUARE, SQUARE_MEMORY, TMEM),
    )  # fmt: skip
    if count > 0:
        rows, i, j = gl.arange(0, CHUNK, IN_EACH_WARP), indices(CHUNK, 0, SQUARE), indices(CHUNK, 1, SQUARE)
        gates, g = (token + rows) * heads + head, gl.full([CHUNK], 0.0, gl.float32, IN_EACH_WARP)
        q_tile, k_tile = ring_for(q_in).index(0), ring_for(k_in).index(0)
        loads, done = signals(1), signals(4)
        publish()
        at = token_tile(token, count, 0, head // group * W)
        fetch(loads.index(0), True, 2 * CHUNK * W, ((q_in, at, q_tile), (k_in, at, k_tile)))
        if g_ptr is not None:
            g = gl.load(g_ptr + gates, rows < count, 0.0)
        if b_ptr is not None:
            beta = gl.load(b_ptr + gates, rows < count, 0.0).to(gl.float32)

        # The running sum is float64, or a weak decay after strong ones would drown in its rounding.
        g = floored(g).to(gl.float64)
        exact, total = running_sum(g), gl.sum(g, 0)
        running, vectors = exact.to(gl.float32), vectors_ptr + cell.to(gl.int64) * VECTORS + rows
        gl.store(vectors + RUNNING, running)
        gl.store(vectors + FROM_START, gl.exp(running))
        gl.store(vectors + TO_END, gl.exp((total - exact).to(gl.float32)))
        if b_ptr is not None:
            gl.store(vectors + BETA, beta)
            beta_i = _along(beta, 0, SQUARE)
        spans = _along(running, 0, SQUARE) - _along(running, 1, SQUARE)
        decay = gl.exp2(spans * LOG2_E)

        mbarrier.wait(loads.index(0), 0)
        q, k = flat(q_tile), flat(k_tile)
        scoring = issue(first, done.index(0), None, (q, transposed(k)), TMEM)
        if b_ptr is not None:
            overlapping = issue(second, done.index(1), None, (k, transposed(k)), TMEM)
            overlaps = result(overlapping, 0, 0, SQUARE, TMEM)
        scores = gl.where(i >= j, scale * decay * result(scoring, 0, 0, SQUARE, TMEM), 0.0)
        barrier()
        results = ring_of(1, [CHUNK, CHUNK], WORK).index(0)
        results.store(narrowed(scores) if WORK.is_bf16() else halved(scores))
        publish()
        copy_out(scores_out, (cell * CHUNK, 0), results)
        if b_ptr is not None:
            lower = gl.where(i > j, beta_i * decay * overlaps, 0.0)
            tiles = tiles_for_inverse()
            inverse = invert_overlap(lower, tiles, first, second, done.index(2), done.index(3), TMEM, SQUARE)
            tma.store_wait(0)
            barrier()
            results.store(narrowed(inverse) if WORK.is_bf16() else halved(inverse))
            publish()
            copy_out(inverse_out, (cell * CHUNK, 0), results)
        tma.store_wait(0)
        release(loads, done)
