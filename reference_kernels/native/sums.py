# mypy: disable-error-code="untyped-decorator"
"""dg and dbeta, from the partial sums that the fused kernel leaves for each chunk."""

from __future__ import annotations

import triton
import triton.language as tl

from kgen_guard.reference_kernels.recurrence.tiles import BETA, CHUNK, FROM_START, VECTORS, locate_chunk

# Where each set of partial sums starts. COLUMNS has four for each token, and the others two.
BY_Q, BY_V, HELD, WRITES, OVERLAP, ROWS, PASSES, COLUMNS = (tl.constexpr(2 * CHUNK.value * at) for at in range(8))
SUMS = tl.constexpr(18 * CHUNK.value)
HEADS = tl.constexpr(8)
"""The heads of one program. Their gradients for a token fill a sector of memory."""


@triton.jit
def _halves(ptr: tl.tensor, LAG: tl.constexpr = 0) -> tl.tensor:
    """Return each token's sum, or that of the token LAG before it."""
    rows = tl.arange(0, CHUNK)[None, :] - LAG
    return tl.load(ptr + 2 * rows, rows >= 0, 0.0) + tl.load(ptr + 2 * rows + 1, rows >= 0, 0.0)


@triton.jit(do_not_specialize=["length", "sequences", "heads"])
def gate_gradients(
    sums_ptr: tl.tensor, vectors_ptr: tl.tensor, units_ptr: tl.tensor | None, dg_ptr: tl.tensor,
    dbeta_ptr: tl.tensor | None, bounds_ptr: tl.tensor | None, length: tl.tensor, sequences: tl.tensor,
    heads: tl.tensor, W: tl.constexpr,
) -> None:  # fmt: skip
    """Write dg and dbeta of one chunk, for HEADS heads."""
    blocks = (heads + HEADS - 1) // HEADS
    slot, wanted = tl.program_id(0) // blocks, tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS)[:, None]
    token, count = locate_chunk(bounds_ptr, slot, length, sequences)
    if count <= 0:
        return
    head, rows = tl.minimum(wanted, heads - 1), tl.arange(0, CHUNK)[None, :]
    cell = slot.to(tl.int64) * heads + head
    sums, vectors, unit = sums_ptr + cell * SUMS, vectors_ptr + cell * VECTORS, 1.0
    if units_ptr is not None:
        units = units_ptr + (token // length * heads + head) * 2
        unit = tl.load(units) * tl.load(units + 1)

    reads = _halves(sums + BY_Q) + _halves(sums + ROWS)
    for quarter in tl.static_range(4):
        reads -= tl.load(sums + COLUMNS + quarter * CHUNK + rows)
    if dbeta_ptr is not None:
        held = _halves(sums + HELD)
        reads -= tl.load(vectors + BETA + rows) * held
        dbeta = _halves(sums + BY_V) + _halves(sums + OVERLAP) - held
    passes = tl.sum(tl.load(sums + PASSES + tl.arange(0, W)[None, :]), 1)[:, None]
    dg = tl.cumsum(reads, 1, reverse=True) + tl.cumsum(_halves(sums + WRITES, 1), 1)
    dg += tl.load(vectors + FROM_START + CHUNK - 1) * passes
    gates, live = tl.trans((token + rows) * heads + wanted), tl.trans((rows < count) & (wanted < heads))
    tl.store(dg_ptr + gates, tl.trans(unit * dg), live)
    if dbeta_ptr is not None:
        tl.store(dbeta_ptr + gates, tl.trans(unit * dbeta), live)
