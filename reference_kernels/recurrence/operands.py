"""Checks a call's tensors, and brings them into the few forms for which the kernels are compiled."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen_guard.reference_kernels.recurrence.binaries import allocate
from kgen_guard.reference_kernels.recurrence.tiles import ABSENT, CHUNK, PER_CHANNEL, PER_HEAD, VECTORS

MAX_HEAD_SIZE = 256
MAX_HEADS = 2**16
MAX_LENGTH = 2**30


class Operands(NamedTuple):
    """Contiguous and aligned, in the working dtype, with K and V filled up to 64, 128 or 256."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    b: Tensor | None
    w: Tensor | None
    initial: Tensor | None
    scale: float
    bounds: Tensor | None
    length: int
    sequences: int
    heads: int
    group: int
    """Value heads for each key head."""
    K: int
    V: int
    decay: int
    delta: int
    cells: int
    """Slots times heads."""

    def sizes(self, group: int | None = None) -> tuple[Any, ...]:
        """The run of arguments that every kernel takes."""
        return self.scale, self.bounds, self.length, self.sequences, self.heads, group or self.group

    def per_token(self, width: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate a buffer for each token and value head."""
        return allocate((*self.v.shape[:3], *width), dtype, self.v.device)

    def like(self, operand: Tensor) -> Tensor:
        """Allocate a buffer for each token and value head, with the operand's width and dtype."""
        return self.per_token(operand.shape[3:], operand.dtype)

    def per_cell(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """Allocate a buffer for each chunk and value head, by default in the working dtype."""
        return allocate((self.cells, *shape), dtype or self.v.dtype, self.v.device)

    def empty_states(self) -> Tensor:
        return allocate((self.sequences, self.heads, self.K, self.V), torch.float32, self.v.device)


def operands(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None,
    scale: float | None, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    do: Tensor | None = None, dht: Tensor | None = None, native: bool = False,
) -> Operands:  # fmt: skip
    """The native kernels take one width for K and V, and fp16 as it is."""
    decay, delta = variation(g), variation(b)
    _check(q, k, v, g, b, w, initial_state, cu_seqlens, do, dht)
    (batch, length, heads, value_size), key_size = v.shape, q.shape[3]
    K, V, work = width_of(key_size), width_of(value_size), work_dtype(q, b)
    if native:
        K, V, work = max(K, V), max(K, V), q.dtype

    def gate(x: Tensor | None, width: int) -> Tensor | None:
        dtype = work if x is not None and x.dtype == work else torch.float32
        return None if x is None else padded(x, dtype, *(width,) * (x.ndim - 3))

    return Operands(
        padded(q, work, K), padded(k, work, K), padded(v, work, V), gate(g, K), gate(b, K), gate(w, V),
        None if initial_state is None else padded(initial_state, torch.float32, K, V),
        key_size**-0.5 if scale is None else float(scale),
        None if cu_seqlens is None else padded(cu_seqlens, cu_seqlens.dtype),
        length, batch if cu_seqlens is None else len(cu_seqlens) - 1, heads, heads // q.shape[2], K, V,
        decay, delta, count_cells(v, cu_seqlens),
    )  # fmt: skip


def variation(gate: Tensor | None) -> int:
    return int((ABSENT if gate is None else PER_CHANNEL if gate.ndim == 4 else PER_HEAD).value)


def width_of(size: int) -> int:
    return 64 if size <= 64 else 128 if size <= 128 else MAX_HEAD_SIZE


def work_dtype(q: Tensor, b: Tensor | None) -> torch.dtype:
    """fp16 lacks the range to stage a state."""
    return torch.bfloat16 if q.dtype == torch.bfloat16 and not has_short_keys(q, b) else torch.float32


def has_short_keys(q: Tensor, b: Tensor | None) -> bool:
    """Such keys overlap so much that the delta rule magnifies bf16's rounding past 5e-3."""
    return b is not None and q.shape[3] < (64 if b.ndim == 4 else 33)


def count_cells(v: Tensor, cu_seqlens: Tensor | None, chunks: int = 1) -> int:
    """Return the slots for pieces of so many chunks, times the heads. `locate_sequence` numbers the slots."""
    batch, length, heads, _ = v.shape
    span: int = chunks * CHUNK.value
    if cu_seqlens is None:
        return batch * ((length + span - 1) // span) * heads
    return (length // span + cu_seqlens.shape[0] - 1) * heads


def saved_in(work: torch.dtype, v: Tensor, b: Tensor | None, cu_seqlens: Tensor | None, floats: int) -> Tensor:
    """Allocate what the forward pass leaves to the backward: scores, inverse, vectors, and so many more floats."""
    each = (1 if b is None else 2) * CHUNK.value**2 + VECTORS.value * 4 // work.itemsize
    return allocate((count_cells(v, cu_seqlens) * each + floats * 4 // work.itemsize,), work, v.device)


def parts_of(saved: Tensor, x: Operands) -> tuple[Tensor, Tensor | None, Tensor]:
    square = x.cells * CHUNK.value**2
    if x.b is None:
        return saved, None, saved[square:].view(torch.float32)
    return saved, saved[square:], saved[2 * square :].view(torch.float32)


def padded(x: Tensor, dtype: torch.dtype, *widths: int) -> Tensor:
    """`x` contiguous, 16-byte aligned and in `dtype`, its last axes filled up to `widths` with zeros."""
    shape = (*x.shape[: x.ndim - len(widths)], *widths)
    if x.shape == shape and x.dtype == dtype and x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    result = x.new_empty(shape, dtype=dtype) if x.shape == shape else x.new_zeros(shape, dtype=dtype)
    result[tuple(slice(size) for size in x.shape)].copy_(x.detach())
    return result


def trimmed(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The inverse of `padded`."""
    if x.shape != shape:
        x = x[tuple(slice(size) for size in shape)]
        return x.to(dtype, memory_format=torch.contiguous_format, copy=True)
    return x if x.dtype == dtype else x.to(dtype)


def _check(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None,
    initial_state: Tensor | None, cu_seqlens: Tensor | None, do: Tensor | None, dht: Tensor | None,
) -> None:  # fmt: skip
    for name, tensor in (("q", q), ("v", v)):
        if tensor.ndim != 4 or tensor.numel() == 0:
            raise ValueError(f"{name} must have four non-empty axes, not shape {list(tensor.shape)}")
    if q.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"q must be float32, float16 or bfloat16, not {q.dtype}")
    (sequences, length, key_heads, key_size), (heads, value_size) = q.shape, v.shape[2:]
    if max(key_size, value_size) > MAX_HEAD_SIZE:
        raise ValueError(f"K and V must be at most {MAX_HEAD_SIZE}, not {key_size} and {value_size}")
    if heads > MAX_HEADS or length > MAX_LENGTH:
        raise ValueError(f"H and T must be at most {MAX_HEADS:,} and {MAX_LENGTH:,}, not {heads:,} and {length:,}")
    if heads % key_heads:
        raise ValueError(f"v's {heads} heads must be a multiple of q's {key_heads}")
    if b is not None and (g is None or b.ndim > g.ndim):
        raise ValueError("beta needs a decay g, and b and w need one for each channel")
    if (w is not None) != (b is not None and b.ndim == 4):
        raise ValueError("a gate for each channel needs both b and w, and beta has three axes")
    tokens = (sequences, length, heads)
    if cu_seqlens is not None:
        if cu_seqlens.ndim != 1 or len(cu_seqlens) < 2 or cu_seqlens.dtype not in (torch.int32, torch.int64):
            raise ValueError("cu_seqlens must be a vector of at least two int32 or int64 offsets")
        if sequences != 1 or cu_seqlens.device != q.device:
            raise ValueError(f"cu_seqlens needs a batch of 1, and must be on {q.device} like q")
        sequences = len(cu_seqlens) - 1
    keys, values, state = (*tokens, key_size), (*tokens, value_size), (sequences, heads, key_size, value_size)
    own, wide, either = (q.dtype,), (torch.float32,), (q.dtype, torch.float32)
    for name, x, shape, dtypes in (
        ("k", k, q.shape, own),
        ("v", v, values, own),
        ("g", g, keys if g is not None and g.ndim == 4 else tokens, wide),
        ("beta", b, tokens, either) if w is None else ("b", b, keys, either),
        ("w", w, values, either),
        ("do", do, values, own),
        ("initial_state", initial_state, state, wide),
        ("dht", dht, state, wide),
    ):
        if x is None:
            continue
        if x.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(x.shape)}")
        if x.dtype not in dtypes:
            raise ValueError(f"{name} must be {' or '.join(map(str, dict.fromkeys(dtypes)))}, not {x.dtype}")
        if x.device != q.device:
            raise ValueError(f"{name} must be on {q.device} like q, not on {x.device}")
