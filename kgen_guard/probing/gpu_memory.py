"""Shares one GPU's memory between a verifier, its worker and other verifiers.

The memory is divided into shares. A verifier waits for its shares before it runs a large probe, so that several such
probes do not run each other out of memory. A share is an abstract socket's name, which leaves no file and is freed
however its holder ends.
"""

import math
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar

import torch

from kgen_guard.core.errors import is_out_of_memory
from kgen_guard.core.records import Probe
from kgen_guard.core.settings import Settings
from kgen_guard.ops.base import Op

_SHARES = 16
_BYTES_FOR_EACH_ELEMENT = 40
"""A probe's peak for each element of its largest tensor: inputs and outputs in both processes, and the oracle's."""
_BYTES_FOR_EACH_REPEATED_BYTE = 4
"""Likewise for each byte of the inputs and outputs of a repeated batch, which only the worker holds."""
_LEAST_BYTES = 2**31
_PATIENCE = 30.0
"""The seconds for which a waiting probe lets smaller ones go first."""
_LONGEST_WAIT = 300.0
"""The seconds after which it runs without its shares."""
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


def bytes_for(op: Op, probe: Probe) -> int:
    """Estimate the GPU memory that a probe needs."""
    if probe.repeats == 1 or op.batch is None:
        return _BYTES_FOR_EACH_ELEMENT * op.largest_tensor(probe.sizes)
    signature, sizes = op.signature, op.dimensions(probe.sizes)
    tensors = [*(signature.inputs[name] for name in op.batch.inputs), *signature.outputs.values()]
    once = sum(math.prod(x.shape(sizes)) * x.dtype_for(probe.dtype).itemsize for x in tensors)
    return _BYTES_FOR_EACH_REPEATED_BYTE * once * probe.repeats


@contextmanager
def room_for(needed: int, settings: Settings) -> Iterator[None]:
    """Wait until other verifiers leave room for a probe that needs so many bytes.

    A small probe never waits, and nor does one that is run as part of another that has its room.
    """
    if settings.emulated or needed < _LEAST_BYTES or _has_room.get():
        yield
        return
    gpu = torch.cuda.get_device_properties(settings.device)
    count = min(math.ceil(_SHARES * needed / gpu.total_memory), _SHARES)
    with _wait_for_shares(f"\0kgen-guard-{gpu.uuid}", count) as held:
        held.callback(_has_room.reset, _has_room.set(True))
        held.callback(release, settings)
        yield


def _wait_for_shares(prefix: str, count: int) -> ExitStack:
    """Return a stack that holds `count` shares, or none if they did not come free in time.

    Only the holder of the turn may take shares. It passes the turn on while too few are free, so that smaller probes
    are not held up, until it has waited so long that it keeps the turn.
    """
    shares, begun = [f"{prefix}-{share}" for share in range(_SHARES)], time.monotonic()
    with ExitStack() as turn:
        has_turn = False
        while (waited := time.monotonic() - begun) < _LONGEST_WAIT:
            has_turn = has_turn or _take([prefix], 1, turn)
            if has_turn and _take(shares, count, held := ExitStack()):
                return held
            if waited < _PATIENCE:
                turn.close()
                has_turn = False
            time.sleep(0.02)
    return ExitStack()


def _take(names: list[str], count: int, stack: ExitStack) -> bool:
    """Bind `count` of the names until the stack closes, and return True. If too few are free, bind none."""
    with ExitStack() as taken:
        for name in names:
            with suppress(OSError):
                taken.enter_context(socket.socket(socket.AF_UNIX)).bind(name)
                count -= 1
            if not count:
                stack.enter_context(taken.pop_all())
                return True
    return False
