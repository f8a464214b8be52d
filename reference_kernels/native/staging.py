# mypy: disable-error-code="untyped-decorator"
"""Tiles in shared memory, and the sums and states that go straight between registers and global memory."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kgen_guard.reference_kernels.native.versions import copy_in
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK


@gluon.jit
def room_for(source: gl.tensor) -> gl.tensor:
    return gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)


@gluon.jit
def flat(tile: gl.tensor) -> gl.tensor:
    """Token tiles are copied as [1, CHUNK, channels], so that a ragged tail ends at its own sequence."""
    return tile.reshape([tile.shape[1], tile.shape[2]])


@gluon.jit
def turned(tile: gl.tensor) -> gl.tensor:
    return tile.permute((1, 0))


@gluon.jit
def fetch(source: gl.tensor, at: gl.tuple, tile: gl.tensor, arrived: gl.tensor, wanted: gl.tensor) -> None:
    mbarrier.expect(arrived, source.block_type.nbytes, pred=wanted)
    copy_in(source, at, arrived, tile, wanted)


@gluon.jit
def indices(COUNT: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """0 to COUNT - 1 along one axis of a matrix."""
    return gl.expand_dims(gl.arange(0, COUNT, gl.SliceLayout(1 - AXIS, LAYOUT)), 1 - AXIS)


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
