"""The forward and backward passes of the whole family. The gates that are given choose the member."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kgen_guard.reference_kernels.recurrence.binaries import launch
from kgen_guard.reference_kernels.recurrence.channel_gradients import gradients_channels, gradients_values
from kgen_guard.reference_kernels.recurrence.head_gradients import gradients_heads
from kgen_guard.reference_kernels.recurrence.operands import (
    Operands,
    operands,
    padded,
    parts_of,
    saved_in,
    trimmed,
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


Reverse = Callable[[Operands, Decayed, Parts, Tensor, Tensor | None, Gradients], None]
"""A native pass in place of `_reverse`. It fills the gradients, given do and dfinal."""


def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None,
    scale: float | None, initial_state: Tensor | None, cu_seqlens: Tensor | None, want_final: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    """The outputs, the final state, and what `backward` need not compute again."""
    x = operands(q, k, v, g, b, w, scale, initial_state, cu_seqlens)
    saved = saved_in(x.q.dtype, x.cells, b, q.device)
    o, parts = x.like(x.v), parts_of(saved, x)
    final = v.new_empty(x.sequences, x.heads, x.K, x.V, dtype=torch.float32) if want_final else None
    with torch.cuda.device_of(q):
        decayed = _decayed(x)
        _prepare(x, decayed, parts)
        options = scan_options(x, walks=1)
        launch(
            scan_outputs, x.sequences * x.heads * x.V // options["BV"],
            *decayed[:4], *parts, x.v, x.w, *optional(x.initial, parts), o, *optional(final, parts),
            *x.sizes(decayed.group), x.K, x.V, x.decay, x.delta, **options,
        )  # fmt: skip
    if final is not None:
        final = trimmed(final, (x.sequences, x.heads, q.shape[3], v.shape[3]), torch.float32)
    return trimmed(o, v.shape, v.dtype), final, saved


def backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None, do: Tensor,
    scale: float | None, initial_state: Tensor | None, dht: Tensor | None,
    cu_seqlens: Tensor | None = None, saved: Tensor | None = None, reverse: Reverse | None = None,
) -> Gradients:  # fmt: skip
    """Each gradient has its input's shape and dtype. Without `saved`, that much of the forward is repeated."""
    x = operands(q, k, v, g, b, w, scale, initial_state, cu_seqlens, do, dht, native=reverse is not None)
    saved = saved if saved is not None and saved.dtype == x.q.dtype else None
    parts = parts_of(saved_in(x.q.dtype, x.cells, b, q.device) if saved is None else saved, x)
    dq, dk, dv = x.like(x.q), x.like(x.k), x.like(x.v)
    dg, db, dw = [None if t is None else x.like(t) for t in (x.g, x.b, x.w)]
    wide = Gradients(dq, dk, dv, dg, db, dw, None if x.initial is None else torch.empty_like(x.initial))
    with torch.cuda.device_of(q):
        decayed = _decayed(x)
        if saved is None:
            _prepare(x, decayed, parts)
        dfinal = None if dht is None else padded(dht, torch.float32, x.K, x.V)
        (reverse or _reverse)(x, decayed, parts, padded(do, x.v.dtype, x.V), dfinal, wide)
    if x.group > 1:
        dq, dk = (d.unflatten(2, (-1, x.group)).sum(3) for d in (dq, dk))
    dg, db, dw, dh0 = [
        None if d is None or t is None else trimmed(d, t.shape, t.dtype)
        for d, t in ((dg, g), (db, b), (dw, w), (wide.dh0, initial_state))
    ]
    dq, dk, dv = [trimmed(d, t.shape, t.dtype) for d, t in ((dq, q), (dk, k), (dv, v))]
    return Gradients(dq, dk, dv, dg, db, dw, dh0)


def optional(state: Tensor | None, parts: Parts) -> tuple[Tensor, int]:
    """An absent state is a masked access, not another compilation. Any fp32 pointer will do for it."""
    return (parts[2], 0) if state is None else (state, 1)


def scan(
    x: Operands, decayed: Decayed, parts: Parts, do: Tensor, dfinal: Tensor | None,
    dstates: Tensor | None, dresidual: Tensor | None, dinitial: Tensor | None, every: int = 1,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the states and updates. Given `dstates`, it walks backwards as well."""
    states = x.v.new_empty(x.cells, x.V, x.K)
    updates = x.v if x.b is None else torch.empty_like(x.v)
    walks = 1 if dstates is None else 2
    options = scan_options(x, walks)
    launch(
        scan_both_ways, walks * x.sequences * x.heads * x.V // options["BV"],
        *decayed[:4], *parts, x.v, x.w, *optional(x.initial, parts), states, updates,
        do, *optional(dfinal, parts), dstates, dresidual, optional(dinitial, parts)[0], every,
        *x.sizes(decayed.group), x.K, x.V, x.decay, x.delta, **options,
    )  # fmt: skip
    return states, updates


def _reverse(x: Operands, decayed: Decayed, parts: Parts, do: Tensor, dfinal: Tensor | None, out: Gradients) -> None:
    dstates = x.v.new_empty(x.cells, x.V, x.K)
    dresidual = out.dv if x.b is None else torch.empty_like(x.v)
    states, updates = scan(x, decayed, parts, do, dfinal, dstates, dresidual, out.dh0)
    if x.decay == PER_CHANNEL.value:
        finish_channels(x, decayed, parts[2], do, states, dstates, updates, dresidual, out)
        return
    launch(
        gradients_heads, x.cells,
        x.q, x.k, x.v, do, parts[2], states, dstates, updates, dresidual, *out[:5],
        *x.sizes(), x.K, x.V, x.decay, x.delta, **gradient_options(x),
    )  # fmt: skip


def finish_channels(
    x: Operands, decayed: Decayed, vectors: Tensor, do: Tensor, states: Tensor, dstates: Tensor | None,
    updates: Tensor, dresidual: Tensor, out: Gradients,
) -> None:  # fmt: skip
    size, options = CHUNK.value, gradient_options(x)
    blocks = x.K // options["BK"]
    dqk = do.new_empty(x.cells, size, size)
    pairs = dqk, None if x.b is None else torch.empty_like(dqk), vectors.new_empty(x.cells, size)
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
        out.db.copy_(shares.sum(3))


def _prepare(x: Operands, decayed: Decayed, parts: Parts) -> None:
    kernel, g = (prepare_heads, x.g) if decayed.running is None else (prepare_channels, decayed.running)
    launch(kernel, x.cells, x.q, x.k, g, x.b, *parts, *x.sizes(), x.K, x.decay, x.delta, **prepare_options(x))


def _decayed(x: Operands) -> Decayed:
    if x.g is None or x.decay != PER_CHANNEL.value:
        return Decayed(x.q, None, x.k, None, None, x.group)
    queries = torch.empty_like(x.g, dtype=x.q.dtype)
    readers, writers = None if x.b is None else torch.empty_like(queries), torch.empty_like(queries)
    exact = torch.float64 if x.q.dtype == torch.float32 else torch.float32
    running = x.g.new_empty(x.cells, CHUNK.value, x.K, dtype=exact)
    decayed, options = Decayed(queries, readers, writers, x.g.new_empty(x.cells, x.K), running, 1), decay_options(x)
    programs = x.cells * x.K // options["BK"]
    launch(apply_decays, programs, x.q, x.k, x.g, x.b, *decayed[:5], *x.sizes(), x.K, x.delta, **options)
    return decayed
