"""Handles references that round to integers or to fp8, whose results jump by a step at each boundary.

A correct kernel may land on the other side of a boundary only where the true value is within its own rounding
error of that boundary. So that error is measured at each such operator, apart from the jump that it can cause.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kgen_guard.toolchain.dispatch import OpMode, computes, op_name, quantises
from kgen_guard.toolchain.floats import is_fp8, roundoff_of

_REACH = 8
"""How many times the largest measured error a value may be from a boundary, and still be rounded either way."""


class Quantisers:
    """The quantising operators of one case, in the order in which the reference calls them."""

    def __init__(self) -> None:
        self._operands: list[Tensor] = []
        self._results: list[Tensor] = []
        self._errors: list[Tensor | None] = []
        """How far each operand moves under rounding. None where any kernel computes it exactly."""

    def recording(self, narrowest: torch.dtype) -> OpMode:
        """Return a mode for the exact run, which notes each operator's operand and result.

        `narrowest` is the dtype to which a kernel may round its intermediates.
        """

        def record(mode: _Intercept, x: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
            result = apply(x)
            self._operands.append(x.clone())
            self._results.append(result.clone())
            is_exact = mode.all_exact or bool((x == x.round()).all() and not result.is_floating_point())
            self._errors.append(None if is_exact else torch.zeros_like(x))
            return result

        return _Intercept(record, narrowest)

    def replaying(self) -> OpMode:
        """Return a mode for a run with rounding errors. Each operator notes its error and gives the exact result."""

        def replay(mode: _Intercept, x: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
            result = apply(x)
            if not self._matches(mode.count, x):
                return result
            if (error := self._errors[mode.count]) is not None:
                torch.fmax(error, (x - self._operands[mode.count]).abs_(), out=error)
            return self._results[mode.count].to(result.dtype, copy=True)

        return _Intercept(replay)

    def nudged(self, direction: float, growth: float) -> OpMode:
        """Return a mode that moves each operand up or down by as much as rounding could, and at most one step."""

        def nudge(mode: _Intercept, x: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
            error = self._errors[mode.count] if self._matches(mode.count, x) else None
            if error is None:
                return apply(x)
            dtype = self._results[mode.count].dtype
            step = x.abs() * roundoff_of(dtype) if is_fp8(dtype) else torch.ones_like(x)
            return apply(x + direction * torch.minimum(_REACH * growth * error, step))

        return _Intercept(nudge)

    def _matches(self, position: int, x: Tensor) -> bool:
        """Return whether this is the operator that was recorded, as it may not be if control flow depends on values."""
        return position < len(self._operands) and self._operands[position].shape == x.shape


class _Intercept(OpMode):
    """Hands each quantising operator to `handle`, with its operand and a function that applies it to another."""

    def __init__(
        self,
        handle: Callable[[_Intercept, Tensor, Callable[[Tensor], Tensor]], Tensor],
        narrowest: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._handle, self._narrowest, self.count = handle, narrowest, -1
        self.all_exact = narrowest is not None
        """Whether `narrowest` holds every result so far exactly, however a kernel computes it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if quantises(func, args, kwargs):
            self.count += 1
            result = self._handle(self, args[0], lambda x: func(x.clone(), *args[1:], **kwargs))
            return args[0].copy_(result) if func._schema.is_mutable else result
        result = func(*args, **kwargs)
        if self.all_exact and computes(func) and isinstance(result, Tensor) and result.dtype == torch.float64:
            # A kernel may multiply by a reciprocal, which is exact only for a power of two.
            divides = op_name(func) == "div" and not (type(args[1]) in (int, float) and math.frexp(args[1])[0] == 0.5)
            self.all_exact = not divides and bool((result.to(self._narrowest) == result).all())
        return result
