"""The gated linear recurrences, token by token, in plain PyTorch.

Per sequence and head, with a state S of shape [K, V]:

    D_t = diag(exp g_t) S_{t-1}             the decayed state
    r_t = w_t v_t - D_t^T (b_t k_t)         the value, less what that state already holds for the key
    S_t = D_t + k_t r_t^T
    o_t = scale S_t^T q_t

q and k are [B, T, H, K], v and do are [B, T, H, V], states are [B, H, K, V]. The gates choose the member:

    g       None (no decay), [B, T, H] or [B, T, H, K]
    b, w    both None (no delta rule: b = 0 and w = 1); b [B, T, H] alone (beta, which serves as both);
            or b [B, T, H, K] and w [B, T, H, V]

Everything is computed in q's dtype and on its device, so float64 inputs make this an oracle.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]

# The backward holds about this many state elements at a time and recomputes the rest from checkpoints.
_SEGMENT_ELEMENTS = 1 << 20


class _Steps(NamedTuple):
    """For each token, D = decay S and then S = D + write (value - read D). Beta is a factor of `writes`."""

    decays: Tensor | None
    reads: Tensor | None
    writes: Tensor
    values: Tensor

    def within(self, tokens: slice) -> _Steps:
        decays, reads = (None if x is None else x[tokens] for x in (self.decays, self.reads))
        return _Steps(decays, reads, self.writes[tokens], self.values[tokens])

    def each(self) -> list[tuple[Tensor | None, Tensor | None, Tensor, Tensor]]:
        absent = [None] * len(self.values)
        decays, reads = (absent if x is None else x for x in (self.decays, self.reads))
        return list(zip(decays, reads, self.writes, self.values, strict=True))


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    b: Tensor | None,
    w: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the final state. Autograd can differentiate it."""
    _check_gates(k, v, g, b, w)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    queries, keys, values = (_rows(x, q.dtype) for x in (q, k, v))
    steps = _steps(keys, values, *(None if x is None else _rows(x, q.dtype) for x in (g, b, w)))
    state = _state(initial_state, q, v)
    outputs = []
    for query, (decay, read, write, value) in zip(queries * scale, steps.each(), strict=True):
        decayed = state if decay is None else state * decay
        state = torch.addcmul(decayed, write, value if read is None else value - torch.bmm(read, decayed))
        outputs.append(torch.bmm(query, state))
    return _like(torch.stack(outputs), v), state.unflatten(0, (q.shape[0], q.shape[2]))


@torch.no_grad()
def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    b: Tensor | None,
    w: Tensor | None,
    do: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    dht: Tensor | None = None,
) -> Gradients:
    """Return (dq, dk, dv, dg, db, dw, dh0) by the reverse recurrence. An absent input's gradient is None."""
    _check_gates(k, v, g, b, w)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    queries, keys, values, douts = (_rows(x, q.dtype) for x in (q, k, v, do))
    log_decays, bs, ws = (None if x is None else _rows(x, q.dtype) for x in (g, b, w))
    steps, douts = _steps(keys, values, log_decays, bs, ws), douts * scale
    state, dstate = _state(initial_state, q, v), _state(dht, q, v)

    length = q.shape[1]
    step = max(_SEGMENT_ELEMENTS // max(state.numel(), 1), math.isqrt(length))
    segments = [slice(start, start + step) for start in range(0, length, step)]
    checkpoints = [state]
    for s in segments[:-1]:
        checkpoints.append(_scan(checkpoints[-1], steps.within(s))[0])

    dq, dk, dv = (torch.empty_like(x) for x in (queries, keys, values))
    dg, db, dw = (q.new_empty(0) if x is None else torch.empty_like(x) for x in (log_decays, bs, ws))
    for s in reversed(segments):
        part = steps.within(s)
        _, decayed, residual = _scan(checkpoints.pop(), part)
        erases = None if bs is None else (bs[s] * keys[s]).mT
        dstate, dstates, dupdate = _reverse_scan(dstate, queries[s], keys[s], douts[s], part.decays, erases)
        dq[s] = douts[s] @ decayed.mT + (douts[s] @ residual.mT) * part.writes.mT
        if bs is None:
            dk[s], dv[s] = residual @ dstates.mT, dupdate
        elif ws is None:
            dv[s], db[s] = bs[s] * dupdate, dupdate @ residual.mT
            dk[s] = (bs[s] * residual) @ dstates.mT - dv[s] @ decayed.mT
        else:
            dread = -(dupdate @ decayed.mT)
            dk[s], db[s] = residual @ dstates.mT + bs[s] * dread, keys[s] * dread
            dv[s], dw[s] = ws[s] * dupdate, values[s] * dupdate
        if g is not None:
            if part.reads is not None:
                dstates.addcmul_(part.reads.mT, dv[s] if ws is None else dupdate, value=-1)
            dg[s] = dstates.mul_(decayed).sum((-2, -1) if g.ndim == 3 else -1, keepdim=True).mT

    dh0 = None if initial_state is None else dstate.view(initial_state.shape)
    of_g, of_b, of_w = (None if x is None else _like(dx, x) for dx, x in ((dg, g), (db, b), (dw, w)))
    return _like(dq, q), _like(dk, k), _like(dv, v), of_g, of_b, of_w, dh0


def _check_gates(k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None) -> None:
    of_g, of_b, of_w = (None if x is None else list(x.shape) for x in (g, b, w))
    per_head, per_key, per_value = list(k.shape[:3]), list(k.shape), list(v.shape)
    if of_g not in (None, per_head, per_key):
        raise ValueError(f"g must be None, {per_head} or {per_key}, not {of_g}")
    if (of_b, of_w) not in ((None, None), (per_head, None), (per_key, per_value)):
        raise ValueError(
            f"b and w must be both None, {per_head} and None, or {per_key} and {per_value}, not {of_b} and {of_w}"
        )


def _steps(keys: Tensor, values: Tensor, log_decays: Tensor | None, bs: Tensor | None, ws: Tensor | None) -> _Steps:
    decays = None if log_decays is None else log_decays.exp().mT
    if bs is None:
        return _Steps(decays, None, keys.mT, values)
    if ws is None:
        return _Steps(decays, keys, (bs * keys).mT, values)
    return _Steps(decays, bs * keys, keys.mT, ws * values)


def _scan(state: Tensor, steps: _Steps) -> tuple[Tensor, Tensor, Tensor]:
    """Advance over some tokens. Return the last state, and for each token D and value - read D."""
    all_decayed = state.new_empty(len(steps.values), *state.shape)
    steps = steps._replace(values=steps.values.clone())
    for (decay, read, write, residual), decayed in zip(steps.each(), all_decayed, strict=True):
        torch.mul(state, 1 if decay is None else decay, out=decayed)
        if read is not None:
            residual.sub_(torch.bmm(read, decayed))
        state = torch.addcmul(decayed, write, residual)
    return state, all_decayed, steps.values


def _reverse_scan(
    dstate: Tensor, queries: Tensor, keys: Tensor, douts: Tensor, decays: Tensor | None, erases: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Go back over some tokens. Return the gradient of the state before them, and dS_t and k_t^T dS_t."""
    dstates = dstate.new_empty(len(keys), *dstate.shape)
    dupdates = torch.empty_like(douts)
    each_decay, each_erase = ([None] * len(keys) if x is None else x for x in (decays, erases))
    tokens = zip(queries.mT, keys, douts, each_decay, each_erase, dstates, dupdates, strict=True)
    for query, key, dout, decay, erase, total, dupdate in reversed(list(tokens)):
        torch.addcmul(dstate, query, dout, out=total)
        torch.bmm(key, total, out=dupdate)
        dstate = total.clone() if erase is None else torch.addcmul(total, erase, dupdate, value=-1)
        if decay is not None:
            dstate.mul_(decay)
    return dstate, dstates, dupdates


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """View [B, T, H, D] as [T, B*H, 1, D]: a batch of row vectors for each token. A gate per head has D = 1."""
    batch, length, heads = x.shape[:3]
    return x.to(dtype).transpose(0, 1).reshape(length, batch * heads, 1, -1).contiguous()


def _like(rows: Tensor, x: Tensor) -> Tensor:
    """Undo `_rows`."""
    return rows.view(x.shape[1], x.shape[0], *x.shape[2:]).transpose(0, 1).contiguous()


def _state(state: Tensor | None, q: Tensor, v: Tensor) -> Tensor:
    shape = (q.shape[0] * q.shape[2], q.shape[3], v.shape[3])
    return q.new_zeros(shape) if state is None else state.to(q.dtype).reshape(shape).contiguous()
