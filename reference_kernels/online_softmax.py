# mypy: disable-error-code="untyped-decorator"
"""Softmax in two passes over each row: a running maximum and sum, then the quotients."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def softmax_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * N
    peak, total = float("-inf"), 0.0
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + columns, mask=columns < N, other=float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x))
        # While everything so far is -inf, any finite shift will do.
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift))
        peak = new_peak
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + columns, mask=columns < N, other=0.0).to(tl.float32)
        tl.store(y_ptr + row + columns, tl.exp(x - peak) / total, mask=columns < N)


def softmax(x: Tensor) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    rows, columns = x.shape
    softmax_kernel[(rows,)](x, y, columns, BLOCK=256 if columns <= 256 else 2048)
    return y
