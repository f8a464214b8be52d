# mypy: disable-error-code="untyped-decorator"
"""Tiles in shared memory, and the sums and states that go straight between registers and global memory."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kgen_guard.reference_kernels.native.versions import copy_in
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK, FROM_START

GATES = gl.constexpr(4 * CHUNK.value)
"""How much of a chunk's vectors the native kernels read."""


@gluon.jit
def room_for(source: gl.tensor) -> gl.tensor:
    """A ring of one tile. See `opaque_zero`."""
    return gl.allocate_shared_memory(source.dtype, [1] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit
def opaque_zero(step: gl.tensor) -> gl.tensor:
    """A ring's index. With a plain 0 the compiler keeps every product's descriptors in registers, and spills them."""
    return step >> 30


@gluon.jit
def flat(tile: gl.tensor) -> gl.tensor:
    """Token tiles are copied as [1, CHUNK, channels], so that a ragged tail ends at its own sequence."""
    return tile.reshape([tile.shape[1], tile.shape[2]])


@gluon.jit
def turned(tile: gl.tensor) -> gl.tensor:
    return tile.permute((1, 0))


@gluon.jit
def fetch(arrived: gl.tensor, wanted: gl.tensor, ELEMENTS: gl.constexpr, copies: gl.tuple) -> None:
    """Start each copy of (source, coordinates, tile). `arrived` fires when so many two-byte elements have come."""
    mbarrier.expect(arrived, 2 * ELEMENTS, pred=wanted)
    for at in gl.static_range(len(copies)):
        copy_in(copies[at][0], copies[at][1], arrived, copies[at][2], wanted)


@gluon.jit
def fetch_upstream(
    arrived: gl.tensor, wanted: gl.tensor, parts: gl.tuple, at: gl.tuple, cell: gl.tensor,
    W: gl.constexpr, DELTA: gl.constexpr,
) -> None:  # fmt: skip
    """do, scores and, under a delta rule, inverse. `parts` has their sources and then their rings."""
    do, scores = (parts[0], at, parts[3].index(0)), (parts[1], (cell * CHUNK, 0), parts[4].index(0))
    if DELTA:
        inverse = (parts[2], (cell * CHUNK, 0), parts[5].index(0))
        fetch(arrived, wanted, CHUNK * (W + 2 * CHUNK), (do, scores, inverse))
    else:
        fetch(arrived, wanted, CHUNK * (W + CHUNK), (do, scores))


@gluon.jit
def fetch_states(
    arrived: gl.tensor, wanted: gl.tensor, parts: gl.tuple, at: gl.tuple, cell: gl.tensor, W: gl.constexpr
) -> None:
    """updates and state, likewise."""
    updates, state = (parts[0], at, parts[2].index(0)), (parts[1], (cell * W, 0), parts[3].index(0))
    fetch(arrived, wanted, W * (CHUNK + W), (updates, state))


@gluon.jit
def indices(COUNT: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """0 to COUNT - 1 along one axis of a matrix."""
    return gl.expand_dims(gl.arange(0, COUNT, gl.SliceLayout(1 - AXIS, LAYOUT)), 1 - AXIS)


@gluon.jit
def gate(vectors: gl.tensor, START: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """One of a chunk's vectors, along an axis. They come by copy, since a fence would wait for a plain load."""
    return gl.expand_dims(vectors.slice(START, CHUNK).load(gl.SliceLayout(1 - AXIS, LAYOUT)), 1 - AXIS)


@gluon.jit
def whole_of(vectors: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.expand_dims(vectors.slice(FROM_START + CHUNK - 1, 1).load(gl.SliceLayout(1, LAYOUT)), 1)


@gluon.jit
def put_vector(ptr: gl.tensor, x: gl.tensor) -> None:
    gl.store(ptr + gl.arange(0, x.shape[0], x.type.layout), x)


@gluon.jit
def put_row_sums(ptr: gl.tensor, x: gl.tensor) -> None:
    """[CHUNK, 2] sums of half rows. No warp has to wait for another; a later kernel adds them up."""
    put_vector(ptr, gl.sum(x.reshape([2 * CHUNK, x.shape[1] // 2]), 1))


@gluon.jit
def put_column_sums(ptr: gl.tensor, x: gl.tensor) -> None:
    """[4, CHUNK] sums of quarter columns."""
    put_vector(ptr, gl.sum(x.reshape([4, CHUNK // 4, CHUNK]), 1).reshape([4 * CHUNK]))


@gluon.jit
def segment_of(length: gl.tensor, heads: gl.tensor, every: gl.tensor) -> gl.tuple:
    """A program's sequence and head, its last chunk and that chunk's cell, and how many chunks it has."""
    chunks = (length - 1) // CHUNK + 1
    segments = (chunks - 1) // every + 1
    stream, last = gl.program_id(0) // segments, chunks - 1 - gl.program_id(0) % segments * every
    sequence, head = stream // heads, stream % heads
    return sequence, head, last, (sequence * chunks + last) * heads + head, gl.minimum(every, last + 1)


@gluon.jit
def outer_state(
    ptr: gl.tensor, index: gl.tensor, keys_first: gl.tensor, W: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """Pointers to a dstate as [V, K]. Callers keep theirs as [K, V], and the scan as [V, K]."""
    values, keys = indices(W, 0, LAYOUT), indices(W, 1, LAYOUT)
    inside = values * gl.where(keys_first, 1, W) + keys * gl.where(keys_first, W, 1)
    return ptr + index.to(gl.int64) * (W * W) + inside
