"""Random rounding errors, injected to measure how much of them a problem amplifies."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kgen_guard.ops.base import VoidProbe
from kgen_guard.toolchain.dispatch import PRODUCTS, OpMode, makes_new_values, op_name

FP32_ROUNDOFF = 2.0**-24
TF32_ROUNDOFF = 2.0**-11

# Kernels build these from terms of size 1, as in tanh(x) = 2 sigmoid(2x) - 1, so near zero their error is
# absolute. The gated ones multiply such a function by x.
_NEAR_ONE = frozenset({"tanh", "erf", "elu", "celu", "expm1", "log1p", "softplus", "log_sigmoid_forward", "log"})
_GATED = frozenset({"gelu", "mish"})
_REACH = 1.7
"""Uniform noise between minus and plus this has a root mean square of about 1."""


def jitter(x: Tensor, roundoff: float, source: torch.Generator) -> Tensor:
    """Return `x` with relative errors whose root mean square is about `roundoff`."""
    return torch.empty_like(x).uniform_(1 - _REACH * roundoff, 1 + _REACH * roundoff, generator=source).mul_(x)


class InjectRounding(OpMode):
    """Jitters the result of every torch op, as storing it in a narrower dtype would, and the operands of every
    product of matrices, as narrowing them for tensor cores would. A roundoff of 0 leaves those alone.
    """

    def __init__(
        self, of_layers: float, of_products: float, largest: float, source: torch.Generator, dtype: torch.dtype
    ) -> None:
        """No result may exceed `largest`. `dtype` is the one that the reference is computed in."""
        super().__init__()
        self._of_layers, self._of_products = of_layers, of_products
        self._largest, self._source, self._dtype = largest, source, dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op_name(func)
        if self._of_products and (name in PRODUCTS or name in ("mv", "convolution") or "attention" in name):
            args = [self._round_operand(x) if isinstance(x, Tensor) else x for x in args]
        result = func(*args, **(kwargs or {}))
        if not (self._of_layers and makes_new_values(func)):
            return result
        if isinstance(result, Tensor):  # A reference that loops in Python comes here thousands of times.
            return self._round_result(result, name, args)
        return tree_map_only(Tensor, lambda x: self._round_result(x, name, args), result)

    def _round_operand(self, x: Tensor) -> Tensor:
        return jitter(x, self._of_products, self._source) if x.dtype == self._dtype else x

    def _round_result(self, x: Tensor, name: str, args: Any) -> Tensor:
        if x.dtype != self._dtype or x.is_meta or not x.numel():
            return x
        # Reading the maximum waits for the GPU, so it is skipped where nothing can overflow.
        if self._largest < math.inf and x.nan_to_num(0, 0, 0).abs_().max() > self._largest:
            raise VoidProbe("a layer of the reference overflows in this dtype")
        x = jitter(x, self._of_layers, self._source)
        if name in _NEAR_ONE or name in _GATED:
            size = args[0].nan_to_num(0, 0, 0).abs_() if name in _GATED else 1
            x += torch.empty_like(x).uniform_(-_REACH, _REACH, generator=self._source) * FP32_ROUNDOFF * size
        return x
