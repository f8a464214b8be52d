"""The public entry points of the gold kernels. They pick a backend, and also take CPU tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from kgen_guard.reference_kernels.choice import choose_backend
from kgen_guard.reference_kernels.plans import Tensors, planned
from kgen_guard.reference_kernels.recurrence import members, operands, passes
from kgen_guard.reference_kernels.recurrence.binaries import reusing_binaries

_Operand = TypeVar("_Operand", Tensor, Tensor | None)


def launching(x: Tensor) -> AbstractContextManager[object]:
    """The context for kernels that take `x`. On the CPU they are emulated, which is slow and meant for tests."""
    if triton.knobs.runtime.interpret:
        from kgen_guard.reference_kernels.interpreter import corrected_interpreter

        return corrected_interpreter()
    if x.is_cuda:
        return reusing_binaries(x.device)
    from kgen_guard.emulator.launch import emulated_launches

    return emulated_launches()


def _must_widen(*tokens: Tensor) -> bool:
    """Triton's own interpreter computes on bfloat16's raw bits. Mixed dtypes are left for the passes to refuse."""
    return all(x.dtype == torch.bfloat16 for x in tokens) and bool(triton.knobs.runtime.interpret)


def _wide(x: _Operand) -> _Operand:
    return x.float() if isinstance(x, Tensor) and x.dtype == torch.bfloat16 else x


def _like(x: _Operand, like: Tensor | None) -> _Operand:
    return x if x is None or like is None else x.to(like.dtype)


def empty_saved(
    q: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, cu_seqlens: Tensor | None, backend: str
) -> Tensor:
    """Return an empty tensor like the last result of `forward`."""
    work = operands.work_dtype(_wide(q) if _must_widen(q) else q, b)
    return passes.empty_saved(work, q, v, g, b, cu_seqlens, _native_for(q, v, g, b, cu_seqlens, backend))


def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None,
    scale: float, initial_state: Tensor | None, cu_seqlens: Tensor | None, want_final: bool, backend: str = "auto",
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    """Return the outputs, the final state if it is wanted, and what `backward` takes as `saved`."""
    if _must_widen(q, k, v):
        wide = (_wide(q), _wide(k), _wide(v), g, _wide(b), _wide(w))
        o, final, saved = forward(*wide, scale, initial_state, cu_seqlens, want_final, backend)
        return _like(o, v), final, saved
    o, final, saved = _run(_forward, q, (q, k, v, g, b, w, initial_state, cu_seqlens), scale, want_final, backend)
    return o, final, saved


def backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None, do: Tensor,
    scale: float, initial_state: Tensor | None, dht: Tensor | None, cu_seqlens: Tensor | None, saved: Tensor,
    backend: str = "auto",
) -> passes.Gradients:  # fmt: skip
    if _must_widen(q, k, v, do):
        wide = (_wide(q), _wide(k), _wide(v), g, _wide(b), _wide(w), _wide(do))
        dq, dk, dv, dg, db, dw, dh0 = backward(*wide, scale, initial_state, dht, cu_seqlens, saved, backend)
        return passes.Gradients(_like(dq, q), _like(dk, k), _like(dv, v), dg, _like(db, b), _like(dw, w), dh0)
    tensors = (q, k, v, g, b, w, do, initial_state, dht, cu_seqlens, saved)
    return passes.Gradients(*_run(_backward, q, tensors, scale, backend))


def _run(function: Callable[..., Tensors], q: Tensor, tensors: Tensors, *settings: object) -> Sequence[Any]:
    if q.is_cuda and not triton.knobs.runtime.interpret:
        return planned(function, q.device, tensors, *settings)
    with launching(q):
        return function(*tensors, *settings)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None,
    initial_state: Tensor | None, cu_seqlens: Tensor | None, scale: float, want_final: bool, backend: str,
) -> Tensors:  # fmt: skip
    native = _native_for(q, v, g, b, cu_seqlens, backend)
    return passes.forward(q, k, v, g, b, w, scale, initial_state, cu_seqlens, want_final, native)


def _backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None, do: Tensor,
    initial_state: Tensor | None, dht: Tensor | None, cu_seqlens: Tensor | None, saved: Tensor,
    scale: float, backend: str,
) -> Tensors:  # fmt: skip
    native = _native_for(q, v, g, b, cu_seqlens, backend)
    return passes.backward(q, k, v, g, b, w, do, scale, initial_state, dht, cu_seqlens, saved, native)


def _native_for(
    q: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, cu_seqlens: Tensor | None, backend: str
) -> passes.Native | None:
    if choose_backend(q, v, g, b, cu_seqlens, backend).backend == "triton":
        return None
    from kgen_guard.reference_kernels.native.launch import NativeKernels

    return NativeKernels()


def _with_backend(member: Callable[..., members.Results]) -> Callable[..., members.Results]:
    signature = inspect.signature(member)
    *own, last = signature.parameters.values()
    public = signature.replace(parameters=[*own, last.replace(name="backend", default="auto", annotation="str")])

    @wraps(member)
    def call(*args: Any, **kwargs: Any) -> members.Results:
        given = public.bind(*args, **kwargs).arguments
        q, gate, backend = given["q"], given.get("beta", given.get("b")), given.pop("backend", "auto")
        native = _native_for(q, given["v"], given.get("g"), gate, None, backend)
        if _must_widen(q, given["k"], given["v"], given["do"]):
            inputs = [given[name] for name in ("q", "k", "v", "g", "beta", "b", "w") if name in given]
            wide = {name: _wide(given[name]) for name in ("q", "k", "v", "beta", "b", "w", "do") if name in given}
            *gradients, dh0 = call(**given | wide, backend="triton")
            return *map(_like, gradients, inputs), dh0
        with launching(q):
            return member(**given, native=native)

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
    if _must_widen(q, k, v):
        o, final = gdn_forward(_wide(q), _wide(k), _wide(v), g, _wide(beta), scale, initial_state)
        return _like(o, v), final
    native = _native_for(q, v, g, beta, None, "auto")
    with launching(q):
        return members.gdn_forward(q, k, v, g, beta, scale, initial_state, native=native)
