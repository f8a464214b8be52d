"""Launches kernels, where allowed without Triton's search for the compiled code, which is most of a launch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import repeat
from typing import Any

import torch

_device: ContextVar[torch.device | None] = ContextVar("device", default=None)
_binaries: dict[tuple[object, ...], Any] = {}


@contextmanager
def reusing_binaries(device: torch.device) -> Iterator[None]:
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


def launch(kernel: Any, programs: int, *args: Any, **options: int) -> None:
    """The kernel may specialise on its constexprs and its arguments' dtypes alone.

    So pointers must be aligned, and a descriptor needs a `dtype`, and a block shape that follows from the constexprs.
    """
    if (device := _device.get()) is None:
        kernel[(programs,)](*args, **options)
        return
    every = (*args, *map(options.__getitem__, kernel.arg_names[len(args) :]))
    # Layouts, which are slow to hash, are made once.
    constants = [every[at] if isinstance(every[at], int) else id(every[at]) for at in kernel.constexprs]
    dtypes = map(getattr, args, repeat("dtype"), map(type, args))
    key = (id(kernel), device, *options.values(), *constants, *dtypes)
    if (binary := _binaries.get(key)) is None:
        _binaries[key] = kernel[(programs,)](*args, **options)
    else:
        binary[programs, 1, 1](*every)
