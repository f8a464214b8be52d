"""The public entry points of the gold kernels, which also take CPU tensors."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import torch
import triton
from torch import Tensor

from kgen_guard.reference_kernels.recurrence import members, passes
from kgen_guard.reference_kernels.recurrence.operands import empty_saved as empty_saved

BACKENDS = ("auto", "triton", "native")


def launching(x: Tensor) -> AbstractContextManager[None]:
    """Emulates Triton launches if `x` is on the CPU, which is slow and meant for tests."""
    if x.is_cuda or triton.knobs.runtime.interpret:
        return nullcontext()
    from kgen_guard.emulator.launch import emulated_launches

    return emulated_launches()


def check_backend(
    q: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, cu_seqlens: Tensor | None, backend: str
) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if backend == "native":
        raise ValueError("there is no native backend for these inputs")


def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None,
    scale: float, initial_state: Tensor | None, cu_seqlens: Tensor | None, want_final: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    with launching(q):
        return passes.forward(q, k, v, g, b, w, scale, initial_state, cu_seqlens, want_final)


def backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None, do: Tensor,
    scale: float, initial_state: Tensor | None, dht: Tensor | None, cu_seqlens: Tensor | None, saved: Tensor,
    backend: str = "auto",
) -> passes.Gradients:  # fmt: skip
    check_backend(q, v, g, b, cu_seqlens, backend)
    with launching(q):
        return passes.backward(q, k, v, g, b, w, do, scale, initial_state, dht, cu_seqlens, saved)


def _public(member: Callable[..., members.Results]) -> Callable[..., members.Results]:
    @wraps(member)
    def call(q: Tensor, *args: Any, **kwargs: Any) -> members.Results:
        with launching(q):
            return member(q, *args, **kwargs)

    return call


linear_attention_backward = _public(members.linear_attention_backward)
ssd_backward = _public(members.ssd_backward)
gla_backward = _public(members.gla_backward)
gdn_backward = _public(members.gdn_backward)
kda_backward = _public(members.kda_backward)
gdn2_backward = _public(members.gdn2_backward)
gdn_forward = _public(members.gdn_forward)
