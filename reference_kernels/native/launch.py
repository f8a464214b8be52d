"""Launches the native kernels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from math import isqrt
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia import hopper as host

from kgen_guard.reference_kernels.native.channels import chunk_gradients
from kgen_guard.reference_kernels.native.decayed import prepare_decayed
from kgen_guard.reference_kernels.native.heads import reverse_heads
from kgen_guard.reference_kernels.native.matrix import layouts_of
from kgen_guard.reference_kernels.native.prepare import prepare_chunks
from kgen_guard.reference_kernels.native.relay import hand_over, walk_legs
from kgen_guard.reference_kernels.native.staging import GATES, WINDOW
from kgen_guard.reference_kernels.native.sums import SUMS, gate_gradients
from kgen_guard.reference_kernels.native.units import in_units
from kgen_guard.reference_kernels.native.walks import walk_both_ways, walk_outputs
from kgen_guard.reference_kernels.recurrence.binaries import allocate, bind_context, launch
from kgen_guard.reference_kernels.recurrence.operands import Operands, count_cells, variation, width_of
from kgen_guard.reference_kernels.recurrence.passes import (
    Decayed,
    Gradients,
    Parts,
    empty_decayed,
    optional,
    with_decays,
)
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK, PER_CHANNEL, PER_HEAD, VECTORS
from kgen_guard.reference_kernels.recurrence.tuning import capacity

# What a chunk costs in the walk that cuts segments, as a share of what it costs in the fused kernel.
_CUTTING_COST = 0.2
# A relay walks each chunk three times. That pays from so many chunks, and multiprocessors for each sequence and head.
_RELAY_CHUNKS, _RELAY_PROCESSORS = 48, 6


class TensorDescriptor(host.TensorDescriptor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        """Check nothing: operands are aligned and contiguous already, and a call describes twenty of them."""
        self.dtype = self.base.dtype


@cache
def segment_length(streams: int, chunks: int, processors: int) -> int:
    """Return the chunks in a segment. With few sequences and heads, only segments can fill the chip."""

    def cost(every: int) -> float:
        cutting = 0 if every == chunks else _CUTTING_COST * chunks * (-(-4 * streams // processors) - 0.5)
        return -(-streams * -(-chunks // every) // processors) * (every + 1) + cutting

    return min({-(-chunks // segments) for segments in range(1, min(chunks, processors) + 1)}, key=cost)


def packed_segment_length(cells: int, processors: int) -> int:
    """Return the chunks in a segment, where only the GPU knows the lengths.

    Each segment costs a few steps to start, and the last to finish leaves the chip idle for half its length.
    """
    return max(2, isqrt(8 * cells // processors))


class Relay(NamedTuple):
    """How sequences are walked. In one leg, the two tensors are placeholders."""

    handed: Tensor
    legs: int
    every: int
    transitions: Tensor


@dataclass(frozen=True)
class NativeKernels:
    """The native steps of both passes. By default the two settings suit the device and the problem."""

    tmem: bool | None = None
    """Whether to multiply by tcgen05 rather than by wgmma."""
    every: int | None = None
    """The chunks in a segment. Given this, GDN's segments are the legs of a relay wherever they can be."""

    def saved_floats(self, q: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, packed: bool) -> int:
        """Return the room for a relay's states and transitions. It takes symbolic sizes, for torch.compile."""
        is_gdn = variation(g) == variation(b) == PER_HEAD.value
        if packed or not is_gdn or q.dtype != torch.bfloat16 or v.ndim != 4:
            return 0
        streams, chunks, processors = v.shape[0] * v.shape[2], -(-v.shape[1] // CHUNK.value), capacity(q.device)[0]
        if self.every:
            slots = count_cells(v, None, self.every) if chunks > self.every else 0
        else:
            slots = processors if _RELAY_PROCESSORS * streams <= processors and chunks >= _RELAY_CHUNKS else 0
        return 2 * slots * width_of(max(q.shape[3], v.shape[3])) ** 2

    def prepare(self, x: Operands, parts: Parts, filled: bool) -> Decayed:
        """Fill `parts` unless they are filled already, and return q and k as the walks take them."""
        bind_context(x.q.device)
        if x.decay != PER_CHANNEL.value:
            if not filled:
                self._prepare_heads(x, parts)
            return Decayed(x.q, None, x.k, None, None, x.group)
        if x.q.dtype != torch.bfloat16:
            raise ValueError("decay for each channel needs the range of bfloat16")
        decayed, size, tmem = empty_decayed(x), CHUNK.value, self._has_tmem(x)
        if filled:
            return with_decays(x, decayed)
        launch(
            prepare_decayed, x.cells, _tokens(x.q, size), _tokens(x.k, size), x.g, x.b,
            *(_tokens(copy, size) for copy in decayed[:3]), decayed.whole, *_squares(x, parts), parts[2],
            *x.sizes(), x.K, x.delta, tmem, *_layouts(4, tmem, (size, size)), num_warps=4,
        )  # fmt: skip
        return decayed

    def outputs(self, x: Operands, decayed: Decayed, parts: Parts, o: Tensor, final: Tensor | None) -> None:
        relay = self._relay(x, parts)
        block = self._value_block(x, walks=relay.legs)
        self._walk(walk_outputs, x, decayed, parts, relay, block, 1, _tokens(o, block), *optional(final, parts))

    def reverse(
        self, x: Operands, decayed: Decayed, parts: Parts, do: Tensor, dfinal: Tensor | None, out: Gradients
    ) -> None:
        if x.decay == PER_CHANNEL.value:
            self._reverse_channels(x, decayed, parts, do, dfinal, out)
        else:
            self._reverse_heads(x, decayed, parts, do, dfinal, out)

    def _prepare_heads(self, x: Operands, parts: Parts) -> None:
        size, tmem, squares, relay = CHUNK.value, self._has_tmem(x), _squares(x, parts), self._relay(x, parts)
        launch(
            prepare_chunks, x.cells, _tokens(x.q), _tokens(x.k), x.g, x.b, *squares, parts[2],
            *x.sizes(), x.K, tmem, *_layouts(4, tmem, (size, size)), num_warps=4, maxnreg=128,
        )  # fmt: skip
        if relay.legs > 1:
            block = 64
            launch(
                walk_legs, 2 * x.sequences * relay.legs * x.heads * x.V // block,
                _vectors(parts[2], GATES.value), _tokens(x.k), squares[1], _tokens(x.v, block),
                *optional(x.initial, parts), relay.handed, relay.transitions, relay.legs, relay.every,
                *x.sizes(), x.K, block, 3, tmem, *_layouts(block // 16, tmem, (block, size), (block, x.K)),
                num_warps=block // 16,
            )  # fmt: skip
            _hand_over(x, relay, relay.handed, backwards=False)

    def _reverse_heads(
        self, x: Operands, decayed: Decayed, parts: Parts, do: Tensor, dfinal: Tensor | None, out: Gradients
    ) -> None:
        units, size, width, tmem = None, CHUNK.value, x.K, self._has_tmem(x)
        if do.dtype == torch.float16:
            x, do, dfinal, units = in_units(x, do, dfinal)
        relay = self._relay(x, parts)
        every = relay.every
        segments = count_cells(x.v, x.bounds, every)
        is_cut = every * size < x.length
        ends = allocate((segments, width, width), torch.float32, do.device) if is_cut else parts[2]
        states, updates = x.per_cell((width, width)), x.v if x.b is None else x.like(x.v)
        block = self._value_block(x, walks=(1 + is_cut) * relay.legs)
        self._walk(
            walk_both_ways, x, decayed, parts, relay, block, 1 + is_cut,
            None if x.b is None else _tokens(updates, block), _matrices(states, x.cells, width, block),
            _tokens(do, block) if is_cut else None, *optional(dfinal, parts), None, None, ends,
        )  # fmt: skip
        _hand_over(x, relay, ends, backwards=True)

        sums = x.per_cell((SUMS.value,), torch.float32)
        # Where shared memory has room for two programs on a multiprocessor, so must the registers.
        options = {"maxnreg": 128} if width == 64 and x.b is None else {}
        launch(
            reverse_heads, segments, *map(_tokens, (x.q, x.k, x.v, do, updates)), _matrices(states, x.cells, width),
            *_squares(x, parts), _vectors(parts[2], GATES.value), *map(_tokens, out[:3]), sums, units,
            ends, *optional(dfinal, parts), *optional(out.dh0, parts), every, *x.sizes(), width, x.delta, tmem,
            *_layouts(width // 16, tmem, (size, width), (width, width), (size, size)), num_warps=width // 16,
            **options,
        )  # fmt: skip
        if out.dg is not None:
            launch(gate_gradients, x.cells, sums, parts[2], units, out.dg, out.db, *x.sizes()[1:5], width, num_warps=1)

    def _reverse_channels(
        self, x: Operands, decayed: Decayed, parts: Parts, do: Tensor, dfinal: Tensor | None, out: Gradients
    ) -> None:
        size, width, tmem, block = CHUNK.value, x.K, self._has_tmem(x), self._value_block(x, walks=2)
        states, dstates = x.per_cell((width, width)), x.per_cell((width, width))
        updates, dresidual = (x.v, out.dv) if x.b is None else (x.like(x.v), x.like(x.v))
        self._walk(
            walk_both_ways, x, decayed, parts, self._relay(x, parts), block, 2,
            None if x.b is None else _tokens(updates, block), _matrices(states, x.cells, width, block),
            _tokens(do, block), *optional(dfinal, parts),
            _tokens(dresidual, block), _matrices(dstates, x.cells, width, block), optional(out.dh0, parts)[0],
        )  # fmt: skip

        v, beta, dresidual_in, dv = None, None, None, None
        if x.b is not None:
            v, beta, dresidual_in, dv = _tokens(x.v), _vectors(parts[2], size), _tokens(dresidual), _tokens(out.dv)
        launch(
            chunk_gradients, min(x.cells, capacity(do.device)[0]), *map(_tokens, (x.q, x.k, x.g)), v, beta,
            _tokens(do), _tokens(updates), _matrices(states, x.cells, width), _matrices(dstates, x.cells, width),
            dresidual_in, *map(_tokens, (out.dq, out.dk, out.dg)), dv, parts[2], decayed.whole,
            x.b, x.w, out.db, out.dw, x.cells, *x.sizes(), width, x.delta, tmem,
            *_layouts(width // 16, tmem, (width, size), (size, size), (width, width))[:5], num_warps=width // 16,
        )  # fmt: skip

    def _walk(
        self, kernel: object, x: Operands, decayed: Decayed, parts: Parts, relay: Relay, block: int, walks: int,
        *own: object,
    ) -> None:  # fmt: skip
        """Launch either walk kernel. `own` are the arguments in which the two differ."""
        tmem, (scores, inverse) = self._has_tmem(x), _squares(x, parts)
        stages = 2 if x.decay == PER_CHANNEL.value else 3
        launch(
            kernel, walks * x.sequences * relay.legs * x.heads * x.V // block,
            _vectors(parts[2], GATES.value), _vectors(decayed.whole, x.K),
            *map(_tokens, (decayed.writers, decayed.readers, decayed.queries)), inverse, scores,
            _tokens(x.v, block), x.w, *optional(x.initial, parts), relay.handed, relay.legs, relay.every, *own,
            *x.sizes(decayed.group), x.K, block, x.decay, x.delta, stages, tmem,
            *_layouts(block // 16, tmem, (block, CHUNK.value), (block, x.K)), num_warps=block // 16,
        )  # fmt: skip

    def _has_tmem(self, x: Operands) -> bool:
        return capacity(x.q.device)[2] if self.tmem is None else self.tmem

    def _value_block(self, x: Operands, walks: int) -> int:
        """Return the value channels of one program. Half of 128 is quicker, if there are multiprocessors to spare."""
        if self._has_tmem(x):  # Its left factors take the shared memory that a wider block would need.
            return 64
        if x.bounds is not None:  # The longest sequence may outlast all the others.
            return 64
        return 64 if 2 * walks * x.sequences * x.heads <= capacity(x.q.device)[0] else x.V

    def _relay(self, x: Operands, parts: Parts) -> Relay:
        """Return the segments. They are legs if `saved_floats` has made room after the vectors."""
        processors, chunks = capacity(x.q.device)[0], -(-x.length // CHUNK.value)
        room, streams = parts[2][x.cells * VECTORS.value :], x.sequences * x.heads
        if room.numel():
            every = self.every or max(-(-chunks // (processors // streams)), isqrt(chunks))
            handed, transitions = room.chunk(2)
            return Relay(handed, -(-chunks // every), every, transitions.view(torch.bfloat16))
        if x.bounds is None:
            every = self.every or segment_length(streams, chunks, processors)
        else:
            every = self.every or packed_segment_length(x.cells, processors)
        return Relay(parts[2], 1, min(every, chunks), parts[2])


def _hand_over(x: Operands, relay: Relay, states: Tensor, backwards: bool) -> None:
    if relay.legs > 2:
        programs = x.sequences * x.heads * x.V // 16
        launch(hand_over, programs, states, relay.transitions, relay.legs, x.heads, x.K, 16, backwards, num_warps=4)


@cache
def _layouts(warps: int, tmem: bool, *accumulators: tuple[int, int]) -> tuple[object, ...]:
    return tuple(layout for shape in accumulators for layout in layouts_of(shape[0], shape[1], warps, tmem))


@cache
def _shared_layout(swizzle: int, bits: int, rank: int) -> object:
    return gl.NVMMASharedLayout(swizzle_byte_width=swizzle, element_bitwidth=bits, rank=rank)


def _vectors(x: Tensor | None, size: int) -> TensorDescriptor | None:
    return None if x is None else TensorDescriptor(x, [x.numel()], [1], [size], _shared_layout(0, 32, 1))


def _tokens(x: Tensor | None, block: int | None = None) -> TensorDescriptor | None:
    """Describe a [B, T, heads, width] tensor for `token_tile`, whose first coordinate steps WINDOW rows back."""
    if x is None:
        return None
    row, tile = x.shape[2] * x.shape[3], [1, 1, CHUNK.value, block or x.shape[3]]
    shape = [WINDOW.value + 1, x.shape[0] * x.shape[1] + 1, WINDOW.value, row]
    return TensorDescriptor(x, shape, [2**34 - row, row, row, 1], tile, _shared_layout(128, 8 * x.itemsize, 4))


def _matrices(x: Tensor, count: int, size: int, rows: int | None = None) -> TensorDescriptor:
    return TensorDescriptor(x, [count * size, size], [size, 1], [rows or size, size], _shared_layout(128, 16, 2))


def _squares(x: Operands, parts: Parts) -> list[TensorDescriptor | None]:
    """Describe scores and, under a delta rule, inverse."""
    return [None if square is None else _matrices(square, x.cells, CHUNK.value) for square in parts[:2]]
