"""Decides who may use a GPU: any number of verifications together, or one step alone."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from kgen_guard.pool.process import POLL_SECONDS, Check


class DeviceLock:
    def __init__(self) -> None:
        self.used_for_timing = False
        self.opening_ahead: WeakSet[Any] = WeakSet()
        """The processes that may open a CUDA context on this GPU even while they do not hold the lock."""
        self._changed = threading.Condition()
        self._queue: list[tuple[object, bool]] = []
        """Those on the GPU and those waiting for it, in turn, with whether each must be alone."""

    @contextmanager
    def take(self, alone: bool, check: Check) -> Iterator[None]:
        """Wait for the GPU. To be `alone` on it, also stop the processes that open contexts ahead."""
        ticket = (object(), alone)
        try:
            with self._changed:
                self._queue.insert(self._place_for(alone), ticket)
                while any(alone or other for _, other in self._queue[: self._queue.index(ticket)]):
                    check()
                    self._changed.wait(POLL_SECONDS)
            while alone and self.opening_ahead:
                self.opening_ahead.pop().stop()
            yield
        finally:
            with self._changed:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def _place_for(self, alone: bool) -> int:
        """Return a newcomer's place in the queue. Those who must be alone stand together, so the GPU empties once."""
        lone = [place for place, (_, other) in enumerate(self._queue) if other]
        return lone[-1] + 1 if alone and lone else len(self._queue)


_by_device: dict[str, DeviceLock] = {}
os.register_at_fork(after_in_child=_by_device.clear)


def lock_for(device: str) -> DeviceLock:
    """Return the lock that every pool in this process uses for a local device."""
    return _by_device.setdefault(device, DeviceLock())
