# mypy: disable-error-code="untyped-decorator"
"""The decay of each channel between two tokens of a chunk, with every sum of log-decays taken as a matrix product.

A level has blocks of CHUNK >> level tokens, whose first halves end in their pivots. A crossing level takes the pairs
on two sides of a pivot, where neither factor of the decay exceeds 1. The last level takes all pairs inside its blocks.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kgen_guard.reference_kernels.recurrence.decays import floored
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK, LEVELS, LOG2_E

REACH = gl.constexpr(58.0)
"""The largest base-2 exponent of a factor. Eight tokens at a log-decay of -5 stay below it."""


@gluon.jit
def exponents(g: gl.tensor) -> gl.tensor:
    """Return log-decays in base 2."""
    return floored(g) * LOG2_E


@gluon.jit
def narrowed(x: gl.tensor) -> gl.tensor:
    """Round to bf16 in pairs. Where the result is widened again, `.to` rounds singly, at an eighth of the rate."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, True, 2)


@gluon.jit
def split(x: gl.tensor) -> gl.tuple:
    """Return two bf16 tensors whose sum is `x` to 16 bits."""
    high = narrowed(x)
    return high, (x - high.to(gl.float32)).to(gl.bfloat16)


@gluon.jit
def span_signs(token: gl.tensor, term: gl.tensor, level: gl.tensor) -> gl.tensor:
    """Return the weight of g_term in G_token - G_pivot: 1, 0 or -1."""
    size = CHUNK >> level
    pivot = (token & -size) + (size >> 1) - 1
    return gl.where(term <= token, 1.0, 0.0) - gl.where(term <= pivot, 1.0, 0.0)


@gluon.jit
def pairs_of(i: gl.tensor, j: gl.tensor, level: gl.tensor, crossing: gl.tensor) -> gl.tensor:
    """Return which pairs a level takes, on both sides of the diagonal."""
    across = crossing.to(gl.int32)
    shift = LEVELS - level - across
    return (i >> shift) ^ across == j >> shift
