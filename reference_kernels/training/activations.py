"""Turns a layer's raw projections into the recurrence's gates, in fp32 and in plain PyTorch."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor


def log_decay(
    g: Tensor, activate: bool, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None = None
) -> Tensor:
    """`g` as it is, or its activation. It is [B, T, HV] or [B, T, HV, K]."""
    if not activate:
        if A_log is not None or dt_bias is not None:
            raise ValueError("A_log and dt_bias have no effect without use_gate_in_kernel=True")
        return g
    g = g.float()
    if dt_bias is not None:
        g = g + _parameter("dt_bias", dt_bias, tuple(g.shape[2:]))
    rate: Tensor | float = 1.0
    if A_log is not None:
        rate = _parameter("A_log", A_log, (g.shape[2], 1) if g.ndim == 4 else (g.shape[2],)).exp()
    if lower_bound is None:
        return F.softplus(g) * -rate
    if not -float("inf") < lower_bound < 0:
        raise ValueError(f"lower_bound is a log-decay and must be negative and finite, not {lower_bound}")
    return (g * rate).sigmoid() * lower_bound


def constant_decay(g_gamma: Tensor, v: Tensor) -> Tensor:
    """One log-decay for each head, repeated over the tokens."""
    return _parameter("g_gamma", g_gamma, (v.shape[2],)).expand(v.shape[:3])


def write_strength(beta: Tensor, activate: bool, allow_neg_eigval: bool) -> Tensor:
    if not activate:
        if allow_neg_eigval:
            raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel=True; or pass a beta in [0, 2]")
        return beta
    beta = beta.float().sigmoid()
    return 2 * beta if allow_neg_eigval else beta


def _parameter(name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    count = shape[0] * shape[-1] if len(shape) == 2 else shape[0]
    if x.numel() != count:
        raise ValueError(f"{name} must have {count} elements, not shape {list(x.shape)}")
    return x.float().reshape(shape)
