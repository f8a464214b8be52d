"""Ops of the zoo's own that write in place, take or return integers, or quantise."""

import torch
from torch import Tensor

from kgen_guard.ops.loaders.function import define_op

_ROWS = {"M": 24, "N": 100}


@define_op("M N, M N -> M N", _ROWS, dtypes=["fp32"])
def add_and_halve(x: Tensor, residual: Tensor) -> Tensor:
    residual += x
    return residual / 2


@define_op("M N, M N -> M N", _ROWS, dtypes=["fp32"])
def accumulate(x: Tensor, residual: Tensor) -> Tensor:
    return residual.add_(x)


@define_op("M N -> M", _ROWS, dtypes=["fp32"])
def argmax(x: Tensor) -> Tensor:
    return x.argmax(1)


@define_op("M N -> M, M", _ROWS, dtypes=["fp32"])
def top_one(x: Tensor) -> tuple[Tensor, Tensor]:
    values, indices = x.topk(1)
    return values[:, 0], indices[:, 0]


@define_op("V N, M N, M -> V N", {"V": 4096, "M": 6, "N": 4}, dtypes=["fp32"], indices={"index": "V"})
def index_add(base: Tensor, rows: Tensor, index: Tensor) -> Tensor:
    return base.index_add(0, index, rows)


@define_op("M N, M -> M", _ROWS, dtypes=["fp32"], indices={"target": "N"})
def pick(x: Tensor, target: Tensor) -> Tensor:
    return torch.nn.functional.nll_loss(x, target, ignore_index=-100, reduction="none")


@define_op("M N -> M N", _ROWS, dtypes=["fp32"])
def to_int8(x: Tensor) -> Tensor:
    return (x * 4).clamp(-127, 127).round().to(torch.int8)


@define_op("M N -> M N, M", _ROWS, dtypes=["bf16"])
def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(1).clamp(min=1e-6) / 448
    return (x.float() / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale
