"""Two measures of floating-point tensors that ops and budgets share."""

import math

import torch
from torch import Tensor


def rms(x: Tensor) -> float:
    """Return the root mean square, with non-finite elements taken as zero."""
    return float(x.nan_to_num(0, 0, 0).norm()) / math.sqrt(max(x.numel(), 1))


def roundoff_of(dtype: torch.dtype) -> float:
    """Return the largest relative error of rounding a number to `dtype`."""
    return torch.finfo(dtype).eps / 2
