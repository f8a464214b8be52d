"""Tells the values that a candidate's kernels make from those that torch makes, in any kernel language.

Each storage is remembered as torch last left it. If it differs when torch next reads it or the call returns it,
a kernel has written it. So several kernels in a row count as one, and one whose result nothing reads not at all.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kgen_guard.sandbox.protocol import MAX_TRACED, TracedValue, TraceOptions
from kgen_guard.toolchain.floats import rms
from kgen_guard.toolchain.layers import Sketch, can_sketch, is_rescaled, tensors_in
from kgen_guard.worker.buffers import fingerprint

_ROUNDING = 1e-5
_FEW_VALUES = 8
"""Tensors with no more different values than this, such as masks, can look alike by chance."""


@dataclass
class _Memory:
    storage: torch.UntypedStorage
    """Held, so that its address is not used again."""
    contents: Tensor
    by_kernel: bool


class Provenance:
    """Follows one call. Use its methods with torch's modes switched off."""

    def __init__(self, options: TraceOptions, inputs: Iterable[Tensor], weights: Iterable[Tensor]) -> None:
        self._options = options
        self._memories: dict[int, _Memory] = {}
        self._weights = [x for x in weights if can_sketch(x)]
        """Those that are not sketched yet. Most are never compared with anything."""
        self._known: list[Sketch] = []
        self.values: list[TracedValue] = []
        self.made(list(inputs))
        for x in self._weights:
            self._remember(x, by_kernel=False)

    def read(self, tensors: Any, writes_first: bool = False) -> Any:
        """Note what kernels have put into some tensors, and return them. If asked, new values come back spoilt."""
        given = tree_map_only(Tensor, self._read, tensors)
        if writes_first and isinstance(given[0], Tensor) and given[0] is not tensors[0]:
            return (tensors[0].copy_(given[0]), *given[1:])
        return given

    def made(self, result: Any, operands: Iterable[Tensor] = (), has_values: bool = True) -> None:
        """Note what a torch operator has returned. It may also have written to its operands."""
        for x in filter(can_sketch, operands):
            memory = self._memories.get(x.untyped_storage().data_ptr())
            self._remember(x, by_kernel=memory is not None and memory.by_kernel)
        for x in filter(can_sketch, tensors_in(result)):
            memory = self._memories.get(x.untyped_storage().data_ptr())
            is_part = x.numel() * x.element_size() < x.untyped_storage().nbytes()
            self._remember(x, by_kernel=is_part and memory is not None and memory.by_kernel)
            if has_values:
                self._known.append(Sketch.of(x))
                self._list(TracedValue(sketch=self._known[-1], maker="torch"))

    def _read(self, x: Tensor) -> Tensor:
        if not can_sketch(x):
            return x
        memory = self._memories.get(x.untyped_storage().data_ptr())
        if memory is None or not torch.equal(memory.contents, _contents(x)):
            self._remember(x, by_kernel=True)
        elif not memory.by_kernel:
            return x
        sketch = Sketch.of(x)
        self._known += [Sketch.of(weight) for weight in self._weights if weight.numel() == x.numel()]
        self._weights = [weight for weight in self._weights if weight.numel() != x.numel()]
        is_copy = any(sketch.is_copy_of(other, x.dtype) for other in self._known)
        digest = _digest(x)
        if is_copy:
            self._list(TracedValue(sketch=sketch, maker="copy", digest=digest))
        else:
            rescaled = len(set(sketch.quantiles)) > _FEW_VALUES and is_rescaled(x, self._known, _ROUNDING)
            self._list(TracedValue(sketch=sketch, maker="kernel", digest=digest, is_rescaled=rescaled))
        if is_copy or not self._options.spoil or digest in self._options.constants:
            return x
        return _spoilt(x)

    def _remember(self, x: Tensor, by_kernel: bool) -> None:
        storage = x.untyped_storage()
        self._memories[storage.data_ptr()] = _Memory(storage, _contents(x), by_kernel)

    def _list(self, value: TracedValue) -> None:
        """Keep a value, leaving half the room for those of kernels."""
        if len(self.values) < (MAX_TRACED // 2 if value.maker == "torch" else MAX_TRACED):
            self.values.append(value)


def _contents(x: Tensor) -> Tensor:
    return fingerprint(torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()))


def _digest(x: Tensor) -> str:
    data = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach()).view(-1).view(torch.uint8)
    return hashlib.sha256(data.numpy().data).hexdigest()[:16]


def _spoilt(x: Tensor) -> Tensor:
    """Return other values in the same layout. Integers become 0, which is valid as an index."""
    if not x.is_floating_point():
        return torch.zeros_like(x)
    wide = x.float()
    return (wide + torch.randn_like(wide) * 2 * (rms(wide) or 1.0)).to(x.dtype)
