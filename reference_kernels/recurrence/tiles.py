# mypy: disable-error-code="untyped-decorator"
"""What every kernel of the family shares: where a chunk lies, and how tiles are multiplied."""

from __future__ import annotations

import triton
import triton.language as tl

LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(1 << LEVELS.value)

# How a gate varies. DECAY says this of g, and DELTA of b and w.
ABSENT, PER_HEAD, PER_CHANNEL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

# Where each of a chunk's fp32 vectors starts. Per-channel decay has only BETA, and DEPTH in place of RUNNING.
RUNNING, FROM_START, TO_END, BETA, RUNNING_LOW, VECTORS = (tl.constexpr(row * CHUNK.value) for row in range(6))
DEPTH = RUNNING

LOG2_E = tl.constexpr(1.4426950408889634)
RUNTIME_SIZES = ["length", "sequences", "heads", "group"]


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor | None = None) -> tl.tensor:
    """acc + a b. An fp32 product is three TF32 products, which is as accurate as fp32."""
    return tl.dot(a, b, acc, input_precision="tf32x3" if a.dtype == tl.float32 else "tf32")


@triton.jit
def laid_out_like(x: tl.tensor, product: tl.tensor, count: tl.tensor) -> tl.tensor:
    """x, given a positive count. Triton converts it here, not right after its load, and keeps it in one layout."""
    return tl.where(count > 0, tl.where(count > -1, x, 0.0), product.to(x.dtype))


@triton.jit
def locate_sequence(
    bounds_ptr: tl.tensor | None, sequence: tl.tensor, length: tl.tensor, span: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a sequence's first token, its number of tokens and its first slot.

    Slots number the pieces of `span` tokens, such as chunks, of all sequences. Packed sequences are numbered
    without a table: each leaves room for one partial piece, so some slots are unused.
    """
    sequence = sequence.to(tl.int64)
    if bounds_ptr is None:
        start, count, slot = sequence * length, length, sequence * ((length - 1) // span + 1)
    else:
        start = tl.minimum(tl.maximum(tl.load(bounds_ptr + sequence), 0), length)
        count = (tl.minimum(tl.maximum(tl.load(bounds_ptr + sequence + 1), start), length) - start).to(tl.int32)
        start, slot = start.to(tl.int64), start.to(tl.int32) // span + sequence
    return start, count, slot


@triton.jit
def sequence_of(
    bounds_ptr: tl.tensor | None, slot: tl.tensor, length: tl.tensor, sequences: tl.tensor, span: tl.tensor
) -> tl.tensor:
    """Return the sequence that a slot belongs to."""
    if bounds_ptr is None:
        sequence = slot // ((length - 1) // span + 1)
    else:
        sequence, beyond = sequences * 0, sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = locate_sequence(bounds_ptr, middle, length, span)[2] <= slot
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    return sequence


@triton.jit
def locate_chunk(
    bounds_ptr: tl.tensor | None, slot: tl.tensor, length: tl.tensor, sequences: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return a chunk's first token, and how many tokens its sequence has from there on. An unused slot has none."""
    sequence = sequence_of(bounds_ptr, slot, length, sequences, CHUNK)
    start, count, first = locate_sequence(bounds_ptr, sequence, length, CHUNK)
    done = (slot - first).to(tl.int32) * CHUNK
    return start + done, tl.where(done < 0, 0, count - done)


@triton.jit
def rows_of(
    ptr: tl.tensor, token: tl.tensor, head: tl.tensor, heads: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Pointers to the first BLOCK channels of a chunk of one head, in a [tokens, heads, WIDTH] tensor."""
    inside = tl.arange(0, CHUNK)[:, None] * (heads * WIDTH) + tl.arange(0, BLOCK)[None, :]
    return ptr + (token * heads + head) * WIDTH + inside


@triton.jit
def columns_of(
    ptr: tl.tensor, token: tl.tensor, head: tl.tensor, heads: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The same, transposed. Triton prefetches such a load, but not one that is transposed afterwards."""
    inside = tl.arange(0, BLOCK)[:, None] + tl.arange(0, CHUNK)[None, :] * (heads * WIDTH)
    return ptr + (token * heads + head) * WIDTH + inside


@triton.jit
def square_of(ptr: tl.tensor, cell: tl.tensor) -> tl.tensor:
    """Pointers to a [CHUNK, CHUNK] matrix. A cell is one head of a slot."""
    rows = tl.arange(0, CHUNK)
    return ptr + cell * (CHUNK * CHUNK) + (rows[:, None] * CHUNK + rows[None, :])
