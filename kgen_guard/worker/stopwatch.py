"""Times one call on the GPU, over all of its streams."""

import ctypes
from collections.abc import Callable
from typing import TypeVar

import torch

from kgen_guard.toolchain import cuda_driver

T = TypeVar("T")

_FLUSH_BYTES = 256 * 2**20
_HEAD_START_CYCLES = 1_000_000
"""About half a millisecond. A worker that has just woken up takes a varying part of that to launch a kernel."""
_HAS_CONTEXT_EVENTS = 12050
"""The first driver with cuCtxRecordEvent and cuCtxWaitEvent: that of CUDA 12.5."""


class Stopwatch:
    """Measures from a cold L2 cache until all the work that a call has queued is done.

    The GPU spins while the host queues the call, and the clock is started and stopped by the GPU itself, so that the
    host's delays stay out of a short kernel's time. An older driver cannot hold back or join every stream from the
    GPU. There the host gets no head start, and stops the clock after a synchronisation.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._all_done = torch.cuda.Event()
        for event in (self._start, self._end, self._all_done):
            event.record(self._stream)  # An event is created on first use, which takes time.
        self._context = cuda_driver.create("cuCtxGetCurrent")
        self._on_device = cuda_driver.version() >= _HAS_CONTEXT_EVENTS
        self._synchronize = torch.cuda.synchronize
        self._spin: Callable[[int], None] = torch.cuda._sleep

    def run(self, call: Callable[[], T]) -> T:
        """Make the call. Whatever is queued on the current stream afterwards waits for it, and is not timed."""
        if self._on_device:
            self._spin(_HEAD_START_CYCLES)
        self._flush.zero_()
        self._start.record(self._stream)
        if self._on_device:
            cuda_driver.call("cuCtxWaitEvent", self._context, ctypes.c_void_p(self._start.cuda_event))
        result = call()
        if self._on_device:
            cuda_driver.call("cuCtxRecordEvent", self._context, ctypes.c_void_p(self._all_done.cuda_event))
            self._all_done.wait(self._stream)
        else:
            self._synchronize()
        self._end.record(self._stream)
        torch.cuda.set_stream(self._stream)
        return result

    def milliseconds(self) -> float:
        """Return the time of the last call."""
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end))
