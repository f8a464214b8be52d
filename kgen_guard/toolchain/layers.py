"""Measures a torch operator's work and sketches its values, in the same way for a reference and a candidate."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from pydantic import BaseModel, Field
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kgen_guard.toolchain.dispatch import PRODUCTS, op_name

_QUANTILES = 33
_REARRANGING = frozenset(
    {"cat", "stack", "repeat", "repeat_interleave", "constant_pad_nd", "flip", "roll", "index", "index_select"}
)
_THREE_PASSES = ("softmax", "logsumexp", "layer_norm", "group_norm", "batch_norm", "rms_norm")


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def rearranges(func: Any, args: Any) -> bool:
    """Return whether the operator only puts values into another order, as opposed to copying them as they lie."""
    name = op_name(func)
    if name in ("clone", "copy"):
        return not all(x.is_contiguous() for x in tensors_in(args))
    return name in _REARRANGING


def work_of(func: Any, args: Any, operands: list[Tensor], result: Any) -> int:
    """Return an operator's work: one for each multiply-add of a product, and otherwise for each element and pass.

    A fused operator gets the fewest passes that it can be written in, so spelling it out never looks like less work.
    """
    name, results = op_name(func), tensors_in(result)
    largest = max((x.numel() for x in (*operands, *results)), default=0)
    if name.startswith("_foreach"):
        return sum(x.numel() for x in tensors_in(args[0]))
    if not (results and operands and largest):
        return largest
    made = results[0].numel()
    if name == "_trilinear":
        return made * max(math.prod(operands[1].shape[1:]), 1)
    if name in ("_cdist_forward", "_euclidean_dist"):
        return made * operands[0].shape[-1]
    if name == "addbmm":
        return made * (len(operands[1]) * operands[1].shape[-1] + 1)
    if name in PRODUCTS:
        return made * (operands[-2].shape[-1] + len(operands) - 2)
    if name.endswith("_mm") and operands[0].ndim:
        return made * operands[0].shape[-1]
    if "conv" in name and len(operands) > 1 and operands[1].ndim > 2:
        is_transposed = args[6] if name.endswith("convolution") and len(args) > 8 else "transpose" in name
        positions = operands[0].numel() if is_transposed else made
        return positions * math.prod(operands[1].shape[1:]) + made * (len(operands) > 2)
    if "attention" in name and len(operands) > 2 and min(x.ndim for x in operands[:3]) > 1:
        query, key, value = operands[:3]
        return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1] + 3)
    return largest * (3 if any(word in name for word in _THREE_PASSES) else 1)


class Sketch(BaseModel):
    """A tensor's size and quantiles. They stay the same when it is copied, reshaped or transposed."""

    elements: int
    quantiles: list[float] = Field(min_length=_QUANTILES, max_length=_QUANTILES)

    @classmethod
    def of(cls, x: Tensor) -> Sketch:
        """Sketch a dense tensor that is not empty. What is not finite counts as 0."""
        values = x.detach().real if x.is_complex() else x.detach()
        ordered = values.flatten().float().nan_to_num(0, 0, 0).sort().values
        at = [(len(ordered) - 1) * step // (_QUANTILES - 1) for step in range(_QUANTILES)]
        return cls(elements=len(ordered), quantiles=ordered[at].tolist())

    @property
    def is_constant(self) -> bool:
        return self.quantiles[0] == self.quantiles[-1]

    def is_copy_of(self, other: Sketch, dtype: torch.dtype) -> bool:
        """Return whether these are the other's values, cast to `dtype` if that is a floating one."""
        if self.elements != other.elements:
            return False
        rounded = torch.tensor(other.quantiles, dtype=torch.float32, device="cpu")
        return self.quantiles == (rounded.to(dtype).float() if dtype.is_floating_point else rounded).tolist()

    def distance_to(self, other: Sketch) -> float:
        """Return the largest difference of a quantile, over the other's largest magnitude."""
        if self.elements != other.elements:
            return math.inf
        difference = max(abs(a - b) for a, b in zip(self.quantiles, other.quantiles, strict=True))
        return difference / (max(map(abs, other.quantiles)) or 1.0)


def is_rescaled(y: Tensor, sources: Iterable[Sketch], tolerance: float) -> bool:
    """Return whether `y` is `a * x + b` for some numbers `a` and `b`, and an `x` among the sources."""
    alike = [x for x in sources if x.elements == y.numel() >= _QUANTILES and not x.is_constant]
    if not (alike and y.is_floating_point()):
        return False
    either_sign = [_from_0_to_1(sketch) for sketch in (Sketch.of(y), Sketch.of(-y.float())) if not sketch.is_constant]
    return any(sketch.distance_to(_from_0_to_1(x)) <= tolerance for sketch in either_sign for x in alike)


def _from_0_to_1(sketch: Sketch) -> Sketch:
    low, high = sketch.quantiles[0], sketch.quantiles[-1]
    return Sketch(elements=sketch.elements, quantiles=[(value - low) / (high - low) for value in sketch.quantiles])


def can_sketch(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return is_plain and not (x.is_meta or x.is_nested or x.is_quantized) and x.numel() > 0
