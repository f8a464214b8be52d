"""Global memory for emulated kernels: every access is bounds-checked, and stores can be undone."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kgen_guard.core.chips import VECTOR_BYTES
from kgen_guard.emulator.formats import Array, broadcast


@dataclass(frozen=True)
class Buffer:
    name: str
    start: int
    size: int

    @classmethod
    def of_storage(cls, name: str, storage: torch.UntypedStorage) -> Buffer:
        return cls(name, storage.data_ptr(), storage.nbytes())

    def cells(self, dtype: np.dtype[Any]) -> Array:
        raw = (ctypes.c_char * self.size).from_address(self.start)
        return np.frombuffer(memoryview(raw), dtype, self.size // dtype.itemsize)

    def pads(self, addresses: Array) -> bool:
        """Return whether all the addresses lie between the buffer's end and the end of its last aligned vector."""
        end = self.start + self.size
        return bool(end <= addresses.min() and addresses.max() < end + -end % VECTOR_BYTES)

    def distance(self, address: int) -> int:
        return max(self.start - address, address - (self.start + self.size - 1), 0)


class Memory:
    """The buffers that one launch may touch. A stray access is reported and has no effect."""

    def __init__(self, buffers: Iterable[Buffer], report: Callable[[str, bool], None], poison: int) -> None:
        """`report` is also told whether a load stays inside a buffer's last vector. Such a load reads `poison`."""
        self._buffers = [buffer for buffer in buffers if buffer.size]
        self._report, self._poison = report, poison
        self._views: dict[tuple[int, int, np.dtype[Any]], Array] = {}
        self._before: dict[int, tuple[Array, Array]] | None = None

    def load(self, pointers: Array, mask: Array | None, other: Array | None, dtype: np.dtype[Any]) -> Array:
        shape = _common_shape(pointers, mask, other)
        parts = self._resolve("load", pointers, mask, shape, dtype)
        if parts and parts[0][2] is ...:
            cells, index, _ = parts[0]
            return cells.take(index)
        result = np.empty(shape, dtype)
        result[...] = 0 if other is None else other
        for cells, index, lanes in parts:
            result[lanes] = cells.take(index)
        return result

    def store(self, pointers: Array, mask: Array | None, data: Array) -> None:
        shape = _common_shape(pointers, mask, data)
        for cells, index, lanes in self._resolve("store", pointers, mask, shape, data.dtype):
            self._save(cells)
            cells[index] = broadcast(data, shape)[lanes]

    def update(self, pointers: Array, mask: Array | None, combine: Callable[..., Array], *data: Array) -> Array:
        """Atomically set each cell to `combine(old, *data)`, lane by lane. Returns the old values."""
        shape = _common_shape(pointers, mask, *data)
        result = np.zeros(shape, data[0].dtype)
        for cells, places, lanes in self._resolve("atomic", pointers, mask, shape, result.dtype):
            index = places.ravel()
            self._save(cells)
            operands = [broadcast(operand, shape)[lanes].ravel() for operand in data]
            old = np.empty(index.size, result.dtype)
            for group in _conflict_free_groups(index):
                old[group] = cells[index[group]]
                cells[index[group]] = combine(old[group], *(operand[group] for operand in operands))
            result[lanes] = old.reshape(places.shape)
        return result

    def begin(self, undoable: bool) -> None:
        self._before = {} if undoable else None

    def roll_back(self) -> None:
        """Restore every buffer to what it held at `begin`. Latest first, in case two overlap."""
        for cells, old in reversed((self._before or {}).values()):
            cells[:] = old

    def _save(self, cells: Array) -> None:
        """Copy a buffer before its first store. Unlike a log of stores, that stays small in a long loop."""
        if self._before is not None and id(cells) not in self._before:
            self._before[id(cells)] = (cells, cells.copy())

    def _resolve(
        self, action: str, pointers: Array, mask: Array | None, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> list[tuple[Array, Array, Any]]:
        """Split an access by buffer, into its cells, the indices into them and the lanes concerned (`...` for all)."""
        addresses = broadcast(pointers.view(np.int64), shape)
        lanes: Any = ... if mask is None or mask.all() else broadcast(mask, shape)
        active = addresses[lanes]
        if not active.size:
            return []
        shift, first = dtype.itemsize.bit_length() - 1, active.item(0)
        for buffer in self._buffers:
            if 0 <= first - buffer.start < buffer.size:
                offsets = active - buffer.start
                # Read as unsigned, an offset below the buffer is larger than any inside it.
                if int(offsets.view(np.uint64).max()) + dtype.itemsize <= buffer.size:
                    offsets >>= shift
                    return [(self._cells(buffer, dtype), offsets, lanes)]
        parts, stray = [], np.zeros(shape, bool)
        stray[lanes] = True
        for buffer in self._buffers:
            end = buffer.start + buffer.size - dtype.itemsize
            inside = stray & (addresses >= buffer.start) & (addresses <= end)
            if inside.any():
                parts.append((self._cells(buffer, dtype), (addresses[inside] - buffer.start) >> shift, inside))
                stray &= ~inside
        if stray.any():
            outside = addresses[stray]
            is_vector_read = action == "load" and any(buffer.pads(outside) for buffer in self._buffers)
            self._report(self._describe(action, int(outside[0]), int(active.min()), dtype.itemsize), is_vector_read)
            if is_vector_read:
                poison = np.full(dtype.itemsize, self._poison, np.uint8).view(dtype)
                parts.append((poison, np.zeros_like(outside), stray))
        return parts

    def _cells(self, buffer: Buffer, dtype: np.dtype[Any]) -> Array:
        key = buffer.start, buffer.size, dtype
        if key not in self._views:
            self._views[key] = buffer.cells(dtype)
        return self._views[key]

    def _describe(self, action: str, address: int, lowest: int, itemsize: int) -> str:
        if not self._buffers:
            return f"a {action} touches memory that belongs to no tensor"
        buffer = min(self._buffers, key=lambda b: min(b.distance(address), b.distance(lowest)))
        if buffer.distance(address) > 64 * buffer.size + 2**20:
            return f"a {action} touches memory far outside every tensor"
        element, count = (address - buffer.start) // itemsize, buffer.size // itemsize
        return f"a {action} touches element {element} of {buffer.name}, which has {count} elements"


def _common_shape(*arrays: Array | None) -> tuple[int, ...]:
    """Return the broadcast shape. Operands differ only in axis 0, which is 1 if all programs share a value."""
    return max([array.shape for array in arrays if array is not None])


def _conflict_free_groups(index: Array) -> list[Array]:
    """Split lanes into groups that touch no cell twice, such that each cell sees its lanes in order."""
    order = np.argsort(index, kind="stable")
    ordered = index[order]
    rank = np.arange(index.size) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(rank, kind="stable")], np.cumsum(np.bincount(rank))[:-1])
