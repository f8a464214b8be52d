"""Times a call on the GPU."""

from __future__ import annotations

from collections.abc import Callable

import torch

_WARM_UP_CALLS = 3
_FLUSH_BYTES = 256 * 2**20


def measure(call: Callable[[], object], trials: int, device: torch.device) -> list[float]:
    """Milliseconds for each trial, by CUDA events, from an idle device with a cold L2 cache."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    for _ in range(_WARM_UP_CALLS):
        call()
    times = []
    for _ in range(trials):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize(device)
        flush.zero_()
        start.record()
        call()
        end.record()
        torch.cuda.synchronize(device)
        times.append(float(start.elapsed_time(end)))
    return times
