# mypy: disable-error-code="untyped-decorator"
"""dg and dbeta, from the partial sums that the fused kernel leaves for each chunk."""

from __future__ import annotations

import triton
import triton.language as tl

from kgen_guard.reference_kernels.recurrence.tiles import BETA, CHUNK, FROM_START, VECTORS, locate_chunk

# Where each set of partial sums starts. COLUMNS has four for each token, and the others two.
BY_Q, BY_V, HELD, WRITES, OVERLAP, ROWS, PASSES, COLUMNS = (tl.constexpr(2 * CHUNK.value * at) for at in range(8))
SUMS = tl.constexpr(18 * CHUNK.value)


@triton.jit
def _halves(ptr: tl.tensor, LAG: tl.constexpr = 0) -> tl.tensor:
    """Return each token's sum, or that of the token LAG before it."""
    rows = tl.arange(0, CHUNK) - LAG
    return tl.load(ptr + 2 * rows, rows >= 0, 0.0) + tl.load(ptr + 2 * rows + 1, rows >= 0, 0.0)


@triton.jit(do_not_specialize=["length", "sequences", "heads"])
def gate_gradients(
    sums_ptr: tl.tensor, vectors_ptr: tl.tensor, units_ptr: tl.tensor | None, dg_ptr: tl.tensor,
    dbeta_ptr: tl.tensor | None, bounds_ptr: tl.tensor | None, length: tl.tensor, sequences: tl.tensor,
    heads: tl.tensor, W: tl.constexpr,
) -> None:  # fmt: skip
    cell, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    token, count = locate_chunk(bounds_ptr, tl.program_id(0) // heads, length, sequences)
    if count <= 0:
        return
    rows, sums, vectors = tl.arange(0, CHUNK), sums_ptr + cell * SUMS, vectors_ptr + cell * VECTORS
    gates, unit = (token + rows) * heads + head, 1.0
    if units_ptr is not None:
        units_ptr += (token // length * heads + head) * 2
        unit = tl.load(units_ptr) * tl.load(units_ptr + 1)

    reads = _halves(sums + BY_Q) + _halves(sums + ROWS)
    for quarter in tl.static_range(4):
        reads -= tl.load(sums + COLUMNS + quarter * CHUNK + rows)
    if dbeta_ptr is not None:
        held = _halves(sums + HELD)
        reads -= tl.load(vectors + BETA + rows) * held
        dbeta = _halves(sums + BY_V) + _halves(sums + OVERLAP) - held
    dg = tl.cumsum(reads, 0, reverse=True) + tl.cumsum(_halves(sums + WRITES, 1), 0)
    dg += tl.load(vectors + FROM_START + CHUNK - 1) * tl.sum(tl.load(sums + PASSES + tl.arange(0, W)), 0)
    tl.store(dg_ptr + gates, unit * dg, rows < count)
    if dbeta_ptr is not None:
        tl.store(dbeta_ptr + gates, unit * dbeta, rows < count)
