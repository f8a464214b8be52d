"""Shares one GPU's memory between a verifier, its worker and other verifiers.

The memory is divided into shares. A verifier waits for its shares before it runs a large probe, so that several such
probes do not run each other out of memory. A share is an abstract socket's name, which leaves no file and is freed
however its holder ends.
"""

import math
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch

from kgen_guard.core.errors import is_out_of_memory
from kgen_guard.core.settings import Settings

_SHARES = 16
_BYTES_FOR_EACH_ELEMENT = 40
"""A probe's peak for each element of its largest tensor: inputs and outputs in both processes, and the oracle's."""
_LEAST_BYTES = 2**31
_LONGEST_WAIT = 300.0
_has_room: ContextVar[bool] = ContextVar("has_room", default=False)


def release(settings: Settings) -> None:
    """Give back what torch has cached after a large probe, since others need it."""
    if not settings.emulated and torch.cuda.is_initialized():
        spare = torch.cuda.memory_reserved(settings.device) - torch.cuda.memory_allocated(settings.device)
        if spare > 2**30:
            torch.cuda.empty_cache()


def is_crowded(settings: Settings) -> bool:
    """Return whether other processes hold over a quarter of the GPU's memory."""
    if settings.emulated:
        return False
    try:
        free, total = torch.cuda.mem_get_info(settings.device)
    except RuntimeError as error:  # There may be no room even for this process's context.
        return is_out_of_memory(error)
    return total - free - torch.cuda.memory_reserved(settings.device) > total / 4


@contextmanager
def room_for(work: int, settings: Settings) -> Iterator[None]:
    """Wait until other verifiers leave room for a probe, given its `Op.work`. After five minutes, go on regardless.

    A small probe never waits, and nor does one that is run as part of another that has its room.
    """
    needed = _BYTES_FOR_EACH_ELEMENT * work
    if settings.emulated or needed < _LEAST_BYTES or _has_room.get():
        yield
        return
    gpu = torch.cuda.get_device_properties(settings.device)
    count = min(math.ceil(_SHARES * needed / gpu.total_memory), _SHARES)
    prefix, deadline = f"\0kgen-guard-{gpu.uuid}", time.monotonic() + _LONGEST_WAIT
    with ExitStack() as held:
        with ExitStack() as turn:  # One collects at a time, or each of two could hold what the other lacks.
            _hold([prefix], 1, turn, deadline)
            _hold([f"{prefix}-{share}" for share in range(_SHARES)], count, held, deadline)
        held.callback(_has_room.reset, _has_room.set(True))
        held.callback(release, settings)
        yield


def _hold(names: list[str], count: int, stack: ExitStack, deadline: float) -> None:
    """Bind `count` of the names as they come free, until the stack closes. Give up at the deadline."""
    while True:
        for name in names:
            lock = socket.socket(socket.AF_UNIX)
            try:
                lock.bind(name)
            except OSError:
                lock.close()
                continue
            stack.enter_context(lock)
            count -= 1
            if not count:
                return
        if time.monotonic() > deadline:
            return
        time.sleep(0.02)
