# mypy: disable-error-code="untyped-decorator"
"""Gives fp16 the range to stage a state.

The backward is linear in (v, initial_state) and in (do, dht). Each pair is divided by a power of two, its
unit, that brings its largest finite element in a sequence and head to between 1 and 2.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kgen_guard.reference_kernels.recurrence.operands import Operands
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK, locate_chunk, rows_of


@triton.jit
def _unit_of(x: tl.tensor) -> tl.tensor:
    """The bits of the power of two at or below the largest finite magnitude, as an integer."""
    exponents = x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7F800000
    return tl.max(tl.max(tl.where(exponents == 0x7F800000, 0, exponents), 1), 0)


@triton.jit(do_not_specialize=["has_state", "length", "heads"])
def _rescale(
    x_ptr: tl.tensor, state_ptr: tl.tensor, has_state: tl.tensor, units_ptr: tl.tensor,
    x_out: tl.tensor | None, state_out: tl.tensor | None, length: tl.tensor, heads: tl.tensor, W: tl.constexpr,
) -> None:  # fmt: skip
    """Finds the units, or given x_out applies them. A sequence's first chunk sees to its state."""
    head = tl.program_id(0) % heads
    token, count = locate_chunk(None, tl.program_id(0) // heads, length, None)
    stream, live = token // length * heads + head, tl.arange(0, CHUNK)[:, None] < count
    x = tl.load(rows_of(x_ptr, token, head, heads, W, W), live, 0.0)
    if x_out is None:
        tl.atomic_max(units_ptr + 2 * stream, _unit_of(x))
    else:
        inverse = 1.0 / tl.load(units_ptr + 2 * stream).to(tl.float32, bitcast=True)
        tl.store(rows_of(x_out, token, head, heads, W, W), inverse * x, live)
    if (count == length) & (has_state != 0):
        for first in range(0, W, CHUNK):
            state = tl.load(rows_of(state_ptr, stream * W + first, 0, 1, W, W))
            if x_out is None:
                tl.atomic_max(units_ptr + 2 * stream, _unit_of(state))
            else:
                tl.store(rows_of(state_out, stream * W + first, 0, 1, W, W), inverse * state)


def in_units(x: Operands, do: Tensor, dfinal: Tensor | None) -> tuple[Operands, Tensor, Tensor | None, Tensor]:
    """The rescaled operands, and the two units of each sequence and head."""
    smallest = (127 - 60) << 23  # 2^-60, so that the product of two units is a normal number.
    bits = torch.full((2 * x.sequences * x.heads,), smallest, dtype=torch.int32, device=do.device)
    units = bits.view(torch.float32)

    def rescaled(tokens: Tensor, state: Tensor | None, found: Tensor) -> tuple[Tensor, Tensor | None]:
        given = (units, 0) if state is None else (state, 1)
        new_tokens, new_state = torch.empty_like(tokens), None if state is None else torch.empty_like(state)
        for outputs in ((None, None), (new_tokens, units if new_state is None else new_state)):
            _rescale[(x.cells,)](tokens, *given, found, *outputs, x.length, x.heads, x.V)
        return new_tokens, new_state

    v, initial = rescaled(x.v, x.initial, bits)
    return x._replace(v=v, initial=initial), *rescaled(do, dfinal, bits[1:]), units
