"""The forward and backward passes of the whole family. The gates that are given choose the member."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kgen_guard.reference_kernels.recurrence.binaries import allocate, launch
from kgen_guard.reference_kernels.recurrence.channel_gradients import gradients_channels, gradients_values
from kgen_guard.reference_kernels.recurrence.epilogues import BLOCK, clear_padding, sum_groups
from kgen_guard.reference_kernels.recurrence.head_gradients import gradients_heads
from kgen_guard.reference_kernels.recurrence.operands import (
    Operands,
    operands,
    padded,
    parts_of,
    saved_in,
    trimmed,
    work_dtype,
)
from kgen_guard.reference_kernels.recurrence.prepare import apply_decays, prepare_channels, prepare_heads
from kgen_guard.reference_kernels.recurrence.scans import scan_both_ways, scan_outputs
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK, PER_CHANNEL, PER_HEAD
from kgen_guard.reference_kernels.recurrence.tuning import (
    decay_options,
    gradient_options,
    prepare_options,
    scan_options,
    value_options,
)

_CLEARING_PROGRAMS = 256

Parts = tuple[Tensor, Tensor | None, Tensor]
"""scores, inverse and vectors."""


class Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dg: Tensor | None
    db: Tensor | None
    dw: Tensor | None
    dh0: Tensor | None


class Decayed(NamedTuple):
    """q and k as the scans take them. They are copies only where decay is per channel."""

    queries: Tensor
    readers: Tensor | None
    writers: Tensor
    whole: Tensor | None
    running: Tensor | None
    group: int


class Native(Protocol):
    """The native kernels, which can take the place of `prepare`, `_outputs` and `_reverse`."""

    def saved_floats(self, q: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, packed: bool) -> int: ...

    def prepare(self, x: Operands, parts: Parts, filled: bool) -> Decayed: ...

    def outputs(self, x: Operands, decayed: Decayed, parts: Parts, o: Tensor, final: Tensor | None) -> None: ...

    def reverse(
        self, x: Operands, decayed: Decayed, parts: Parts, do: Tensor, dfinal: Tensor | None, out: Gradients
    ) -> None: ...


def empty_saved(
    work: torch.dtype, q: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, cu_seqlens: Tensor | None,
    native: Native | None,
) -> Tensor:  # fmt: skip
    """Return an empty tensor like the last result of a `forward` that works in that dtype."""
    floats = native.saved_floats(q, v, g, b, cu_seqlens is not None) if native and work != torch.float32 else 0
    return saved_in(work, v, b, cu_seqlens, floats)


def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None,
    scale: float | None, initial_state: Tensor | None, cu_seqlens: Tensor | None, want_final: bool,
    native: Native | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    """Return the outputs, the final state, and what `backward` need not compute again.

    Only the Triton kernels run a forward pass that works in fp32.
    """
    if work_dtype(q, b) == torch.float32:
        native = None
    x = operands(q, k, v, g, b, w, scale, initial_state, cu_seqlens, native=native is not None)
    saved = empty_saved(x.q.dtype, q, v, g, b, cu_seqlens, native)
    o, final, parts = x.like(x.v), x.empty_states() if want_final else None, parts_of(saved, x)
    with torch.cuda.device_of(q):
        decayed = (native.prepare if native else prepare)(x, parts, False)
        (native.outputs if native else _outputs)(x, decayed, parts, o, final)
        _clear_padding(x, o)
    if final is not None:
        final = trimmed(final, (x.sequences, x.heads, q.shape[3], v.shape[3]), torch.float32)
    return trimmed(o, v.shape, v.dtype), final, saved


def backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None, do: Tensor,
    scale: float | None, initial_state: Tensor | None, dht: Tensor | None,
    cu_seqlens: Tensor | None = None, saved: Tensor | None = None, native: Native | None = None,
) -> Gradients:  # fmt: skip
    """Return gradients in their inputs' shapes and dtypes. Without `saved`, that much of the forward is repeated."""
    x = operands(q, k, v, g, b, w, scale, initial_state, cu_seqlens, do, dht, native=native is not None)
    saved = saved if saved is not None and saved.dtype == x.q.dtype else None
    parts = parts_of(empty_saved(x.q.dtype, q, v, g, b, cu_seqlens, native) if saved is None else saved, x)
    dq, dk, dv = x.like(x.q), x.like(x.k), x.like(x.v)
    dg, db, dw = [None if t is None else x.like(t) for t in (x.g, x.b, x.w)]
    wide = Gradients(dq, dk, dv, dg, db, dw, None if x.initial is None else x.empty_states())
    with torch.cuda.device_of(q):
        decayed = (native.prepare if native else prepare)(x, parts, saved is not None)
        dfinal = None if dht is None else padded(dht, torch.float32, x.K, x.V)
        (native.reverse if native else _reverse)(x, decayed, parts, padded(do, x.v.dtype, x.V), dfinal, wide)
        if x.group > 1:
            dq, dk = (_sum_groups(d, allocate(x.q.shape, d.dtype, d.device), x.K) for d in (dq, dk))
        _clear_padding(x, dq, dk, dv, dg, db, dw)
    dg, db, dw, dh0 = [
        None if d is None or t is None else trimmed(d, t.shape, t.dtype)
        for d, t in ((dg, g), (db, b), (dw, w), (wide.dh0, initial_state))
    ]
    dq, dk, dv = [trimmed(d, t.shape, t.dtype) for d, t in ((dq, q), (dk, k), (dv, v))]
    return Gradients(dq, dk, dv, dg, db, dw, dh0)


def optional(state: Tensor | None, parts: Parts) -> tuple[Tensor, int]:
    """Return a pointer and a flag, so that an absent state is a masked access and not another compilation."""
    return (parts[2], 0) if state is None else (state, 1)


def prepare(x: Operands, parts: Parts, filled: bool) -> Decayed:
    """Fill `parts` unless they are filled already, and return q and k as the scans take them."""
    if x.decay == PER_CHANNEL.value:
        exact = torch.float64 if x.q.dtype == torch.float32 else torch.float32
        decayed = with_decays(x, empty_decayed(x)._replace(running=x.per_cell((CHUNK.value, x.K), exact)))
        kernel, g = prepare_channels, decayed.running
    else:
        decayed = Decayed(x.q, None, x.k, None, None, x.group)
        kernel, g = prepare_heads, x.g
    if not filled:
        launch(kernel, x.cells, x.q, x.k, g, x.b, *parts, *x.sizes(), x.K, x.decay, x.delta, **prepare_options(x))
    return decayed


def empty_decayed(x: Operands) -> Decayed:
    readers = None if x.b is None else x.like(x.k)
    return Decayed(x.like(x.q), readers, x.like(x.k), x.per_cell((x.K,), torch.float32), None, 1)


def with_decays(x: Operands, decayed: Decayed) -> Decayed:
    """Fill `decayed`, where decay is per channel, and return it."""
    options = decay_options(x)
    programs = x.cells * x.K // options["BK"]
    launch(apply_decays, programs, x.q, x.k, x.g, x.b, *decayed[:5], *x.sizes(), x.K, x.delta, **options)
    return decayed


def _outputs(x: Operands, decayed: Decayed, parts: Parts, o: Tensor, final: Tensor | None) -> None:
    options = scan_options(x, walks=1)
    launch(
        scan_outputs, x.sequences * x.heads * x.V // options["BV"],
        *decayed[:4], *parts, x.v, x.w, *optional(x.initial, parts), o, *optional(final, parts),
        *x.sizes(decayed.group), x.K, x.V, x.decay, x.delta, **options,
    )  # fmt: skip


def _reverse(x: Operands, decayed: Decayed, parts: Parts, do: Tensor, dfinal: Tensor | None, out: Gradients) -> None:
    states, dstates = x.per_cell((x.V, x.K)), x.per_cell((x.V, x.K))
    updates, dresidual = (x.v, out.dv) if x.b is None else (x.like(x.v), x.like(x.v))
    options = scan_options(x, walks=2)
    launch(
        scan_both_ways, 2 * x.sequences * x.heads * x.V // options["BV"],
        *decayed[:4], *parts, x.v, x.w, *optional(x.initial, parts), states, updates,
        do, *optional(dfinal, parts), dstates, dresidual, optional(out.dh0, parts)[0],
        *x.sizes(decayed.group), x.K, x.V, x.decay, x.delta, **options,
    )  # fmt: skip
    if x.decay == PER_CHANNEL.value:
        _channel_gradients(x, decayed, parts[2], do, states, dstates, updates, dresidual, out)
        return
    launch(
        gradients_heads, x.cells,
        x.q, x.k, x.v, do, parts[2], states, dstates, updates, dresidual, *out[:5],
        *x.sizes(), x.K, x.V, x.decay, x.delta, **gradient_options(x),
    )  # fmt: skip


def _channel_gradients(
    x: Operands, decayed: Decayed, vectors: Tensor, do: Tensor, states: Tensor, dstates: Tensor,
    updates: Tensor, dresidual: Tensor, out: Gradients,
) -> None:  # fmt: skip
    size, options = CHUNK.value, gradient_options(x)
    blocks = x.K // options["BK"]
    dkk = None if x.b is None else x.per_cell((size, size))
    pairs = x.per_cell((size, size)), dkk, x.per_cell((size,), torch.float32)
    shares = x.per_token((blocks + 1,), torch.float32) if x.delta == PER_HEAD.value else None
    launch(
        gradients_values, x.cells,
        x.v, x.w, do, vectors, updates, dresidual, out.dv, out.dw, shares, *pairs,
        *x.sizes(), x.V, x.delta, SHARES=blocks + 1, **value_options(x),
    )  # fmt: skip
    launch(
        gradients_channels, x.cells * blocks,
        x.q, x.k, x.b, decayed.running, do, vectors, states, dstates, updates, dresidual, *pairs,
        out.dq, out.dk, out.dg, out.db if shares is None else shares, *x.sizes(), x.K, x.V, x.delta, **options,
    )  # fmt: skip
    if shares is not None and out.db is not None:
        _sum_groups(shares, out.db, 1)


def _sum_groups(terms: Tensor, out: Tensor, width: int) -> Tensor:
    """Fill each row of `width` elements of `out` with the sum of its group of neighbouring rows of `terms`."""
    size = out.numel()
    launch(sum_groups, -(-size // BLOCK.value), terms, out, size // width, terms.numel() // size, width)
    return out


def _clear_padding(x: Operands, *results: Tensor | None) -> None:
    for result in results:
        if x.bounds is not None and result is not None:
            programs, width = min(-(-result.numel() // BLOCK.value), _CLEARING_PROGRAMS), math.prod(result.shape[3:])
            launch(clear_padding, programs, result, x.bounds, x.length, x.sequences, result.shape[2], width)
