"""Keeps the oracle's most recent results, so that a second candidate for an op costs no oracle runs."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any, TypeVar

from torch import Tensor

_T = TypeVar("_T")
_ENTRY_BYTES = 4096
"""What an entry is taken to need beside its tensors."""


class ResultCache:
    """Drops the results that were used longest ago, once their tensors take more than `most_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self._entries: OrderedDict[object, tuple[Any, int]] = OrderedDict()
        self._spare_bytes = most_bytes
        self._lock = threading.Lock()

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def get(self, key: object, compute: Callable[[], _T]) -> _T:
        """Return the result that is kept under `key`, or else compute and keep it."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                found: _T = self._entries[key][0]
                return found
        value = compute()
        size = _ENTRY_BYTES + _tensor_bytes(value)
        with self._lock:
            if key not in self._entries:
                self._entries[key] = (value, size)
                self._spare_bytes -= size
            while self._spare_bytes < 0:
                self._spare_bytes += self._entries.popitem(last=False)[1][1]
        return value


def _tensor_bytes(value: object) -> int:
    """Return the memory of the tensors in nested mappings and dataclasses."""
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes()
    if isinstance(value, Mapping):
        return sum(map(_tensor_bytes, value.values()))
    return _tensor_bytes(vars(value)) if is_dataclass(value) else 0
