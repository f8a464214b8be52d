"""Time and memory on the GPU. Each reading takes about a tenth of a second."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import triton.testing

Call = Callable[[], object]

_MILLISECONDS = 60
_FEWEST_RUNS = 7
_CYCLES_PER_SECOND = 2e9


def called_ms(call: Call) -> float:
    """Return the median of device events round each call, with the L2 cache cleared between calls."""
    times: list[float] = []
    while len(times) < _FEWEST_RUNS:
        times += triton.testing.do_bench(call, warmup=10, rep=_MILLISECONDS, return_mode="all")
    return statistics.median(times)


def gpu_ms(call: Call) -> float:
    """Return the same, but the GPU first spins for long enough that Python has queued all of the call's kernels."""
    cache = torch.empty(1 << 28, dtype=torch.int8, device="cuda")
    torch.cuda.synchronize()
    begun = time.perf_counter()
    call()
    head_start = 2 * (time.perf_counter() - begun) + 1e-3
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or time.perf_counter() - begun < _MILLISECONDS / 1e3:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(head_start * _CYCLES_PER_SECOND))
        cache.zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)))
    return statistics.median(times)


def peak_bytes(call: Call) -> int:
    """Return the most that the call has allocated at once, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def copy_bandwidth() -> float:
    """Return bytes read plus bytes written a second, in a device-to-device copy too large for the cache."""
    source = torch.randn(1 << 27, device="cuda")
    return 2e3 * source.nbytes / called_ms(partial(torch.empty_like(source).copy_, source))
