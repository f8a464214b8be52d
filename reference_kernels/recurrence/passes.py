"""The forward and backward passes of the whole family. The gates that are given choose the member."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kgen_guard.reference_kernels.recurrence.gradients import gradients_channels, gradients_heads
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
from kgen_guard.reference_kernels.recurrence.tiles import PER_CHANNEL
from kgen_guard.reference_kernels.recurrence.tuning import gradient_options, prepare_options, scan_options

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


Reverse = Callable[[Operands, Parts, Tensor, Tensor | None, Gradients], None]
"""A native pass in place of `_reverse`. It fills the gradients, given do and dfinal."""


def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None,
    scale: float | None, initial_state: Tensor | None, cu_seqlens: Tensor | None, want_final: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    """The outputs, the final state, and what `backward` need not compute again."""
    x = operands(q, k, v, g, b, w, scale, initial_state, cu_seqlens)
    saved = saved_in(x.q.dtype, x.cells, b, q.device)
    o, parts = x.per_token((x.V,), x.v.dtype), parts_of(saved, x)
    final = v.new_empty(x.sequences, x.heads, x.K, x.V, dtype=torch.float32) if want_final else None
    with torch.cuda.device_of(q):
        _prepare(x, parts)
        keyed, group = decayed_operands(x)
        options = scan_options(x, walks=1)
        scan_outputs[(x.sequences * x.heads * x.V // options["BV"],)](
            *keyed, *parts, x.v, x.w, *optional(x.initial, parts), o, *optional(final, parts),
            *x.sizes(group), x.K, x.V, x.decay, x.delta, **options,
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
    dq, dk, dv = (x.per_token(t.shape[3:], t.dtype) for t in (x.q, x.k, x.v))
    dg, db, dw = (None if t is None else x.per_token(t.shape[3:], t.dtype) for t in (x.g, x.b, x.w))
    wide = Gradients(dq, dk, dv, dg, db, dw, None if x.initial is None else torch.empty_like(x.initial))
    with torch.cuda.device_of(q):
        if saved is None:
            _prepare(x, parts)
        dfinal = None if dht is None else padded(dht, torch.float32, x.K, x.V)
        (reverse or _reverse)(x, parts, padded(do, x.v.dtype, x.V), dfinal, wide)
    if x.group > 1:
        dq, dk = (d.unflatten(2, (-1, x.group)).sum(3) for d in (dq, dk))
    dg, db, dw, dh0 = (
        None if d is None or t is None else trimmed(d, t.shape, t.dtype)
        for d, t in zip(wide[3:], (g, b, w, initial_state), strict=True)
    )
    dq, dk, dv = (trimmed(d, t.shape, t.dtype) for d, t in ((dq, q), (dk, k), (dv, v)))
    return Gradients(dq, dk, dv, dg, db, dw, dh0)


def optional(state: Tensor | None, parts: Parts) -> tuple[Tensor, int]:
    """An absent state is a masked access, not another compilation. Any fp32 pointer will do for it."""
    return (parts[2], 0) if state is None else (state, 1)


def scan(
    x: Operands, parts: Parts, keyed: tuple[Tensor | None, ...], group: int, do: Tensor, dfinal: Tensor | None,
    dstates: Tensor | None, dresidual: Tensor | None, dinitial: Tensor | None, every: int = 1,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the states and updates. Given `dstates`, it walks backwards as well."""
    states = x.v.new_empty(x.cells, x.V, x.K)
    updates = x.v if x.b is None else torch.empty_like(x.v)
    walks = 1 if dstates is None else 2
    options = scan_options(x, walks)
    scan_both_ways[(walks * x.sequences * x.heads * x.V // options["BV"],)](
        *keyed, *parts, x.v, x.w, *optional(x.initial, parts), states, updates,
        do, *optional(dfinal, parts), dstates, dresidual, optional(dinitial, parts)[0], every,
        *x.sizes(group), x.K, x.V, x.decay, x.delta, **options,
    )  # fmt: skip
    return states, updates


def _reverse(x: Operands, parts: Parts, do: Tensor, dfinal: Tensor | None, out: Gradients) -> None:
    dstates = x.v.new_empty(x.cells, x.V, x.K)
    dresidual = out.dv if x.b is None else torch.empty_like(x.v)
    states, updates = scan(x, parts, *decayed_operands(x), do, dfinal, dstates, dresidual, out.dh0)
    finish(x, parts[2], do, states, dstates, updates, dresidual, out)


def finish(
    x: Operands, vectors: Tensor, do: Tensor, states: Tensor, dstates: Tensor | None,
    updates: Tensor, dresidual: Tensor, out: Gradients,
) -> None:  # fmt: skip
    kernel = gradients_channels if x.decay == PER_CHANNEL.value else gradients_heads
    kernel[(x.cells,)](
        *x[:6], do, vectors, states, dstates, updates, dresidual, *out[:6],
        *x.sizes(), x.K, x.V, x.decay, x.delta, **gradient_options(x),
    )  # fmt: skip


def _prepare(x: Operands, parts: Parts) -> None:
    kernel = prepare_channels if x.decay == PER_CHANNEL.value else prepare_heads
    kernel[(x.cells,)](x.q, x.k, x.g, x.b, *parts, *x.sizes(), x.K, x.decay, x.delta, **prepare_options(x))


def decayed_operands(x: Operands) -> tuple[tuple[Tensor | None, ...], int]:
    """queries, readers, writers and whole for the scans, and how many value heads share each of them."""
    if x.decay != PER_CHANNEL.value:
        return (x.q, None, x.k, None), x.group
    assert x.g is not None
    queries, writers = (torch.empty_like(x.g, dtype=x.q.dtype) for _ in range(2))
    keyed = queries, None if x.b is None else torch.empty_like(queries), writers, x.g.new_empty(x.cells, x.K)
    block = 32 if x.q.dtype == torch.float32 else 64
    apply_decays[(x.cells * x.K // block,)](x.q, x.k, x.g, x.b, *keyed, *x.sizes(), x.K, x.delta, block)
    return keyed, 1
