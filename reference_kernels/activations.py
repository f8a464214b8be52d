# mypy: disable-error-code="untyped-decorator"
"""An elementwise activation, computed in fp32 by one kernel that takes the function as an argument."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice


@triton.jit
def map_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, count: tl.tensor, constant: tl.tensor,
    FUNCTION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count).to(tl.float32)
    tl.store(y_ptr + at, FUNCTION(x, constant), mask=at < count)


def mapped(function: triton.JITFunction, x: Tensor, constant: float = 0.0) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    map_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), constant, function, BLOCK=1024)
    return y


@triton.jit
def gelu_of(x: tl.tensor, _: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))


def gelu(x: Tensor) -> Tensor:
    return mapped(gelu_of, x)


@triton.jit
def silu_of(x: tl.tensor, _: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


def silu(x: Tensor) -> Tensor:
    return mapped(silu_of, x)


@triton.jit
def relu_of(x: tl.tensor, _: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


def relu(x: Tensor) -> Tensor:
    return mapped(relu_of, x)


@triton.jit
def leaky_relu_of(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, slope * x)


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return mapped(leaky_relu_of, x, negative_slope)


@triton.jit
def elu_of(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, alpha * libdevice.expm1(x))


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return mapped(elu_of, x, alpha)


@triton.jit
def sigmoid_of(x: tl.tensor, _: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


def sigmoid(x: Tensor) -> Tensor:
    return mapped(sigmoid_of, x)


@triton.jit
def tanh_of(x: tl.tensor, _: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


def tanh(x: Tensor) -> Tensor:
    return mapped(tanh_of, x)
