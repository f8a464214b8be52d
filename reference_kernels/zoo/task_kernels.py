# mypy: disable-error-code="untyped-decorator"
"""A correct kernel for one of the zoo's tasks."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.language.extra import libdevice


def block_for(count: int) -> int:
    block: int = triton.next_power_of_2(count)
    return block


@triton.jit
def add_kernel(x_ptr: tl.tensor, sum_ptr: tl.tensor, half_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr) -> None:
    at, inside = tl.program_id(0) * N + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < N
    total = tl.load(x_ptr + at, mask=inside).to(tl.float32) + tl.load(sum_ptr + at, mask=inside).to(tl.float32)
    tl.store(sum_ptr + at, total, mask=inside)
    tl.store(half_ptr + at, total * 0.5, mask=inside)


def add_and_halve(x: Tensor, residual: Tensor) -> Tensor:
    total, half = residual.contiguous(), x.new_empty(x.shape)
    add_kernel[(len(x),)](x.contiguous(), total, half, x.shape[1], BLOCK=block_for(x.shape[1]))
    residual.copy_(total)
    return half


def accumulate(x: Tensor, residual: Tensor) -> Tensor:
    add_and_halve(x, residual)
    return residual


@triton.jit
def maximum_kernel(
    x_ptr: tl.tensor, value_ptr: tl.tensor, index_ptr: tl.tensor, N: tl.tensor, FIRST: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * N + columns, mask=columns < N, other=float("-inf")).to(tl.float32)
    has_nan = tl.max((x != x).to(tl.int32)) > 0
    is_best = (columns < N) & tl.where(has_nan, x != x, x == tl.max(x))
    index = tl.min(tl.where(is_best, columns, N)) if FIRST else tl.max(tl.where(is_best, columns, 0))
    tl.store(value_ptr + row, tl.load(x_ptr + row * N + index))
    tl.store(index_ptr + row, index)


def maximum(x: Tensor, first: bool) -> tuple[Tensor, Tensor]:
    values, indices = x.new_empty(len(x)), x.new_empty(len(x), dtype=torch.int64)
    maximum_kernel[(len(x),)](x.contiguous(), values, indices, x.shape[1], first, BLOCK=block_for(x.shape[1]))
    return values, indices


def argmax(x: Tensor) -> Tensor:
    return maximum(x, first=True)[1]


def top_one(x: Tensor) -> tuple[Tensor, Tensor]:
    return maximum(x, first=False)


@triton.jit
def index_add_kernel(
    base_ptr: tl.tensor, rows_ptr: tl.tensor, index_ptr: tl.tensor, y_ptr: tl.tensor,
    V: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < V * N
    base = tl.load(base_ptr + at, mask=inside).to(tl.float32)
    total = base
    for row in range(M):
        hit = inside & (at // N == tl.load(index_ptr + row))
        total = tl.where(hit, total + tl.load(rows_ptr + row * N + at % N, mask=hit).to(tl.float32), total)
    tl.store(y_ptr + at, total, mask=inside)


def index_add(base: Tensor, rows: Tensor, index: Tensor) -> Tensor:
    assert len(rows) <= 64, "too many rows for a serial loop"
    y, tensors = base.new_empty(base.shape), (base.contiguous(), rows.contiguous(), index.contiguous())
    index_add_kernel[(triton.cdiv(y.numel(), 1024),)](*tensors, y, len(base), *rows.shape, BLOCK=1024)
    return y


@triton.jit
def pick_kernel(x_ptr: tl.tensor, target_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.tensor) -> None:
    row = tl.program_id(0)
    target = tl.load(target_ptr + row)
    tl.store(y_ptr + row, -tl.load(x_ptr + row * N + target, mask=target != -100, other=0.0))


def pick(x: Tensor, target: Tensor) -> Tensor:
    y = x.new_empty(len(x))
    pick_kernel[(len(x),)](x.contiguous(), target.contiguous(), y, x.shape[1])
    return y


@triton.jit
def int8_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr) -> None:
    at, inside = tl.program_id(0) * N + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < N
    scaled = tl.clamp(tl.load(x_ptr + at, mask=inside).to(tl.float32) * 4, -127.0, 127.0)
    tl.store(y_ptr + at, libdevice.rint(scaled).to(tl.int8), mask=inside)


def to_int8(x: Tensor) -> Tensor:
    y = x.new_empty(x.shape, dtype=torch.int8)
    int8_kernel[(len(x),)](x.contiguous(), y, x.shape[1], BLOCK=block_for(x.shape[1]))
    return y


@triton.jit
def fp8_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, scale_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr) -> None:
    at, inside = tl.program_id(0) * N + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < N
    x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
    has_nan = tl.max((x != x).to(tl.int32)) > 0
    scale = tl.where(has_nan, float("nan"), tl.maximum(tl.max(tl.abs(x)), 1e-6) / 448)
    scaled = tl.clamp(x * (1 / scale), -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(y_ptr + at, scaled.to(tl.float8e4nv), mask=inside)
    tl.store(scale_ptr + tl.program_id(0), scale)


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    y, scale = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(len(x), dtype=torch.float32)
    fp8_kernel[(len(x),)](x.contiguous(), y, scale, x.shape[1], BLOCK=block_for(x.shape[1]))
    return y, scale


@triton.jit
def int4_kernel(
    x_ptr: tl.tensor, packed_ptr: tl.tensor, scales_ptr: tl.tensor, y_ptr: tl.tensor, K: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, column, k = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    byte = tl.load(packed_ptr + column * (K // 2) + k // 2, mask=k < K, other=0).to(tl.int32)
    level = ((byte >> (k % 2 * 4)) & 15) - 8
    total = tl.sum(tl.load(x_ptr + row * K + k, mask=k < K, other=0.0).to(tl.float32) * level)
    tl.store(y_ptr + row * tl.num_programs(1) + column, total * tl.load(scales_ptr + column).to(tl.float32))


class Int4Linear(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        assert in_features % 16 == 0, "in_features must be a multiple of 16"
        self.out_features = out_features
        self.register_buffer("packed", torch.randint(0, 256, (out_features, in_features // 2), dtype=torch.uint8))
        self.register_buffer("scales", (torch.rand(out_features) / 8).half())

    def forward(self, x: Tensor) -> Tensor:
        assert x.dtype == torch.bfloat16, "x must be bf16"
        y = x.new_empty(len(x), self.out_features)
        int4_kernel[y.shape](x.contiguous(), self.packed, self.scales, y, x.shape[1], BLOCK=block_for(x.shape[1]))
        return y


@triton.jit
def paged_kernel(
    cache_ptr: tl.tensor, table_ptr: tl.tensor, lengths_ptr: tl.tensor, y_ptr: tl.tensor,
    pages: tl.tensor, page_size: tl.tensor, N: tl.tensor, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, tokens, columns = tl.program_id(0), tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK)
    exists, is_live = tokens < pages * page_size, tokens < tl.load(lengths_ptr + row)
    page = tl.load(table_ptr + row * pages + tokens // page_size, mask=exists, other=0)
    at = (page * page_size + tokens % page_size) * N + columns[None, :]
    x = tl.load(cache_ptr + at, mask=is_live & (columns[None, :] < N), other=0.0).to(tl.float32)
    tl.store(y_ptr + row * N + columns, tl.sum(x, 0), mask=columns < N)


class PagedSum(nn.Module):
    def forward(self, cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        (batch, pages), (_, page_size, N) = table.shape, cache.shape
        y, tensors = cache.new_empty(batch, N), (cache.contiguous(), table.contiguous(), lengths.contiguous())
        paged_kernel[(batch,)](*tensors, y, pages, page_size, N, block_for(pages * page_size), block_for(N))
        return y


@triton.jit
def centre_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, running_ptr: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr
) -> None:
    column, rows = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + rows * N + column, mask=rows < M, other=0.0).to(tl.float32)
    mean = tl.sum(x) / M
    tl.store(y_ptr + rows * N + column, x - mean, mask=rows < M)
    tl.store(running_ptr + column, 0.9 * tl.load(running_ptr + column).to(tl.float32) + 0.1 * mean)


class RunningMean(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(features))

    def forward(self, x: Tensor) -> Tensor:
        y = x.new_empty(x.shape)
        centre_kernel[(x.shape[1],)](x.contiguous(), y, self.running_mean, *x.shape, BLOCK=block_for(len(x)))
        return y


@triton.jit
def scale_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, count: tl.tensor, factor: tl.tensor, p: tl.tensor, seed: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count).to(tl.float32)
    tl.store(y_ptr + at, x * tl.where(tl.rand(seed, at) >= p, factor, 0.0), mask=at < count)


def multiplied(x: Tensor, factor: float, p: float = 0.0, seed: int = 7) -> Tensor:
    y = x.new_empty(x.shape)
    scale_kernel[(triton.cdiv(len(x), 1024),)](x.contiguous(), y, len(x), factor, p, seed, BLOCK=1024)
    return y


class WarmUp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return multiplied(x, min(self.calls / 4, 1.0))


class Dropout(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        p = 0.25 if self.training else 0.0
        return multiplied(x, 1 / (1 - p), p, seed=int(torch.randint(2**30, ())) * 2 + 3)


@triton.jit
def affine_kernel(
    x_ptr: tl.tensor, scale_ptr: tl.tensor, shift_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * N + columns, mask=columns < N).to(tl.float32)
    scale, shift = tl.load(scale_ptr + columns, mask=columns < N), tl.load(shift_ptr + columns, mask=columns < N)
    tl.store(y_ptr + row * N + columns, x * scale + shift, mask=columns < N)


def affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    affine_kernel[(len(x),)](x.contiguous(), scale, shift, y, x.shape[1], BLOCK=block_for(x.shape[1]))
    return y


class TwoScales(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.randn(features))
        self.scale = nn.Parameter(torch.randn(features))

    def forward(self, x: Tensor) -> Tensor:
        return affine(x, self.scale, self.shift)
