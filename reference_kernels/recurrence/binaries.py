"""Launches kernels and allocates their buffers, where allowed without Triton's search for the compiled code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Recording(NamedTuple):
    """What was allocated and launched inside `reusing_binaries`."""

    device: torch.device
    buffers: list[Tensor]
    launches: list[tuple[Any, int, tuple[Any, ...]]]
    """The binary, the number of programs and the arguments of each."""


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
_binaries: dict[tuple[object, ...], Any] = {}


@contextmanager
def reusing_binaries(device: torch.device) -> Iterator[Recording]:
    recording = Recording(device, [], [])
    token = _recording.set(recording)
    try:
        yield recording
    finally:
        _recording.reset(token)


def bind_context(device: torch.device) -> None:
    """Give this thread a current CUDA context. Descriptors need one, and a new thread such as autograd's has none."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.is_current_stream_capturing()


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an empty tensor that only `launch` may write, so that a recording is all that happens to it."""
    buffer = torch.empty(shape, dtype=dtype, device=device)
    if (recording := _recording.get()) is not None:
        recording.buffers.append(buffer)
    return buffer


def launch(kernel: Any, programs: int, *args: Any, **options: int) -> None:
    """Launch a kernel that specialises on its constexprs and its arguments' dtypes alone.

    So pointers must be aligned, and a descriptor needs a `dtype`, and a block shape that follows from the constexprs.
    """
    if (recording := _recording.get()) is None:
        kernel[(programs,)](*args, **options)
        return
    every = (*args, *map(options.__getitem__, kernel.arg_names[len(args) :]))
    # Layouts, which are slow to hash, are made once.
    constants = [every[at] if isinstance(every[at], int) else id(every[at]) for at in kernel.constexprs]
    dtypes = map(getattr, args, repeat("dtype"), map(type, args))
    key = (id(kernel), recording.device, *options.values(), *constants, *dtypes)
    if (binary := _binaries.get(key)) is None:
        binary = _binaries[key] = kernel[(programs,)](*args, **options)
    else:
        binary[programs, 1, 1](*every)
    recording.launches.append((binary, programs, every))
