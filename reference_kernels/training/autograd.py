"""Joins the kernels to autograd: by custom ops under torch.compile, and otherwise by a cheaper plain Function."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kgen_guard.reference_kernels import dispatch
from kgen_guard.reference_kernels.training.packing import check_offsets


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None, h0: Tensor | None,
    cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None, scale: float, want_final: bool, backend: str,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The differentiable recurrence, on inputs in the kernels' own dtypes and layouts."""
    inputs = (q, k, v, g, b, w, h0, cu_seqlens, cu_seqlens_cpu, scale, want_final, backend)
    if torch.compiler.is_compiling():
        o, final, _ = _forward_op(*inputs)
        return o, final if want_final else None
    if not torch.is_grad_enabled():
        return _forward(*inputs)[:2]
    outputs: tuple[Tensor, Tensor | None] = _Recurrence.apply(*inputs)
    return outputs


def refuse_double_backward() -> None:
    """Called in a backward. `once_differentiable` would let a gradient penalty pass with a silent zero gradient."""
    if torch.is_grad_enabled():
        raise RuntimeError("the gold kernels have no double backward, so create_graph=True cannot pass through them")


def _forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None, h0: Tensor | None,
    cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None, scale: float, want_final: bool, backend: str,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    if cu_seqlens is not None:
        check_offsets(cu_seqlens, cu_seqlens_cpu, q.shape[1])
    elif cu_seqlens_cpu is not None:
        raise ValueError("cu_seqlens_cpu was given without cu_seqlens")
    return dispatch.forward(q, k, v, g, b, w, scale, h0, cu_seqlens, want_final, backend)


def _remember(ctx: Any, inputs: tuple[Any, ...], saved: Tensor) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:8], saved)
    ctx.scale, ctx.want_final, ctx.backend = inputs[9:]


def _backward(ctx: Any, do: Tensor | None, dht: Tensor | None, kernels: Any) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    q, k, v, g, b, w, h0, cu_seqlens, saved = ctx.saved_tensors
    if do is None:
        do = torch.zeros_like(v)
    gradients = kernels(q, k, v, g, b, w, do, ctx.scale, h0, dht, cu_seqlens, saved, ctx.backend)
    return (*gradients, None, None, None, None, None)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        o, final, saved = _forward(*inputs)
        _remember(ctx, inputs, saved)
        return o, final

    @staticmethod
    def backward(ctx: Any, do: Tensor | None, dht: Tensor | None) -> tuple[Tensor | None, ...]:
        return _backward(ctx, do, dht, dispatch.backward)


# A custom op cannot return None: an unwanted final state is an empty tensor, and absent gradients are left out.


@torch.library.custom_op("kgen_guard::recurrence", mutates_args=())
def _forward_op(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None, h0: Tensor | None,
    cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None, scale: float, want_final: bool, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    o, final, saved = _forward(q, k, v, g, b, w, h0, cu_seqlens, cu_seqlens_cpu, scale, want_final, backend)
    return o, q.new_empty(0, dtype=torch.float32) if final is None else final, saved


@_forward_op.register_fake
def _forward_shapes(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None, h0: Tensor | None,
    cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None, scale: float, want_final: bool, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    state = (sequences, v.shape[2], q.shape[3], v.shape[3]) if want_final else (0,)
    saved = dispatch.empty_saved(q, v, g, b, cu_seqlens, backend)
    return v.new_empty(v.shape), q.new_empty(state, dtype=torch.float32), saved


@torch.library.custom_op("kgen_guard::recurrence_backward", mutates_args=())
def _backward_op(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None, do: Tensor, scale: float,
    h0: Tensor | None, dht: Tensor | None, cu_seqlens: Tensor | None, saved: Tensor, backend: str,
) -> list[Tensor]:  # fmt: skip
    gradients = dispatch.backward(q, k, v, g, b, w, do, scale, h0, dht, cu_seqlens, saved, backend)
    return [gradient for gradient in gradients if gradient is not None]


@_backward_op.register_fake
def _backward_shapes(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None, do: Tensor, scale: float,
    h0: Tensor | None, dht: Tensor | None, cu_seqlens: Tensor | None, saved: Tensor, backend: str,
) -> list[Tensor]:  # fmt: skip
    return [x.new_empty(x.shape) for x in (q, k, v, g, b, w, h0) if x is not None]


def _backward_through_op(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None, do: Tensor, scale: float,
    h0: Tensor | None, *rest: Any,
) -> list[Tensor | None]:  # fmt: skip
    gradients = iter(_backward_op(q, k, v, g, b, w, do, scale, h0, *rest))
    return [None if x is None else next(gradients) for x in (q, k, v, g, b, w, h0)]


def _op_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[2])
    _remember(ctx, inputs, output[2])


def _op_gradients(ctx: Any, do: Tensor | None, dht: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    return _backward(ctx, do, dht if ctx.want_final else None, _backward_through_op)


_forward_op.register_autograd(_op_gradients, setup_context=_op_context)
