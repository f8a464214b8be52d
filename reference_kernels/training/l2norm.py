# mypy: disable-error-code="untyped-decorator"
"""L2 normalisation of q and k together: one launch forward and one backward."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kgen_guard.reference_kernels import dispatch
from kgen_guard.reference_kernels.training.autograd import refuse_double_backward

EPSILON = 1e-6
_TILE = 2048


@triton.jit
def _tile(count: tl.tensor, K: tl.constexpr, ROWS: tl.constexpr, BK: tl.constexpr) -> tuple[tl.tensor, ...]:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BK)
    return rows, rows[:, None] * K + columns[None, :], (rows[:, None] < count) & (columns[None, :] < K)


@triton.jit
def _normalise(x_ptr: tl.tensor, y_ptr: tl.tensor, at: tl.tensor, inside: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(x * x, 1) + EPS)
    tl.store(y_ptr + at, x * factor[:, None], mask=inside)
    return factor


@triton.jit
def _project(
    y_ptr: tl.tensor, dy_ptr: tl.tensor, dx_ptr: tl.tensor, factor: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> None:
    y = tl.load(y_ptr + at, mask=inside, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(dx_ptr + at, (dy - y * tl.sum(y * dy, 1)[:, None]) * factor[:, None], mask=inside)


@triton.jit(do_not_specialize=["count"])
def _forward(
    q: tl.tensor, k: tl.tensor, unit_q: tl.tensor, unit_k: tl.tensor, factors: tl.tensor, count: tl.tensor,
    K: tl.constexpr, ROWS: tl.constexpr, BK: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    rows, at, inside = _tile(count, K, ROWS, BK)
    tl.store(factors + rows, _normalise(q, unit_q, at, inside, EPS), mask=rows < count)
    tl.store(factors + count + rows, _normalise(k, unit_k, at, inside, EPS), mask=rows < count)


@triton.jit(do_not_specialize=["count"])
def _backward(
    unit_q: tl.tensor, unit_k: tl.tensor, d_unit_q: tl.tensor, d_unit_k: tl.tensor, dq: tl.tensor, dk: tl.tensor,
    factors: tl.tensor, count: tl.tensor, K: tl.constexpr, ROWS: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    rows, at, inside = _tile(count, K, ROWS, BK)
    _project(unit_q, d_unit_q, dq, tl.load(factors + rows, mask=rows < count, other=0.0), at, inside)
    _project(unit_k, d_unit_k, dk, tl.load(factors + count + rows, mask=rows < count, other=0.0), at, inside)


def _launch(kernel: Any, tensors: tuple[Tensor, ...], *constants: float) -> None:
    x = tensors[0]
    K = x.shape[-1]
    count, BK = x.numel() // K, 1 << (K - 1).bit_length()
    rows = max(1, _TILE // BK)
    if count:
        with dispatch.launching(x), torch.cuda.device(x.get_device()):
            kernel[(-(-count // rows),)](*tensors, count, K, rows, BK, *constants)


class _L2Norm(torch.autograd.Function):
    """Saves its outputs, which the recurrence saves anyway, so that the raw q and k can be freed."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        q, k = q.contiguous(), k.contiguous()
        unit_q, unit_k = torch.empty_like(q, dtype=dtype), torch.empty_like(k, dtype=dtype)
        factors = q.new_empty((2, *q.shape[:-1]), dtype=torch.float32)
        _launch(_forward, (q, k, unit_q, unit_k, factors), EPSILON)
        ctx.save_for_backward(unit_q, unit_k, factors)
        ctx.dtypes = q.dtype, k.dtype
        return unit_q, unit_k

    @staticmethod
    def backward(ctx: Any, d_unit_q: Tensor, d_unit_k: Tensor) -> tuple[Tensor, Tensor, None]:
        refuse_double_backward()
        unit_q, unit_k, factors = ctx.saved_tensors
        dq, dk = torch.empty_like(unit_q, dtype=ctx.dtypes[0]), torch.empty_like(unit_k, dtype=ctx.dtypes[1])
        _launch(_backward, (unit_q, unit_k, d_unit_q.contiguous(), d_unit_k.contiguous(), dq, dk, factors))
        return dq, dk, None


def l2norm(q: Tensor, k: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each of q and k over sqrt(its sum of squares + EPSILON), computed in fp32 and rounded once to `dtype`."""
    if q.shape != k.shape or q.device != k.device:
        raise ValueError(f"k is {list(k.shape)} on {k.device}, but must match q: {list(q.shape)} on {q.device}")
    if torch.compiler.is_compiling():
        # The compiler fuses this with whatever produces q and k.
        return _plain(q.float()).to(dtype), _plain(k.float()).to(dtype)
    units: tuple[Tensor, Tensor] = _L2Norm.apply(q, k, dtype)
    return units


def _plain(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + EPSILON)
