"""Launches the native reverse pass."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia import hopper as host

from kgen_guard.reference_kernels.native.channels import reverse_channels
from kgen_guard.reference_kernels.native.heads import reverse_heads
from kgen_guard.reference_kernels.native.matrix import layouts_of
from kgen_guard.reference_kernels.native.staging import GATES
from kgen_guard.reference_kernels.native.sums import SUMS, gate_gradients
from kgen_guard.reference_kernels.native.units import in_units
from kgen_guard.reference_kernels.native.walks import walk_heads
from kgen_guard.reference_kernels.recurrence.binaries import launch
from kgen_guard.reference_kernels.recurrence.operands import Operands
from kgen_guard.reference_kernels.recurrence.passes import Decayed, Gradients, Parts, finish_channels, optional, scan
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK, PER_CHANNEL
from kgen_guard.reference_kernels.recurrence.tuning import capacity

# What a chunk costs in the scan that cuts segments, as a share of what it costs in the fused kernel.
_CUTTING_COST = 0.2


class _Plan(NamedTuple):
    tmem: bool
    every: int
    programs: int
    starts: Tensor | None
    """Each segment's dstate, if sequences are cut."""


class TensorDescriptor(host.TensorDescriptor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        """Checks nothing: operands are aligned and contiguous already, and a call describes sixteen of them."""
        self.dtype = self.base.dtype


@cache
def segment_length(streams: int, chunks: int, processors: int) -> int:
    """Chunks in a segment. With few sequences and heads, only segments can fill the chip."""

    def cost(every: int) -> float:
        cutting = 0 if every == chunks else _CUTTING_COST * chunks * (-(-4 * streams // processors) - 0.5)
        return -(-streams * -(-chunks // every) // processors) * (every + 1) + cutting

    return min({-(-chunks // segments) for segments in range(1, min(chunks, processors) + 1)}, key=cost)


def native_reverse(
    x: Operands, decayed: Decayed, parts: Parts, do: Tensor, dfinal: Tensor | None, out: Gradients,
    tmem: bool | None = None, every: int | None = None,
) -> None:  # fmt: skip
    """`tmem` chooses tcgen05 over wgmma, and `every` a segment's chunks. By default they suit the device."""
    if do.is_cuda:
        # Describing a tile needs a current CUDA context, which a new thread such as autograd's gets from these.
        torch.cuda.set_device(do.device)
        torch.cuda.is_current_stream_capturing()
    processors, _, has_tmem = capacity(do.device)
    streams, chunks = x.sequences * x.heads, -(-x.length // CHUNK.value)
    every = min(every or segment_length(streams, chunks, processors), chunks)
    programs = streams * -(-chunks // every)
    starts = None if every == chunks else do.new_empty(programs, x.V, x.K, dtype=torch.float32)
    plan = _Plan(has_tmem if tmem is None else tmem, every, programs, starts)
    if x.decay == PER_CHANNEL.value:
        _channels(x, decayed, parts, do, dfinal, out, plan)
    else:
        _heads(x, parts, do, dfinal, out, plan)


def _heads(x: Operands, parts: Parts, do: Tensor, dfinal: Tensor | None, out: Gradients, plan: _Plan) -> None:
    units, vectors, size, width = None, parts[2], CHUNK.value, x.K
    if do.dtype == torch.float16:
        x, do, dfinal, units = in_units(x, do, dfinal)
    states, updates = do.new_empty(x.cells, width, width), x.v if x.b is None else torch.empty_like(do)
    q, k, squares, delta = _tokens(x.q), _tokens(x.k), _squares(x, parts), int(x.b is not None)
    gates = TensorDescriptor(vectors, [len(vectors)], [1], [GATES.value], _plain())

    streams, split = x.sequences * x.heads, plan.starts is not None
    block = size if split or 2 * streams <= capacity(do.device)[0] else width
    launch(
        walk_heads, (1 + split) * streams * width // block,
        q if split else None, k, _tokens(x.v, block), _tokens(do, block) if split else None, *squares,
        _matrices(states, x.cells, width, block), _tokens(updates, block), gates, plan.starts,
        *optional(x.initial, parts), *optional(dfinal, parts), x.scale, streams, x.length, x.heads, x.group, plan.every,
        width, block, delta, plan.tmem, *_layouts(block // 16, plan.tmem, (size, block), (block, width)),
        num_warps=block // 16,
    )  # fmt: skip

    sums = vectors.new_empty(x.cells, SUMS.value)
    launch(
        reverse_heads, plan.programs, q, k,
        *map(_tokens, (x.v, do, updates)), _matrices(states, x.cells, width), *squares,
        *map(_tokens, (out.dq, out.dk, out.dv)), vectors, sums, units,
        *optional(plan.starts if split else dfinal, parts), *optional(out.dh0, parts),
        x.scale, x.length, x.heads, x.group, plan.every, width, delta, plan.tmem,
        *_layouts(width // 16, plan.tmem, (size, width), (width, width), (size, size)), num_warps=width // 16,
    )  # fmt: skip
    if out.dg is not None:
        launch(gate_gradients, x.cells, sums, vectors, units, out.dg, out.db, x.length, x.heads, width, num_warps=2)


def _channels(
    x: Operands, decayed: Decayed, parts: Parts, do: Tensor, dfinal: Tensor | None, out: Gradients, plan: _Plan
) -> None:
    if do.dtype != torch.bfloat16:
        raise ValueError("decay for each channel needs the range of bfloat16")
    states, updates = scan(x, decayed, parts, do, dfinal, plan.starts, None, None, plan.every)
    queries, readers, writers, whole = decayed[:4]
    dresidual, size, width = out.dv if x.b is None else torch.empty_like(do), CHUNK.value, x.K
    products = parts[2].new_empty(x.cells, 3 * size + 1, width)
    launch(
        reverse_channels, plan.programs,
        *map(_tokens, (queries, writers if readers is None else readers, writers, do, updates)),
        _matrices(states, x.cells, width), *_squares(x, parts), _tokens(dresidual), whole, products,
        *optional(dfinal if plan.starts is None else plan.starts, parts), *optional(out.dh0, parts),
        x.length, x.heads, plan.every, width, int(x.b is not None), plan.tmem,
        *_layouts(width // 16, plan.tmem, (size, width), (width, width)), num_warps=width // 16,
    )  # fmt: skip
    finish_channels(x, decayed, parts[2], do, products, None, updates, dresidual, out)


@cache
def _layouts(warps: int, tmem: bool, *accumulators: tuple[int, int]) -> tuple[object, ...]:
    return tuple(layout for shape in accumulators for layout in layouts_of(shape[0], shape[1], warps, tmem))


@cache
def _plain() -> object:
    return gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)


@cache
def _swizzled(rank: int) -> object:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=rank)


def _tokens(x: Tensor, block: int | None = None) -> TensorDescriptor:
    batch, length, heads, width = x.shape
    row, tile = heads * width, [1, CHUNK.value, block or width]
    return TensorDescriptor(x, [batch, length, row], [length * row, row, 1], tile, _swizzled(3))


def _matrices(x: Tensor, count: int, size: int, rows: int | None = None) -> TensorDescriptor:
    return TensorDescriptor(x, [count * size, size], [size, 1], [rows or size, size], _swizzled(2))


def _squares(x: Operands, parts: Parts) -> list[TensorDescriptor]:
    """scores and inverse. Without a delta rule, the second is never read."""
    return [_matrices(parts[0] if square is None else square, x.cells, CHUNK.value) for square in parts[:2]]
