# mypy: disable-error-code="untyped-decorator"
"""A correct kernel in an unusual style."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def serial_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, M: tl.tensor, N: tl.tensor, ROWS: tl.constexpr) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts, exists = x_ptr + rows * N, rows < M
    total = tl.zeros((ROWS,), tl.float32)
    for column in range(N):
        total += tl.load(starts + column, mask=exists).to(tl.float32)
    tl.store(y_ptr + rows, total, mask=exists)


def serial_sum(x: Tensor) -> Tensor:
    M, N = x.shape
    if N > 32768:
        raise ValueError("the rows are too long")
    y = x.new_empty(M)
    serial_kernel[(triton.cdiv(M, 128),)](x.contiguous(), y, M, N, ROWS=128)
    return y


@triton.jit
def whole_row_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, row_step: tl.tensor, column_step: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * row_step + columns * column_step, mask=columns < N, other=float("-inf"))
    powers = tl.exp(x.to(tl.float32) - tl.max(x))
    tl.store(y_ptr + row * N + columns, powers / tl.sum(powers), mask=columns < N)


def whole_row_softmax(x: Tensor) -> Tensor:
    assert x.is_cuda
    M, N = x.shape
    if N > 32768:
        raise ValueError("the rows are too long")
    y = torch.empty((M, N), dtype=x.dtype, device="cuda")
    with torch.cuda.device(x.device):
        whole_row_kernel[(M,)](x, y, *x.stride(), N, BLOCK=triton.next_power_of_2(N), num_warps=16 if N > 4096 else 4)
    return y


@triton.jit
def softmax_gradient_kernel(
    y_ptr: tl.tensor, dy_ptr: tl.tensor, dx_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at, inside = tl.program_id(0).to(tl.int64) * N + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < N
    y = tl.load(y_ptr + at, mask=inside, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(dx_ptr + at, y * (dy - tl.sum(y * dy)), mask=inside)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = whole_row_softmax(x)
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Tensor:
        (y,), (dy,) = context.saved_tensors, upstream
        dx, N = torch.empty_like(y), y.shape[1]
        softmax_gradient_kernel[(len(y),)](y, dy.contiguous(), dx, N, BLOCK=triton.next_power_of_2(N))
        return dx


def differentiable_softmax(x: Tensor) -> Tensor:
    y: Tensor = Softmax.apply(x)
    return y


@triton.jit
def persistent_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    for block in range(tl.program_id(0), (count - 1) // BLOCK + 1, tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + at, mask=at < count, other=0.0)
        tl.store(y_ptr + at, tl.where(x < 0, 0.0, x), mask=at < count)


def persistent_relu(x: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    processors = torch.cuda.get_device_properties(x.device).multi_processor_count
    persistent_kernel[(processors,)](x.contiguous(), y, x.numel(), BLOCK=2048)
    return y


@triton.jit
def welford_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    N: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane keeps a running count, mean and sum of squared deviations. They are merged at the end."""
    row, lanes = tl.program_id(0).to(tl.int64) * N, tl.arange(0, BLOCK)
    counts = tl.zeros((BLOCK,), tl.float32)
    means, squares = counts, counts
    for start in range(0, N, BLOCK):
        inside = start + lanes < N
        x = tl.load(x_ptr + row + start + lanes, mask=inside, other=0.0).to(tl.float32)
        step = tl.where(inside, x - means, 0.0)
        counts += inside.to(tl.float32)
        means += step / tl.maximum(counts, 1.0)
        squares += step * (x - means)
    mean = tl.sum(counts * means) / N
    deviation = tl.sqrt(tl.sum(squares + counts * (means - mean) * (means - mean)) / N + eps)
    for start in range(0, N, BLOCK):
        at = start + lanes
        unit = (tl.load(x_ptr + row + at, mask=at < N).to(tl.float32) - mean) / deviation
        weight, bias = tl.load(weight_ptr + at, mask=at < N), tl.load(bias_ptr + at, mask=at < N)
        tl.store(y_ptr + row + at, unit * weight + bias, mask=at < N)


def welford_layernorm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    y = x.new_empty(x.shape)
    welford_kernel[(len(x),)](x.contiguous(), weight.contiguous(), bias.contiguous(), y, x.shape[1], eps, BLOCK=512)
    return y


@triton.jit
def split_kernel(
    a_ptr: tl.tensor, b_ptr: tl.tensor, parts_ptr: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    TILE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    n = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    part = tl.zeros((TILE, TILE), tl.float32)
    for first in range(tl.program_id(2) * DEPTH, K, tl.num_programs(2) * DEPTH):
        k = first + tl.arange(0, DEPTH)
        a = tl.load(a_ptr + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0)
        b = tl.load(b_ptr + k[:, None].to(tl.int64) * N + n, mask=(k[:, None] < K) & (n < N), other=0.0)
        part += tl.dot(a, b, input_precision="tf32x3")
    tl.store(parts_ptr + (tl.program_id(2).to(tl.int64) * M + m) * N + n, part, mask=(m < M) & (n < N))


def split_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Each part of K is summed into a buffer of its own, and the parts are added in a fixed order."""
    (M, K), N = a.shape, b.shape[1]
    splits = 4 if K > 64 else 1
    parts = a.new_empty((splits, M, N), dtype=torch.float32)
    grid = (triton.cdiv(M, 64), triton.cdiv(N, 64), splits)
    split_kernel[grid](a.contiguous(), b.contiguous(), parts, M, N, K, TILE=64, DEPTH=32)
    return parts.sum(0).to(a.dtype)


@triton.jit
def block_sums_kernel(x_ptr: tl.tensor, sums_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * N + at, mask=at < N, other=0.0)
    tl.store(sums_ptr + row * tl.num_programs(1) + tl.program_id(1), tl.sum(x.to(tl.float32)))


@triton.jit
def scan_kernel(x_ptr: tl.tensor, sums_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr) -> None:
    row, block, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    before = tl.sum(tl.load(sums_ptr + row * tl.num_programs(1) + lanes, mask=lanes < block, other=0.0))
    at = block * BLOCK + lanes
    values = tl.load(x_ptr + row * N + at, mask=at < N, other=0.0).to(tl.float32)
    tl.store(y_ptr + row * N + at, before + tl.cumsum(values), mask=at < N)


def two_level_cumsum(x: Tensor) -> Tensor:
    x = x.contiguous()
    grid = (len(x), triton.cdiv(x.shape[1], 512))
    sums, y = x.new_empty(grid, dtype=torch.float32), torch.empty_like(x)
    block_sums_kernel[grid](x, sums, x.shape[1], BLOCK=512)
    scan_kernel[grid](x, sums, y, x.shape[1], BLOCK=512)
    return y
