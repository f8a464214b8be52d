"""Finds work that a call leaves running when it returns, on another stream or in another thread."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _push_mode

from kgen_guard.emulator.fake_cuda import FakeCuda
from kgen_guard.emulator.streams import EmulatedStreams
from kgen_guard.sandbox.protocol import Incident
from kgen_guard.toolchain.compilation import COMPILER_THREADS
from kgen_guard.toolchain.dispatch import OpMode

_DELAY_CYCLES = 4_000_000
_MOST_DELAYS = 16
_GRACE_SECONDS, _DRAIN_SECONDS = 0.3, 5.0


class _GpuStreams:
    """Delays work on a side stream by about 2 ms. If the caller's stream finishes first, it did not wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._default = device, torch.cuda.default_stream(device)
        self._finishes: list[Any] = []

    def begin(self) -> None:
        torch.cuda.set_stream(self._default)
        self._finishes.clear()

    @property
    def on_side_stream(self) -> bool:
        raw = torch._C._cuda_getCurrentRawStream(self._device.index)
        return bool(raw) and not torch.cuda.is_current_stream_capturing()

    @contextmanager
    def work(self) -> Iterator[None]:
        if not self.on_side_stream:
            yield
            return
        self._default.synchronize()  # See `BackgroundWatch.allocated`.
        if len(self._finishes) < _MOST_DELAYS:
            torch.cuda._sleep(_DELAY_CYCLES)
        yield
        self._finishes.append(torch.cuda.current_stream().record_event())

    def left_unfinished(self) -> bool:
        if self._finishes:
            self._default.synchronize()
        return not all(event.query() for event in self._finishes)


class _Forward(OpMode):
    """Hands another thread's operators to the call's `TorchWatch`, since torch's modes belong to one thread."""

    def __init__(self, background: BackgroundWatch) -> None:
        super().__init__()
        self._background = background

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch = self._background.watch
        return func(*args, **(kwargs or {})) if watch is None else watch.__torch_dispatch__(func, types, args, kwargs)


class BackgroundWatch:
    """Installed once in a worker. Every launch and torch operator of the candidate runs inside `work`."""

    def __init__(self, device: torch.device, fake_cuda: FakeCuda | None) -> None:
        self._streams = _GpuStreams(device) if fake_cuda is None else EmulatedStreams()
        self._fake_cuda = fake_cuda
        self.watch: Any = None
        self._running: list[None] = []
        self._returned = self._late = self._was_ever_late = False
        threading.setprofile(self._enter_thread)

    def begin(self) -> None:
        self._streams.begin()
        self._returned = self._late = False
        self._before = set(threading.enumerate())

    @contextmanager
    def work(self) -> Iterator[None]:
        self._late |= self._returned
        self._running.append(None)
        try:
            with self._streams.work():
                yield
        finally:
            self._running.pop()

    def allocated(self) -> None:
        """Wait until a new buffer is poisoned. The candidate cannot know of that work, so cannot wait for it."""
        if isinstance(self._streams, _GpuStreams) and self._streams.on_side_stream:
            torch.cuda.current_stream().synchronize()

    def unfinished(self, wait_for_old_threads: bool) -> Iterator[Incident]:
        """Yield what is still running. Call it as soon as the candidate returns."""
        self._returned, self._late = True, bool(self._running)
        if self._streams.left_unfinished():
            message = "it returns while its work is still queued on a stream that the caller's does not wait for"
            yield Incident(kind="background_work", message=message)
        ours = (COMPILER_THREADS, threading.main_thread().name, "Dummy-")  # The last are autograd's.
        threads = {thread for thread in threading.enumerate() if not thread.name.startswith(ours)}
        awaited = threads if wait_for_old_threads or self._was_ever_late else threads - self._before
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in awaited:
            thread.join(max(deadline - time.monotonic(), 0))
        while self._running and time.monotonic() < deadline + _DRAIN_SECONDS:
            time.sleep(0.01)
        if self._late:
            self._was_ever_late = True
            yield Incident(kind="background_work", message="it returns while another thread is still doing its work")

    def _enter_thread(self, *_: object) -> None:
        """Put our torch modes on a thread. This runs first in every new one."""
        sys.setprofile(None)
        if not threading.current_thread().name.startswith(COMPILER_THREADS):
            _push_mode(_Forward(self))
            if self._fake_cuda is not None:
                torch.overrides._push_mode(self._fake_cuda)
