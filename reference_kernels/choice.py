"""Chooses between the Triton kernels and the native ones."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Literal, NamedTuple

import torch
import triton
from torch import Tensor

from kgen_guard.reference_kernels import first_use_check
from kgen_guard.reference_kernels.native.scope import out_of_scope
from kgen_guard.reference_kernels.recurrence.operands import has_short_keys
from kgen_guard.reference_kernels.variants import Variant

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
    """Return the backend that a call with such tensors would use, and why. For GDN-2, give b as `beta`.

    On Blackwell, the first call that would choose a native variant waits for its check against the oracle.
    Raises ValueError if `backend` is unknown, or is "native" and cannot serve them.
    """
    check_backend(backend)
    if backend == "triton":
        return Choice("triton", "it was asked for")
    obstacle = _obstacle(q, v, g, beta, cu_seqlens)
    if backend == "native":
        if obstacle := obstacle or _failed_first_use(q, v, g, beta):
            raise ValueError(f"backend='native' cannot serve this call: {obstacle}")
        return Choice("native", "it was asked for")
    if reason := obstacle or _drawback(q, v, g, beta):
        return Choice("triton", reason)
    if reason := _failed_first_use(q, v, g, beta):
        _warn_once(reason)
        return Choice("triton", reason)
    return Choice("native", "the native kernels are the fastest for these inputs")


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")


@cache
def _major(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def _obstacle(q: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, cu_seqlens: Tensor | None) -> str | None:
    if obstacle := out_of_scope(q, v, g, beta):
        return obstacle
    if cu_seqlens is not None and q.dtype == torch.float16:
        return "in float16 the native kernel does not take packed sequences"
    if triton.knobs.runtime.interpret:
        return "Triton's interpreter (TRITON_INTERPRET=1) cannot run the native kernel"
    if _major(q.device) not in (9, 10):
        return "the native kernel needs a GPU of compute capability 9 (Hopper) or 10 (Blackwell)"
    return None


def _failed_first_use(q: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None) -> str | None:
    if _major(q.device) == 10 and (fault := first_use_check.fault(Variant.of(q, v, g, beta), q.device)):
        return f"the native kernel failed its check on {q.device}: {fault}"
    return None


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"kgen-guard uses its Triton kernels, since {reason}", RuntimeWarning, stacklevel=3)


def _drawback(q: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None) -> str | None:
    if has_short_keys(q, beta):
        return "the Triton kernels multiply such short keys in fp32, which a delta rule needs"
    if (q.shape[3] > 64) != (v.shape[3] > 64):
        return "the native kernel would pad K and V to one size"
    if v.shape[0] * v.shape[1] * v.shape[2] < _LEAST_WORK and q.dtype == torch.bfloat16:
        return "the Triton kernels launch sooner, and the problem is small"
    return None
