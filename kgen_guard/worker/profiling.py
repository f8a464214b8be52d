"""Splits the GPU time of one call between the candidate's own kernels and those of libraries."""

import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.autograd import profiler

from kgen_guard.core.records import MAX_KERNEL_NAME, MAX_PROFILED_KERNELS, KernelProfile, KernelTime

_LIBRARY_KERNEL = re.compile(
    r"\bat::|\bat_cuda_detail::|cudnn|cublas|^nvjet_|^sm\d+_xmma_|^(ampere|volta|turing)_\w*gemm|cutlass_\d+_"
    r"|^triton_(poi|red|per|tem|for|spl|mix|unk)_|^Mem(cpy|set) "
)
"""Tells the kernels of libraries where no ATen operator is seen round them: in a CUDA graph, or from Inductor."""
_WARP, _REGISTER_UNIT, _RESERVED_SHARED_BYTES, _MOST_BLOCKS = 32, 8, 1024, 32


def recording() -> Any:
    """Return a context manager that records operators and kernels in its `function_events`."""
    return profiler.profile(use_device="cuda", use_kineto=True)


def launches_in(recorded: Any) -> list[dict[str, Any]]:
    """Return a recording's launches as its exported trace has them. Only that gives their grids and registers."""
    with tempfile.TemporaryDirectory() as folder:
        recorded.export_chrome_trace(path := str(Path(folder, "trace.json")))
        return [event for event in json.loads(Path(path).read_bytes())["traceEvents"] if event.get("cat") == "kernel"]


def summarise(events: Sequence[Any], launches: Sequence[dict[str, Any]], chip: Any) -> KernelProfile | None:
    """Add up the profiler's events. Returns None if it saw no kernel, as happens where CUPTI is not available.

    `chip` holds torch's properties of the GPU.
    """
    microseconds: dict[str, float] = defaultdict(float)
    for event in events:
        if event.device_type.name == "CUDA" and not event.is_user_annotation:
            microseconds[event.name] += event.time_range.elapsed_us()
    if not sum(microseconds.values()):
        return None
    from_torch = {kernel.name for event in events if event.name.startswith("aten::") for kernel in event.kernels}
    own = {name for name in microseconds if name not in from_torch and not _LIBRARY_KERNEL.search(name)}
    by_name = defaultdict(list)
    for launch in launches:
        by_name[launch["name"]].append(launch)
    kernels = [_kernel_time(name, name in own, group, chip) for name, group in by_name.items()]
    return KernelProfile(
        own_kernels=len(own),
        all_kernels=len(microseconds),
        own_us=sum(microseconds[name] for name in own),
        all_us=sum(microseconds.values()),
        slowest=sorted(kernels, key=lambda kernel: -kernel.us)[:MAX_PROFILED_KERNELS],
    )


def _kernel_time(name: str, own: bool, launches: list[dict[str, Any]], chip: Any) -> KernelTime:
    longest = max(launches, key=lambda launch: launch["dur"])["args"]
    blocks, threads = math.prod(longest["grid"]), math.ceil(math.prod(longest["block"]) / _WARP) * _WARP
    registers, shared_bytes = longest["registers per thread"], longest["shared memory"]
    resident = min(
        chip.regs_per_multiprocessor // (threads * math.ceil(max(registers, 1) / _REGISTER_UNIT) * _REGISTER_UNIT),
        chip.shared_memory_per_multiprocessor // (shared_bytes + _RESERVED_SHARED_BYTES),
        chip.max_threads_per_multi_processor // threads,
        _MOST_BLOCKS,
        blocks / chip.multi_processor_count,
    )
    return KernelTime(
        name=name[:MAX_KERNEL_NAME],
        own=own,
        launches=len(launches),
        us=sum(launch["dur"] for launch in launches),
        blocks=blocks,
        registers=registers,
        shared_bytes=shared_bytes,
        occupancy=resident * threads / chip.max_threads_per_multi_processor,
    )
