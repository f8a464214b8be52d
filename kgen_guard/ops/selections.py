"""Finds out which values the indices that a reference returns were chosen from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kgen_guard.toolchain.dispatch import OpMode, op_name

_FIRST_OF_EQUALS = ("argmax", "argmin", "max", "min")
_SELECTIONS = (*_FIRST_OF_EQUALS, "topk", "sort", "median", "kthvalue")


@dataclass(frozen=True)
class Selection:
    pick: Callable[[Tensor], Tensor]
    """Gives the values that indices select, with NaN for an index that is out of range or repeated."""
    source: Tensor
    promises_first: bool
    """Whether torch says that the first of equal values is taken, as for argmax. For topk it does not."""


class Selections(OpMode):
    """Remembers the last operator that chose indices, such as argmax or topk."""

    def __init__(self) -> None:
        super().__init__()
        self._last: tuple[Tensor, int | None, Tensor, bool] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        indices = tree_leaves(result)[-1] if op_name(func) in _SELECTIONS else None
        if isinstance(indices, Tensor) and indices.dtype == torch.int64:
            named = {arg.name: arg.default_value for arg in func._schema.arguments}
            named |= {**dict(zip(named, args, strict=False)), **(kwargs or {})}
            self._last = (
                args[0],
                named.get("dim"),
                indices,
                op_name(func) in _FIRST_OF_EQUALS or bool(named.get("stable")),
            )
        return result

    def picker(self, outputs: list[Tensor]) -> Selection | None:
        """Return that operator's selection, if its indices are the only integer output."""
        integers = [y for y in outputs if not y.is_floating_point()]
        if (
            self._last is None
            or len(integers) != 1
            or not torch.equal(integers[0].flatten().long(), self._last[2].flatten())
        ):
            return None
        source, dim, chosen, promises_first = self._last
        if dim is None:
            source, dim = source.flatten(), 0
        shape = list(source.shape)
        shape[dim] = chosen.numel() * source.shape[dim] // source.numel()

        def pick(indices: Tensor) -> Tensor:
            index = indices.long().reshape(shape)
            valid = (index >= 0) & (index < source.shape[dim])
            # A top-k that names one element twice has not picked k elements.
            valid &= (index.sort(dim).values.diff(dim=dim) != 0).all(dim, keepdim=True)
            picked = source.gather(dim, index.where(valid, 0)).double()
            return picked.masked_fill(~valid, torch.nan).reshape(indices.shape)

        return Selection(pick, source, promises_first)
