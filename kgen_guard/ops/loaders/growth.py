"""Estimates a reference's work at any size, from a few runs at small ones."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kgen_guard.ops.loaders.kernelbench.tracing import PRODUCTS_PER_ELEMENT, reduced_length
from kgen_guard.ops.signature import Sizes
from kgen_guard.toolchain.dispatch import PRODUCTS, OpMode, computes, op_name

Amounts = Counter[tuple[str, str]]
"""How much of a kind (elements, products, calls, length or tensor) one operator or tensor accounts for."""
_WORK_PER_UNIT = {"elements": 1 / 16, "products": 1 / PRODUCTS_PER_ELEMENT, "calls": 64}
_STEEPEST = 3


class Meter(OpMode):
    """Adds up what each operator does."""

    def __init__(self) -> None:
        super().__init__()
        self.amounts: Amounts = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), op_name(func)
        given, made = ([x for x in tree_leaves(tree) if isinstance(x, Tensor)] for tree in (args, result))
        self.amounts["calls", name] += 1
        if not func.is_view:
            self.amounts["elements", name] += sum(y.numel() for y in made)
        if computes(func) and given and made:
            length = reduced_length(name, args, given, made)
            self.amounts["length", name] = max(self.amounts["length", name], length)
            if name in PRODUCTS or name == "convolution":
                self.amounts["products", name] += length * made[0].numel()
        return result


class Growth:
    """Takes each amount to be a product of powers of the axes. A loop over tokens thus counts, as a product does."""

    def __init__(self, runs: Sequence[tuple[Sizes, Amounts]]) -> None:
        """The first run is the one that the others differ from."""
        self._sizes, first = runs[0]
        self._keys = [key for key, amount in first.items() if amount]
        self._amounts = np.array([first[key] for key in self._keys], dtype=float)
        self._powers = np.zeros((len(self._sizes), len(self._keys)))
        if len(runs) > 1:
            steps = np.array([self._steps(sizes) for sizes, _ in runs[1:]])
            changes = np.log([[(run[key] or first[key]) / first[key] for key in self._keys] for _, run in runs[1:]])
            self._powers = np.linalg.lstsq(steps, changes, rcond=None)[0].clip(0, _STEEPEST)

    def work(self, sizes: Sizes) -> int:
        """Return the largest tensor's elements, or an equivalent for the arithmetic."""
        totals = (per_unit * sum(self._estimates(sizes, kind)) for kind, per_unit in _WORK_PER_UNIT.items())
        return round(max(*totals, *self._estimates(sizes, "tensor")))

    def largest_tensor(self, sizes: Sizes) -> int:
        """Return `work` without the arithmetic. Intermediates count by a share of all that the reference makes."""
        made = _WORK_PER_UNIT["elements"] * sum(self._estimates(sizes, "elements"))
        return round(max([made, *self._estimates(sizes, "tensor")]))

    def calls(self, sizes: Sizes) -> int:
        """Return how many operators the reference calls."""
        return round(sum(self._estimates(sizes, "calls")))

    def reduced_length(self, sizes: Sizes) -> int:
        return round(max(self._estimates(sizes, "length"), default=1))

    def lengthens_a_sum(self, axis: str) -> bool:
        powers = self._powers[list(self._sizes).index(axis)]
        return any(kind == "length" and power > 0.5 for (kind, _), power in zip(self._keys, powers, strict=True))

    def _steps(self, sizes: Sizes) -> list[float]:
        return [math.log(sizes[name] / size) for name, size in self._sizes.items()]

    def _estimates(self, sizes: Sizes, kind: str) -> list[float]:
        amounts = self._amounts * np.exp(np.array(self._steps(sizes)) @ self._powers)
        return [float(amount) for key, amount in zip(self._keys, amounts, strict=True) if key[0] == kind]
