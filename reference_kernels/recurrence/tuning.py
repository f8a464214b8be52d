"""Launch options. They are fixed, not tuned at run time, so that every process gives the same bits."""

from __future__ import annotations

from functools import cache

import torch

from kgen_guard.reference_kernels.recurrence.operands import Operands
from kgen_guard.reference_kernels.recurrence.tiles import ABSENT, PER_CHANNEL, PER_HEAD

Options = dict[str, int]

_GRADIENT_STAGES = {ABSENT.value: 2, PER_HEAD.value: 3, PER_CHANNEL.value: 1}


@cache
def capacity(device: torch.device) -> tuple[int, bool, bool]:
    """The number of multiprocessors, whether each has Hopper's shared memory, and whether tensor memory."""
    if device.type != "cuda":
        return 132, True, False
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.major in (9, 10), properties.major == 10


def prepare_options(x: Operands) -> Options:
    if x.q.dtype == torch.float32:
        return {"BK": 32, "num_warps": 4, "num_stages": 1}
    if x.decay == PER_CHANNEL.value:
        return {"BK": 64, "num_warps": 4, "num_stages": 1}
    return {"BK": min(x.K, 128), "num_warps": 4, "num_stages": 1, "maxnreg": 128}


def scan_options(x: Operands, walks: int) -> Options:
    if x.q.dtype == torch.float32:
        return {"BV": 32 if x.K == 64 else 16, "STAGES": 1, "num_warps": 8, "maxnreg": 255}
    processors, roomy, tmem = capacity(x.q.device)
    if tmem and x.K > 128:  # Triton 3.6 would need 576 columns of tensor memory for 64 values.
        return {"BV": 32, "STAGES": 1, "num_warps": 4}
    if not roomy or x.K > 128:
        return {"BV": 64, "STAGES": 1, "num_warps": 4}
    wide = x.V >= 128 and walks * x.sequences * x.heads * x.V // 64 > processors
    wide &= not tmem  # It would need up to 608 columns.
    stages = 2 if x.decay == PER_CHANNEL.value else 3
    return {"BV": 128 if wide else 64, "STAGES": stages, "num_warps": 8 if wide else 4}


def decay_options(x: Operands) -> Options:
    return {"BK": 32 if x.q.dtype == torch.float32 else 64, "num_warps": 4}


def value_options(x: Operands) -> Options:
    return {"BV": 32 if x.q.dtype == torch.float32 else 64, "num_warps": 4, "num_stages": 1}


def gradient_options(x: Operands) -> Options:
    if x.q.dtype == torch.float32:
        return {"BK": 32, "BV": 32, "num_warps": 4, "num_stages": 1}
    # ptxas 12.8, which Triton 3.6 uses for Hopper, miscompiles BK = 32 with BV = 64. The tests read the
    # machine code of every variant with BK = 32.
    if x.V != 128 or not capacity(x.q.device)[1]:
        return {"BK": 64, "BV": 64, "num_warps": 4, "num_stages": 1}
    return {"BK": 32, "BV": 128, "num_warps": 4, "num_stages": _GRADIENT_STAGES[x.decay]}
