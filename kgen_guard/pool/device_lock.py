"""Who may use a GPU: any number of verifications together, or one timing alone."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kgen_guard.pool.process import POLL_SECONDS


class DeviceLock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: list[tuple[object, bool]] = []
        """Those on the GPU and those waiting for it, in order of arrival, with whether each must be alone."""

    @contextmanager
    def take(self, alone: bool, check: Callable[[], None]) -> Iterator[None]:
        """`check` raises to give up waiting."""
        ticket = (object(), alone)
        try:
            with self._changed:
                self._line.append(ticket)
                while any(alone or other for _, other in self._line[: self._line.index(ticket)]):
                    check()
                    self._changed.wait(POLL_SECONDS)
            yield
        finally:
            with self._changed:
                self._line.remove(ticket)
                self._changed.notify_all()


_by_device: dict[str, DeviceLock] = {}
os.register_at_fork(after_in_child=_by_device.clear)


def lock_for(device: str) -> DeviceLock:
    """The same for every pool in this process."""
    return _by_device.setdefault(device, DeviceLock())
