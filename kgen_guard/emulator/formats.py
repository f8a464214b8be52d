"""Number formats that NumPy lacks. A bf16 or fp8 value is held as its bits."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton.runtime import interpreter

Array = NDArray[Any]

_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_STORAGE: dict[str, np.dtype[Any]] = {}


def storage_type(dtype: Any) -> np.dtype[Any]:
    """Return the NumPy type that holds a scalar Triton type."""
    if dtype.name not in _STORAGE:
        _STORAGE[dtype.name] = interpreter._get_np_dtype(dtype)
    return _STORAGE[dtype.name]


def broadcast(data: Array, shape: tuple[int, ...]) -> Array:
    """Return `np.broadcast_to(data, shape)`, which is slow even where it has nothing to do."""
    return data if data.shape == shape else np.broadcast_to(data, shape)


@cache
def _fp8_values(name: str) -> Array:
    return torch.arange(256, dtype=torch.uint8).view(_FP8[name]).float().numpy()


def values(handle: Any) -> Array:
    """Return a handle's numbers, in a type that NumPy can compute with."""
    name = handle.dtype.name
    data: Array = handle.data
    if name == "bf16":
        return np.left_shift(data, 16, dtype=np.uint32).view(np.float32)
    if name in _FP8:
        return _fp8_values(name)[data]
    return data


def stored(numbers: Array, dtype: Any, toward_zero: bool = False) -> Array:
    """Round numbers to `dtype`, to nearest even unless told otherwise."""
    if dtype.name == "bf16":
        bits = numbers.astype(np.float32, copy=False).view(np.uint32)
        if not toward_zero:
            bits = bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)
        return np.where(np.isnan(numbers), np.uint16(0x7FFF), (bits >> 16).astype(np.uint16))
    if dtype.name in _FP8:
        limit = torch.finfo(_FP8[dtype.name]).max
        saturated = torch.tensor(np.clip(numbers, -limit, limit))
        return saturated.to(_FP8[dtype.name]).view(torch.uint8).numpy()
    result = numbers.astype(storage_type(dtype), copy=False)
    if toward_zero:
        result = np.where(np.abs(result) > np.abs(numbers), np.nextafter(result, 0 * result), result)
    return result


def as_integers(numbers: Array, dtype: Any) -> Array:
    """Convert floats to an integer `dtype` as PTX's `cvt` does: toward zero, and saturating.

    Triton converts to no fewer than 16 bits, so a byte wraps around. NaN becomes 0, or the top bit alone if either
    type has 64 bits.
    """
    target = storage_type(dtype)
    wide = np.dtype(f"{target.kind}{max(target.itemsize, 2)}")
    limits, exact = np.iinfo(wide), numbers.astype(np.float64)
    past_the_top = limits.max + 1.0  # Unlike the largest integer, this is a float64.
    integers = np.clip(np.nan_to_num(exact), limits.min, np.nextafter(past_the_top, 0)).astype(wide)
    integers = np.where(exact >= past_the_top, wide.type(limits.max), integers)
    if 8 in (numbers.itemsize, wide.itemsize):
        integers = np.where(np.isnan(exact), ~wide.type(2 ** (limits.bits - 1) - 1), integers)
    return integers.astype(target)


def truncated_to_tf32(numbers: Array) -> Array:
    """Clear the low 13 bits of fp32 operands, which a tensor core ignores."""
    return (numbers.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def flushed(numbers: Array) -> Array:
    """Replace subnormal fp32 numbers with zero, as the GPU's `.ftz` instructions do."""
    if numbers.dtype != np.float32:
        return numbers
    return np.where(np.abs(numbers) < np.finfo(np.float32).tiny, 0 * numbers, numbers)
