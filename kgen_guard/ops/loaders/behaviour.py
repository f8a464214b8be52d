"""Watches one call of a user's reference, to learn which dtypes it computes in and what its integers mean."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kgen_guard.core.records import IntegerPattern
from kgen_guard.ops import integers
from kgen_guard.toolchain.dispatch import OpMode, op_name, quantises

_INDEXING = ("index", "gather", "scatter", "embedding", "take", "nll_loss", "one_hot", "bincount")
_MEASURING = ("_local_scalar_dense", "lt", "le", "gt", "ge", "repeat_interleave")
_SENTINEL_ARGUMENTS = ("ignore_index", "padding_idx")


class Behaviour(OpMode):
    """Follows each integer input through the operators that use it."""

    def __init__(self, inputs: Mapping[str, Any], source: str) -> None:
        """`source` is the reference's code. A sentinel counts only if that names it, and not as torch's default."""
        super().__init__()
        self._source = source
        self._inputs = {name: x.clone() for name, x in inputs.items() if _is_integer(x) and x.dtype != torch.bool}
        # The tensors are kept, so that no other takes their addresses.
        self._origins = {_address(inputs[name]): (inputs[name], {name}) for name in self._inputs}
        self._indices: set[str] = set()
        self._lengths: set[str] = set()
        self._compared: set[str] = set()
        self.sentinels: dict[str, int] = {}
        self.dtypes: set[torch.dtype] = set()
        """The floating dtypes of every operand and result."""
        self.quantises = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        behaviour = self

        class Lists(TorchFunctionMode):
            """`tolist` reads a tensor without calling an operator."""

            def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if func is Tensor.tolist:
                    behaviour._lengths |= behaviour._origins_of(args)
                return func(*args, **(kwargs or {}))

        with Lists(), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), op_name(func)
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
        self.dtypes |= {x.dtype for x in tensors if x.is_floating_point()}
        self.quantises |= quantises(func, args, kwargs or {})
        origins = self._origins_of(args)
        if name.startswith(_INDEXING):
            self._indices |= origins if name in ("one_hot", "bincount") else self._origins_of(args[1:])
            origins = self._origins_of(args[:1])
        elif name in _MEASURING:
            self._lengths |= origins
        elif name in ("eq", "ne"):
            self._compared |= origins
        self._note_sentinel(func, args)
        for y in tree_leaves(result):
            if origins and _is_integer(y):
                self._origins[_address(y)] = (y, origins | self._origins_of([y]))
        return result

    def integer_patterns(self, drawn: set[str]) -> dict[str, tuple[IntegerPattern, ...]]:
        """Return the patterns that keep each integer input valid. `drawn` names those that are drawn at random."""
        found = {}
        for name, x in self._inputs.items():
            chosen = list(integers.DRAWN) if name in drawn else []
            if name in self.sentinels:
                chosen.append("sentinel")
            if name in self._indices - self._lengths - drawn and len(x.unique()) == x.numel() > 1:
                chosen.append("shuffled")
            if name in self._lengths - self._indices and name not in self.sentinels and x.ndim == 1:
                if integers.are_offsets(x):
                    chosen += ["ragged", "empty"]
                elif bool((x > 0).all()) and int(x.max()) > 1:
                    chosen += ["ragged", "short", "zero"]
            if name not in self._indices | self._lengths | self._compared:
                chosen += ["signed", "extreme"] if x.dtype.is_signed else ["extreme"]
            found[name] = tuple(chosen)
        return found

    def _note_sentinel(self, func: Any, args: Any) -> None:
        """Note a value that marks an entry as unused: one that torch is told to skip, or a negative one tested for."""
        name, values = (
            op_name(func),
            dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)),
        )
        sentinel = next((values[key] for key in _SENTINEL_ARGUMENTS if key in values and key in self._source), None)
        operand = args[1] if len(args) > 1 and type(args[1]) is int else None
        if name in ("eq", "ne") and operand is not None and operand < 0:
            sentinel = operand
        elif name in ("ge", "lt") and operand == 0:
            sentinel = -1
        if sentinel is not None and (name != "embedding" or sentinel >= 0):
            signed = (origin for origin in self._origins_of(args) if self._inputs[origin].dtype.is_signed)
            self.sentinels |= dict.fromkeys(signed, sentinel)

    def _origins_of(self, operands: Any) -> set[str]:
        known = (self._origins.get(_address(x)) for x in tree_leaves(operands) if _is_integer(x))
        return {name for entry in known if entry for name in entry[1]}


def _is_integer(x: object) -> bool:
    return isinstance(x, Tensor) and not x.is_floating_point() and not x.is_complex() and x.layout == torch.strided


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
