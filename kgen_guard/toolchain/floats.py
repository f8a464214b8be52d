"""Facts about number formats and tensors that ops, budgets and gates share."""

import math

import torch
from torch import Tensor


def rms(x: Tensor) -> float:
    """Return the root mean square, with non-finite elements taken as zero."""
    if x.element_size() < 4 or not x.is_floating_point():
        x = x.double()
    return float(x.nan_to_num(0, 0, 0).norm()) / math.sqrt(max(x.numel(), 1))


def roundoff_of(dtype: torch.dtype) -> float:
    """Return the largest relative error of rounding a number to `dtype`."""
    return torch.finfo(dtype).eps / 2


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def bits(x: Tensor) -> Tensor:
    """Return the same memory as integers, so that NaN equals NaN and 0 differs from -0."""
    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
    return x.contiguous().view(kind)
