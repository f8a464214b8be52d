"""Which implementation of the backward serves a call, and why."""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

BACKENDS = ("auto", "triton", "native")

# Below this many tokens times heads, describing the native kernel's tiles takes longer than it saves.
_LEAST_WORK = 1 << 16


class Choice(NamedTuple):
    backend: Literal["triton", "native"]
    reason: str


def choose_backend(
    q: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> Choice:
    """What the backward would use for such tensors. For GDN-2, give b as `beta`.

    Raises ValueError if `backend` is unknown, or is "native" and cannot serve them.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if backend == "triton":
        return Choice("triton", "it was asked for")
    obstacle = _obstacle(q, v, g, beta, cu_seqlens)
    if backend == "native":
        if obstacle:
            raise ValueError(f"backend='native' cannot serve this call: {obstacle}")
        return Choice("native", "it was asked for")
    if reason := obstacle or _drawback(q, v, g):
        return Choice("triton", reason)
    return Choice("native", "the fused kernel is the fastest for these inputs")


@cache
def _major(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def _obstacle(q: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, cu_seqlens: Tensor | None) -> str | None:
    if q.ndim != 4 or v.ndim != 4:
        return "q and v must have four axes"
    if q.dtype not in (torch.bfloat16, torch.float16):
        return f"the native kernel takes bfloat16 and float16, not {q.dtype}"
    if q.dtype == torch.float16 and (beta is None or g is None or g.ndim == 4):
        return "in float16 the native kernel takes only GDN, whose state and decays stay in range"
    if max(q.shape[3], v.shape[3]) > 128:
        return "the native kernel takes head sizes up to 128"
    if cu_seqlens is not None:
        return "the native kernel does not take packed sequences"
    if _major(q.device) not in (9, 10):
        return "the native kernel needs a GPU of compute capability 9 (Hopper) or 10 (Blackwell)"
    return None


def _drawback(q: Tensor, v: Tensor, g: Tensor | None) -> str | None:
    if g is not None and g.ndim == 4:
        return "the Triton kernels are faster where decay is per channel"
    if (q.shape[3] > 64) != (v.shape[3] > 64):
        return "the native kernel would pad K and V to one size"
    if v.shape[0] * v.shape[1] * v.shape[2] < _LEAST_WORK and q.dtype == torch.bfloat16:
        return "the Triton kernels launch sooner, and the problem is small"
    return None
