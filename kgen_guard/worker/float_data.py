"""Follows floating-point data through one call, also while it is held in tensors of other dtypes."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from kgen_guard.toolchain.dispatch import op_name
from kgen_guard.toolchain.layers import can_sketch, tensors_in

_CONVERSIONS = ("view", "_to_copy", "copy")


class FloatData:
    """Tells indices and counts from integers that are the bits or the rounded values of floats."""

    def __init__(self) -> None:
        self._as_integers: WeakSet[torch.UntypedStorage] = WeakSet()

    def is_in(self, x: Tensor) -> bool:
        """Return whether a tensor holds floating-point data, in whatever dtype."""
        return x.is_floating_point() or x.is_complex() or self.is_in_integers(x)

    def is_in_integers(self, x: Tensor) -> bool:
        return bool(self._as_integers) and _is_integer(x) and _storage(x) in self._as_integers

    def follow(self, func: Any, args: Any, result: Any) -> None:
        """Note an operator's result if it holds integers that come from floats."""
        if not (isinstance(result, Tensor) and _is_integer(result)):
            return
        operands = tensors_in(args)
        # Floats of one byte are viewed as integers merely because few operators take them.
        converts = op_name(func) in _CONVERSIONS and any(x.is_floating_point() and x.itemsize > 1 for x in operands)
        if converts or any(map(self.is_in_integers, operands)):
            self._as_integers.add(_storage(result))


def _is_integer(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool) and can_sketch(x)


def _storage(x: Tensor) -> torch.UntypedStorage:
    with torch._C.DisableTorchFunction():
        return x.untyped_storage()
