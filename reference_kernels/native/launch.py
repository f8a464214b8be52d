"""Launches the native reverse pass, after the Triton scan that recomputes the states."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kgen_guard.reference_kernels.native.channels import reverse_channels
from kgen_guard.reference_kernels.native.heads import reverse_heads
from kgen_guard.reference_kernels.native.matrix import layouts_of
from kgen_guard.reference_kernels.native.sums import SUMS, gate_gradients
from kgen_guard.reference_kernels.native.units import in_units
from kgen_guard.reference_kernels.recurrence.operands import Operands
from kgen_guard.reference_kernels.recurrence.passes import Decayed, Gradients, Parts, finish_channels, optional, scan
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK, PER_CHANNEL
from kgen_guard.reference_kernels.recurrence.tuning import capacity

# What a chunk costs in the scan that cuts segments, as a share of what it costs in the fused kernel.
_CUTTING_COST = 0.2


@cache
def segment_length(streams: int, chunks: int, processors: int) -> int:
    """Chunks in a segment. With few sequences and heads, only segments can fill the chip."""

    def cost(every: int) -> float:
        cutting = 0 if every == chunks else _CUTTING_COST * chunks * -(-streams // processors)
        return -(-streams * -(-chunks // every) // processors) * (every + 1) + cutting

    return min({-(-chunks // segments) for segments in range(1, min(chunks, processors) + 1)}, key=cost)


def native_reverse(
    x: Operands, decayed: Decayed, parts: Parts, do: Tensor, dfinal: Tensor | None, out: Gradients,
    tmem: bool | None = None, every: int | None = None,
) -> None:  # fmt: skip
    """`tmem` chooses tcgen05 over wgmma, and `every` a segment's chunks. By default they suit the device."""
    tmem = torch.cuda.get_device_capability(do.device)[0] == 10 if tmem is None else tmem
    streams, chunks = x.sequences * x.heads, -(-x.length // CHUNK.value)
    every = min(every or segment_length(streams, chunks, capacity(do.device)[0]), chunks)
    programs, units = streams * -(-chunks // every), None
    if do.dtype == torch.float16:
        x, do, dfinal, units = in_units(x, do, dfinal)

    starts = None if every == chunks else do.new_empty(programs, x.V, x.K, dtype=torch.float32)
    states, updates = scan(x, decayed, parts, do, dfinal, starts, None, None, every)
    ends = (*optional(dfinal if starts is None else starts, parts), *optional(out.dh0, parts))
    scores, inverse, vectors = parts
    squares = [_matrices(t, x.cells, CHUNK.value) for t in (scores, scores if inverse is None else inverse)]
    constants = (x.K, int(x.b is not None), tmem, *_layouts(x.K, tmem))

    if x.decay == PER_CHANNEL.value:
        queries, readers, writers, whole = decayed[:4]
        dresidual = out.dv if x.b is None else torch.empty_like(do)
        products = vectors.new_empty(x.cells, 3 * CHUNK.value + 1, x.K)
        reverse_channels[(programs,)](
            *map(_tokens, (queries, writers if readers is None else readers, writers, do, updates)),
            _matrices(states, x.cells, x.K), *squares, _tokens(dresidual), whole, products, *ends,
            x.length, x.heads, every, *constants[:-2], num_warps=x.K // 16,
        )  # fmt: skip
        finish_channels(x, decayed, vectors, do, products, None, updates, dresidual, out)
        return
    sums = vectors.new_empty(x.cells, SUMS.value)
    reverse_heads[(programs,)](
        *map(_tokens, (x.q, x.k, x.v, do, updates)), _matrices(states, x.cells, x.K), *squares,
        *map(_tokens, (out.dq, out.dk, out.dv)), vectors, sums, units, *ends,
        x.scale, x.length, x.heads, x.group, every, *constants, num_warps=x.K // 16,
    )  # fmt: skip
    if out.dg is not None:
        gate_gradients[(x.cells,)](sums, vectors, units, out.dg, out.db, x.length, x.heads, x.K, num_warps=2)


@cache
def _layouts(width: int, tmem: bool) -> tuple[object, ...]:
    """Of the wide, state and square accumulators."""
    size = CHUNK.value
    shapes = ((size, width), (width, width), (size, size))
    return tuple(layout for shape in shapes for layout in layouts_of(*shape, width // 16, tmem))


@cache
def _swizzled(rank: int) -> object:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=rank)


def _tokens(x: Tensor) -> TensorDescriptor:
    batch, length, heads, width = x.shape
    row = heads * width
    return TensorDescriptor(x, [batch, length, row], [length * row, row, 1], [1, CHUNK.value, width], _swizzled(3))


def _matrices(x: Tensor, count: int, size: int) -> TensorDescriptor:
    return TensorDescriptor(x, [count * size, size], [size, 1], [size, size], _swizzled(2))
