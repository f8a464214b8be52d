# mypy: disable-error-code="untyped-decorator"
"""A tiled matrix product with an fp32 accumulator, for any strides."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def matmul_kernel(
    a_ptr: tl.tensor, b_ptr: tl.tensor, c_ptr: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    stride_am: tl.tensor, stride_ak: tl.tensor, stride_bk: tl.tensor, stride_bn: tl.tensor,
    TILE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0).to(tl.int64)
    rows = tile // tl.cdiv(N, TILE) * TILE + tl.arange(0, TILE)[:, None]
    columns = tile % tl.cdiv(N, TILE) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH).to(tl.int64)
        a_mask, b_mask = (rows < M) & (k[None, :] < K), (k[:, None] < K) & (columns < N)
        a = tl.load(a_ptr + rows * stride_am + k[None, :] * stride_ak, mask=a_mask, other=0.0)
        b = tl.load(b_ptr + k[:, None] * stride_bk + columns * stride_bn, mask=b_mask, other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(c_ptr + rows * N + columns, total, mask=(rows < M) & (columns < N))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    (M, K), N = a.shape, b.shape[1]
    c = torch.empty((M, N), dtype=a.dtype, device=a.device)
    tile, depth = (64, 16) if a.dtype == torch.float32 else (128, 64)
    grid = (triton.cdiv(M, tile) * triton.cdiv(N, tile),)
    matmul_kernel[grid](a, b, c, M, N, K, *a.stride(), *b.stride(), TILE=tile, DEPTH=depth)
    return c
