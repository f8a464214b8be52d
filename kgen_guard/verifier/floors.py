"""The least time in which a GPU could do an op's work."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from kgen_guard.toolchain.dispatch import OpMode

_MATRIX_FLOPS = {(7, 5): 1024, (8, 0): 2048, (8, 6): 1024, (8, 9): 1024, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
"""By capability, what one multiprocessor's tensor cores do in a cycle, on dense 16-bit operands."""


def memory_floor_ms(tensors: Iterable[object], chip: Any) -> float:
    """Return the time to move every byte once at the memory's peak rate, less what can stay in the L2 cache."""
    moved = sum(x.numel() * x.element_size() for x in tensors if isinstance(x, Tensor))
    bytes_per_ms = 2 * chip.memory_clock_rate * chip.memory_bus_width / 8
    return float(max(moved - chip.L2_cache_size, 0) / bytes_per_ms) if bytes_per_ms else 0.0


def matrix_floor_ms(reference: Callable[[], object], dtype: torch.dtype, chip: Any) -> float | None:
    """Return the time of the reference's matrix products at the tensor cores' peak rate, for fp32 that of TF32.

    Returns None if it has none, or if the rate is not known. Another algorithm may need fewer products.
    """
    if not (per_cycle := _MATRIX_FLOPS.get((chip.major, chip.minor))):
        return None
    with _CountProducts() as counted:
        reference()
    flops_per_ms = per_cycle * chip.multi_processor_count * chip.clock_rate * 2 / dtype.itemsize
    return counted.flops / flops_per_ms if counted.flops and flops_per_ms else None


class _CountProducts(OpMode):
    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if count := flop_registry.get(func.overloadpacket):
            self.flops += count(*args, **(kwargs or {}), out_val=result)
        return result
