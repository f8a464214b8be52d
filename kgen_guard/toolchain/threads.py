"""Keeps the verifier's many small tensor operations on one core."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
_saved_counts: list[int] = []  # The original thread count, once for each caller that is inside.


@contextmanager
def single_threaded() -> Iterator[None]:
    """Run torch on one thread. OpenMP threads spin while they wait, which costs tenfold on a busy machine."""
    with _lock:
        _saved_counts.append(_saved_counts[0] if _saved_counts else torch.get_num_threads())
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            torch.set_num_threads(_saved_counts.pop())
