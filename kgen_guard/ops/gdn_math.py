"""The gated delta rule, token by token, in plain PyTorch.

Per sequence and head, with a state S of shape [K, V]:

    D_t = exp(g_t) S_{t-1}              the decayed state
    r_t = v_t - D_t^T k_t               what that state gets wrong about v_t
    S_t = D_t + beta_t k_t r_t^T
    o_t = scale S_t^T q_t

q and k are [B, T, H, K], v and do are [B, T, H, V], g and beta are [B, T, H], states are [B, H, K, V].
Everything is computed in q's dtype and on its device, so float64 inputs make this an oracle.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

# The backward holds about this many state elements at a time and recomputes the rest from checkpoints.
_SEGMENT_ELEMENTS = 1 << 20


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the final state. Autograd can differentiate it."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    queries, keys, values, log_decay, betas = (_rows(x, q.dtype) for x in (q, k, v, g, beta))
    state = _state(initial_state, q, v)
    outputs = []
    for query, key, value, decay, write in zip(
        queries * scale, keys, values, log_decay.exp(), (betas * keys).mT, strict=True
    ):
        decayed = state * decay
        state = torch.addcmul(decayed, write, value - torch.bmm(key, decayed))
        outputs.append(torch.bmm(query, state))
    return _like(torch.stack(outputs), v), state.unflatten(0, (q.shape[0], q.shape[2]))


@torch.no_grad()
def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    do: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    dht: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Return (dq, dk, dv, dg, dbeta, dh0) by the reverse recurrence; dh0 is None without an initial state."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    queries, keys, values, log_decay, betas, douts = (_rows(x, q.dtype) for x in (q, k, v, g, beta, do))
    decays, writes, douts = log_decay.exp(), betas * keys, douts * scale
    state, dstate = _state(initial_state, q, v), _state(dht, q, v)

    length = q.shape[1]
    step = max(_SEGMENT_ELEMENTS // max(state.numel(), 1), math.isqrt(length))
    segments = [slice(start, start + step) for start in range(0, length, step)]
    checkpoints = [state]
    for s in segments[:-1]:
        checkpoints.append(_scan(checkpoints[-1], keys[s], values[s], decays[s], writes[s])[0])

    dq, dk, dv, dg, dbeta = (torch.empty_like(x) for x in (queries, keys, values, decays, betas))
    for s in reversed(segments):
        _, decayed, residual = _scan(checkpoints.pop(), keys[s], values[s], decays[s], writes[s])
        dstate, dstates, dupdate = _reverse_scan(dstate, queries[s], keys[s], douts[s], decays[s], writes[s])
        dv[s] = betas[s] * dupdate
        dbeta[s] = dupdate @ residual.mT
        dq[s] = douts[s] @ decayed.mT + (douts[s] @ residual.mT) * writes[s]
        dk[s] = (betas[s] * residual) @ dstates.mT - dv[s] @ decayed.mT
        dg[s] = dstates.addcmul_(keys[s].mT, dv[s], value=-1).mul_(decayed).sum((-2, -1), keepdim=True)

    dh0 = None if initial_state is None else dstate.view(initial_state.shape)
    return _like(dq, q), _like(dk, k), _like(dv, v), _like(dg, g), _like(dbeta, beta), dh0


def _scan(state: Tensor, keys: Tensor, values: Tensor, decays: Tensor, writes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Advance over some tokens. Return the last state, and D_t and r_t for each token."""
    all_decayed = state.new_empty(len(keys), *state.shape)
    residuals = values.clone()
    for key, decay, write, decayed, residual in zip(keys, decays, writes.mT, all_decayed, residuals, strict=True):
        torch.mul(state, decay, out=decayed)
        state = torch.addcmul(decayed, write, residual.sub_(torch.bmm(key, decayed)))
    return state, all_decayed, residuals


def _reverse_scan(
    dstate: Tensor, queries: Tensor, keys: Tensor, douts: Tensor, decays: Tensor, writes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Go back over some tokens. Return the gradient of the state before them, and dS_t and k_t^T dS_t."""
    dstates = dstate.new_empty(len(keys), *dstate.shape)
    dupdates = torch.empty_like(douts)
    tokens = zip(queries.mT, keys, douts, decays, writes.mT, dstates, dupdates, strict=True)
    for query, key, dout, decay, write, total, dupdate in reversed(list(tokens)):
        torch.addcmul(dstate, query, dout, out=total)
        torch.bmm(key, total, out=dupdate)
        dstate = torch.addcmul(total, write, dupdate, value=-1).mul_(decay)
    return dstate, dstates, dupdates


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """[B, T, H, D] as [T, B*H, 1, D]: a batch of row vectors for each token. A gate has D = 1."""
    batch, length, heads = x.shape[:3]
    return x.to(dtype).transpose(0, 1).reshape(length, batch * heads, 1, -1).contiguous()


def _like(rows: Tensor, x: Tensor) -> Tensor:
    """The inverse of `_rows`."""
    return rows.view(x.shape[1], x.shape[0], *x.shape[2:]).transpose(0, 1).contiguous()


def _state(state: Tensor | None, q: Tensor, v: Tensor) -> Tensor:
    shape = (q.shape[0] * q.shape[2], q.shape[3], v.shape[3])
    return q.new_zeros(shape) if state is None else state.to(q.dtype).reshape(shape).contiguous()
