"""The inputs that the native kernels take. Imports no Gluon."""

from __future__ import annotations

import torch
from torch import Tensor

WIDTHS = (64, 128)


def served_dtypes(g: Tensor | None, beta: Tensor | None) -> tuple[torch.dtype, ...]:
    is_gdn = beta is not None and g is not None and g.ndim != 4
    return (torch.bfloat16, torch.float16) if is_gdn else (torch.bfloat16,)


def out_of_scope(q: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None) -> str | None:
    """Why no native kernel takes such tensors on any device, if none does."""
    if q.ndim != 4 or v.ndim != 4:
        return "q and v must have four axes"
    if q.dtype not in (torch.bfloat16, torch.float16):
        return f"the native kernel takes bfloat16 and float16, not {q.dtype}"
    if q.dtype not in served_dtypes(g, beta):
        return "in float16 the native kernel takes only GDN, whose state and decays stay in range"
    if max(q.shape[3], v.shape[3]) > WIDTHS[-1]:
        return f"the native kernel takes head sizes up to {WIDTHS[-1]}"
    return None
