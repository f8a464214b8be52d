"""The public entry points of the gold kernels. They pick a backend, and also take CPU tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import triton
from torch import Tensor

from kgen_guard.reference_kernels.choice import choose_backend
from kgen_guard.reference_kernels.recurrence import members, passes
from kgen_guard.reference_kernels.recurrence.operands import empty_saved as empty_saved


def launching(x: Tensor) -> AbstractContextManager[None]:
    """Emulates Triton launches if `x` is on the CPU, which is slow and meant for tests."""
    if x.is_cuda or triton.knobs.runtime.interpret:
        return nullcontext()
    from kgen_guard.emulator.launch import emulated_launches

    return emulated_launches()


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
    reverse = _reverse_for(q, v, g, b, cu_seqlens, backend)
    with launching(q):
        return passes.backward(q, k, v, g, b, w, do, scale, initial_state, dht, cu_seqlens, saved, reverse)


def _reverse_for(
    q: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, cu_seqlens: Tensor | None, backend: str
) -> passes.Reverse | None:
    if choose_backend(q, v, g, b, cu_seqlens, backend).backend == "triton":
        return None
    from kgen_guard.reference_kernels.native.launch import native_reverse

    return native_reverse


def _with_backend(member: Callable[..., members.Results]) -> Callable[..., members.Results]:
    signature = inspect.signature(member)
    *own, last = signature.parameters.values()
    public = signature.replace(parameters=[*own, last.replace(name="backend", default="auto", annotation="str")])

    @wraps(member)
    def call(*args: Any, **kwargs: Any) -> members.Results:
        given = public.bind(*args, **kwargs).arguments
        q, gate, backend = given["q"], given.get("beta", given.get("b")), given.pop("backend", "auto")
        reverse = _reverse_for(q, given["v"], given.get("g"), gate, None, backend)
        with launching(q):
            return member(**given, reverse=reverse)

    call.__signature__ = public  # type: ignore[attr-defined]
    return call


linear_attention_backward = _with_backend(members.linear_attention_backward)
ssd_backward = _with_backend(members.ssd_backward)
gla_backward = _with_backend(members.gla_backward)
gdn_backward = _with_backend(members.gdn_backward)
kda_backward = _with_backend(members.kda_backward)
gdn2_backward = _with_backend(members.gdn2_backward)


def gdn_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    scale: float | None = None, initial_state: Tensor | None = None,
) -> members.Results:  # fmt: skip
    """(o, final_state) of Gated DeltaNet."""
    with launching(q):
        return members.gdn_forward(q, k, v, g, beta, scale, initial_state)
