# mypy: disable-error-code="untyped-decorator"
"""Attention with one program for each tile of queries. It goes through the keys a tile at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def tile_of(
    pointer: tl.tensor, tokens: tl.tensor, count: tl.tensor, D: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of some tokens' vectors, and which of them exist."""
    channels = tl.arange(0, WIDTH)[None, :]
    return pointer + tokens[:, None] * D + channels, (tokens[:, None] < count) & (channels < D)


@triton.jit
def fetch(pointer: tl.tensor, tokens: tl.tensor, count: tl.tensor, D: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    addresses, exist = tile_of(pointer, tokens, count, D, WIDTH)
    return tl.load(addresses, mask=exist, other=0.0)


@triton.jit
def scores_of(q: tl.tensor, k: tl.tensor, scale: tl.tensor, visible: tl.tensor) -> tl.tensor:
    return tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, float("-inf"))


def tiling(q: Tensor) -> tuple[tuple[int], dict[str, int]]:
    B, H, T, D = q.shape
    tile = 32 if q.dtype == torch.float32 else 64
    return (B * H * triton.cdiv(T, tile),), {"TILE": tile, "WIDTH": max(32, triton.next_power_of_2(D))}


@triton.jit
def attention_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, o_ptr: tl.tensor, scale: tl.tensor,
    T: tl.tensor, S: tl.tensor, D: tl.tensor, TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One pass finds each query's largest score, and a second adds up the weighted values."""
    head = (tl.program_id(0) // tl.cdiv(T, TILE)).to(tl.int64)
    queries = tl.program_id(0) % tl.cdiv(T, TILE) * TILE + tl.arange(0, TILE)
    k_ptr, v_ptr = k_ptr + head * S * D, v_ptr + head * S * D
    q = fetch(q_ptr + head * T * D, queries, T, D, WIDTH)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    for start in range(0, S, TILE):
        keys = start + tl.arange(0, TILE)
        peak = tl.maximum(peak, tl.max(scores_of(q, fetch(k_ptr, keys, S, D, WIDTH), scale, keys < S), 1))
    total, weighted = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, S, TILE):
        keys = start + tl.arange(0, TILE)
        weights = tl.exp(scores_of(q, fetch(k_ptr, keys, S, D, WIDTH), scale, keys < S) - peak[:, None])
        total += tl.sum(weights, 1)
        weighted += tl.dot(weights.to(q.dtype), fetch(v_ptr, keys, S, D, WIDTH), input_precision="ieee")
    addresses, exist = tile_of(o_ptr + head * T * D, queries, T, D, WIDTH)
    tl.store(addresses, weighted / total[:, None], mask=exist)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    (T, D), o = q.shape[2:], torch.empty_like(q)
    grid, tiles = tiling(q)
    attention_kernel[grid](q, k, v, o, D**-0.5 if scale is None else scale, T, k.shape[2], D, **tiles)
    return o


@triton.jit
def flash_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, o_ptr: tl.tensor, scale: tl.tensor,
    T: tl.tensor, D: tl.tensor, CAUSAL: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One pass. Whenever a query's largest score rises, what it has added up so far is scaled down to match."""
    head = (tl.program_id(0) // tl.cdiv(T, TILE)).to(tl.int64) * T * D
    first = tl.program_id(0) % tl.cdiv(T, TILE) * TILE
    queries = first + tl.arange(0, TILE)
    q = fetch(q_ptr + head, queries, T, D, WIDTH)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    total, weighted = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, first + TILE if CAUSAL else T, TILE):
        keys = start + tl.arange(0, TILE)
        visible = keys[None, :] <= queries[:, None] if CAUSAL else keys < T
        scores = scores_of(q, fetch(k_ptr + head, keys, T, D, WIDTH), scale, visible)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, total = higher, total * rescale + tl.sum(weights, 1)
        v = fetch(v_ptr + head, keys, T, D, WIDTH)
        weighted = weighted * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
    addresses, exist = tile_of(o_ptr + head, queries, T, D, WIDTH)
    tl.store(addresses, weighted / total[:, None], mask=exist)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, causal: bool = False) -> Tensor:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    (T, D), o = q.shape[2:], torch.empty_like(q)
    grid, tiles = tiling(q)
    flash_kernel[grid](q, k, v, o, D**-0.5 if scale is None else scale, T, D, causal, **tiles)
    return o
