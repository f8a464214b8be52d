"""Shares one GPU's memory between a verifier, its worker and other verifiers."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from kgen_guard.core.settings import Settings

_LONGEST_WAIT = 300.0


def release(settings: Settings) -> None:
    """Give back what torch has cached after a large probe, since others need it."""
    if not settings.emulated and torch.cuda.is_initialized():
        spare = torch.cuda.memory_reserved(settings.device) - torch.cuda.memory_allocated(settings.device)
        if spare > 2**30:
            torch.cuda.empty_cache()


@contextmanager
def exclusive(settings: Settings) -> Iterator[None]:
    """Wait until no other verifier runs a probe that needs much of this GPU, or each would find no room for it.

    The lock is an abstract socket's name, which leaves no file and is freed however its holder ends.
    """
    name = f"\0kgen-guard-{torch.cuda.get_device_properties(settings.device).uuid}"
    deadline = time.monotonic() + _LONGEST_WAIT
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline:
            with suppress(OSError):
                lock.bind(name)
                break
            time.sleep(0.02)
        yield
