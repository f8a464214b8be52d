# mypy: disable-error-code="untyped-decorator"
"""A normalisation, with one program for each row. It goes over the row a block at a time, in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def block_for(x: Tensor) -> int:
    return 256 if x.shape[1] <= 256 else 2048


@triton.jit
def fetch(pointer: tl.tensor, columns: tl.tensor, N: tl.tensor) -> tl.tensor:
    return tl.load(pointer + columns, mask=columns < N, other=0.0).to(tl.float32)


@triton.jit
def squares_about(centre: tl.tensor, x_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        deviation = tl.where(columns < N, fetch(x_ptr, columns, N) - centre, 0.0)
        squares += deviation * deviation
    return tl.sum(squares)


@triton.jit
def moments(x_ptr: tl.tensor, N: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row's mean, and the inverse of its standard deviation."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        total += fetch(x_ptr, start + tl.arange(0, BLOCK), N)
    mean = tl.sum(total) / N
    variance = squares_about(mean, x_ptr, N, BLOCK) / N
    return mean, tl.rsqrt(variance + eps)


@triton.jit
def layernorm_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    N: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * N
    mean, factor = moments(x_ptr + row, N, eps, BLOCK)
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        unit = (fetch(x_ptr + row, columns, N) - mean) * factor
        y = unit * fetch(weight_ptr, columns, N) + fetch(bias_ptr, columns, N)
        tl.store(y_ptr + row + columns, y, mask=columns < N)


def layernorm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    y = torch.empty_like(x)
    layernorm_kernel[(len(x),)](x, weight, bias, y, x.shape[1], eps, BLOCK=block_for(x))
    return y


@triton.jit
def rmsnorm_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * N
    norm = tl.sqrt(squares_about(0.0, x_ptr + row, N, BLOCK) / N + eps)
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        y = fetch(x_ptr + row, columns, N) / norm * fetch(weight_ptr, columns, N)
        tl.store(y_ptr + row + columns, y, mask=columns < N)


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    rmsnorm_kernel[(len(x),)](x, weight.contiguous(), y, x.shape[1], eps, BLOCK=block_for(x))
    return y


@triton.jit
def l2norm_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * N
    factor = tl.rsqrt(squares_about(0.0, x_ptr + row, N, BLOCK) + eps)
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        tl.store(y_ptr + row + columns, fetch(x_ptr + row, columns, N) * factor, mask=columns < N)


def l2norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    l2norm_kernel[(len(x),)](x, y, x.shape[1], eps, BLOCK=block_for(x))
    return y


@triton.jit
def input_gradient_kernel(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, weight_ptr: tl.tensor, dx_ptr: tl.tensor, moments_ptr: tl.tensor,
    N: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0).to(tl.int64)
    mean, factor = moments(x_ptr + m * N, N, eps, BLOCK)
    tl.store(moments_ptr + 2 * m, mean)
    tl.store(moments_ptr + 2 * m + 1, factor)
    along_ones, along_unit = 0.0, 0.0
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scaled = fetch(dy_ptr + m * N, columns, N) * fetch(weight_ptr, columns, N)
        along_ones += tl.sum(scaled) / N
        along_unit += tl.sum(scaled * (fetch(x_ptr + m * N, columns, N) - mean)) * factor / N
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        unit = (fetch(x_ptr + m * N, columns, N) - mean) * factor
        dx = fetch(dy_ptr + m * N, columns, N) * fetch(weight_ptr, columns, N) - along_ones - unit * along_unit
        tl.store(dx_ptr + m * N + columns, dx * factor, mask=columns < N)


@triton.jit
def weight_gradient_kernel(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, moments_ptr: tl.tensor, dweight_ptr: tl.tensor, dbias_ptr: tl.tensor,
    M: tl.tensor, N: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns some columns and walks down all the rows, so no atomics are needed."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    dweight, dbias = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, M, ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        inside = (rows < M) & (columns < N)
        dy = tl.load(dy_ptr + rows * N + columns, mask=inside, other=0.0).to(tl.float32)
        x = tl.load(x_ptr + rows * N + columns, mask=inside, other=0.0).to(tl.float32)
        mean = tl.load(moments_ptr + 2 * rows, mask=rows < M, other=0.0)
        factor = tl.load(moments_ptr + 2 * rows + 1, mask=rows < M, other=0.0)
        dweight += tl.sum(dy * (x - mean) * factor, 0)
        dbias += tl.sum(dy, 0)
    tl.store(dweight_ptr + columns, dweight, mask=columns < N)
    tl.store(dbias_ptr + columns, dbias, mask=columns < N)


def layernorm_backward(dy: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-5) -> tuple[Tensor, Tensor, Tensor]:
    dy, x, weight = dy.contiguous(), x.contiguous(), weight.contiguous()
    M, N = x.shape
    dx, dweight, dbias = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(weight)
    saved = x.new_empty((M, 2), dtype=torch.float32)
    input_gradient_kernel[(M,)](dy, x, weight, dx, saved, N, eps, BLOCK=block_for(x))
    weight_gradient_kernel[(triton.cdiv(N, 16),)](dy, x, saved, dweight, dbias, M, N, ROWS=128, COLUMNS=16)
    return dx, dweight, dbias
