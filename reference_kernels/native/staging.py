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
WINDOW = gl.constexpr(1 << 30)
"""The number of rows in a descriptor of tokens. See `token_tile`."""


@gluon.jit
def ring_of(COUNT: gl.constexpr, SHAPE: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """Allocate COUNT swizzled tiles. Those that no code uses take no memory."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=len(SHAPE))
    return gl.allocate_shared_memory(DTYPE, [COUNT] + SHAPE, LAYOUT)  # noqa: RUF005


@gluon.jit
def ring_for(source: gl.tensor, COUNT: gl.constexpr = 1) -> gl.tensor:
    """Allocate COUNT tiles that a descriptor can copy to or from. For why one tile is a ring, see `opaque_zero`."""
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit
def opaque_zero(step: gl.tensor) -> gl.tensor:
    """Return 0 as a ring's index. With a plain 0 the compiler keeps all descriptors in registers, and spills them."""
    return step >> 30


@gluon.jit
def token_tile(start: gl.tensor, count: gl.tensor, chunk: gl.tensor, channel: gl.tensor) -> gl.tuple:
    """Return the coordinates of a chunk of the `count` tokens from `start` on.

    The last of those tokens is made the descriptor's last row, so a copy reads zeros after it and writes nothing
    there. The first two coordinates move the rows into place, as in `triton.tools.ragged_tma`.
    """
    return WINDOW, (start + count).to(gl.int32), WINDOW - count + chunk * CHUNK, channel


@gluon.jit
def flat(tile: gl.tensor) -> gl.tensor:
    """View a tile of tokens as [CHUNK, channels]."""
    return tile.reshape([tile.shape[2], tile.shape[3]])


@gluon.jit
def transposed(tile: gl.tensor) -> gl.tensor:
    return tile.permute((1, 0))


@gluon.jit
def fetch(arrived: gl.tensor, wanted: gl.tensor, ELEMENTS: gl.constexpr, copies: gl.tuple) -> None:
    """Start each copy of (source, coordinates, tile). `arrived` fires when so many two-byte elements have come."""
    mbarrier.expect(arrived, 2 * ELEMENTS, pred=wanted)
    for at in gl.static_range(len(copies)):
        copy_in(copies[at][0], copies[at][1], arrived, copies[at][2], wanted)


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
def outer_state(
    ptr: gl.tensor, index: gl.tensor, first: gl.tensor, W: gl.constexpr, BV: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """Return [BV, K] pointers to the value channels from `first` on of an fp32 state, which is stored as [K, V]."""
    return ptr + index.to(gl.int64) * (W * W) + (first + indices(BV, 0, LAYOUT) + indices(W, 1, LAYOUT) * W)


@gluon.jit
def channel_gate(
    ptr: gl.tensor, token: gl.tensor, head: gl.tensor, heads: gl.tensor, tokens: gl.tensor, channels: gl.tensor,
    W: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Return pointers to part of a chunk of a [tokens, heads, W] tensor, for gates whose dtype may vary."""
    return ptr + (token * heads + head) * W + (tokens * (heads * W) + channels)
