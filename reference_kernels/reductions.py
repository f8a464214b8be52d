# mypy: disable-error-code="untyped-decorator"
"""A reduction with one program for each row. It goes over the row a block at a time, in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def sum_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    total = 0.0
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * N + columns, mask=columns < N, other=0.0)
        total += tl.sum(x.to(tl.float32))
    tl.store(y_ptr + row, total)


def sum(x: Tensor) -> Tensor:
    y = x.new_empty(len(x))
    sum_kernel[(len(x),)](x.contiguous(), y, x.shape[1], BLOCK=1024)
    return y


@triton.jit
def cumsum_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * N
    carry = 0.0
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + columns, mask=columns < N, other=0.0).to(tl.float32)
        tl.store(y_ptr + row + columns, carry + tl.cumsum(x), mask=columns < N)
        carry += tl.sum(x)


def cumsum(x: Tensor) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    cumsum_kernel[(len(x),)](x, y, x.shape[1], BLOCK=1024)
    return y


@triton.jit
def cross_entropy_kernel(
    logits_ptr: tl.tensor, target_ptr: tl.tensor, loss_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * N
    peak, total = float("-inf"), 0.0
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + columns, mask=columns < N, other=float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(logits))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher))
        peak = higher
    target = tl.load(target_ptr + row)
    counts = target != -100
    chosen = tl.load(logits_ptr + target, mask=counts, other=0.0).to(tl.float32)
    tl.store(loss_ptr + row, tl.where(counts, peak - chosen + tl.log(total), 0.0))


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    loss = torch.empty(len(logits), dtype=logits.dtype, device=logits.device)
    cross_entropy_kernel[(len(logits),)](logits.contiguous(), target.contiguous(), loss, logits.shape[1], BLOCK=1024)
    return loss
