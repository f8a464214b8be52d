"""Keeps the judge's many small tensor operations on one core."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
_callers_settings: list[int] = []


@contextmanager
def single_threaded() -> Iterator[None]:
    """OpenMP threads spin while they wait for each other, which on a busy machine costs a factor of ten."""
    with _lock:
        _callers_settings.append(_callers_settings[0] if _callers_settings else torch.get_num_threads())
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            torch.set_num_threads(_callers_settings.pop())
