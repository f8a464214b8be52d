"""The process in which a variant on probation is compared with the oracle."""

from __future__ import annotations

import json
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kgen_guard.ops.builtin import recurrence_math
from kgen_guard.reference_kernels.first_use_check import VERDICT
from kgen_guard.reference_kernels.recurrence import passes
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK
from kgen_guard.reference_kernels.variants import Variant

Backward = Callable[..., Sequence[Tensor | None]]
"""Takes the chunks in a segment, and then the arguments of `passes.backward`."""

_CHUNKS = 5
_LENGTH = _CHUNKS * CHUNK.value - 21
TOLERANCE = 1e-2
"""Of the relative L2 error. Good bfloat16 kernels stay below half of it."""


def native_backward(every: int, *inputs: Any) -> passes.Gradients:
    from kgen_guard.reference_kernels.native.launch import native_reverse

    return passes.backward(*inputs, reverse=partial(native_reverse, every=every))  # type: ignore[misc]


def fault_of(variant: Variant, device: str, backward: Backward) -> str | None:
    inputs = variant.draw(2, _LENGTH, 2)

    def moved(to: Any) -> list[Any]:
        return [x.to(to) if isinstance(x, Tensor) else x for x in inputs]

    truths = recurrence_math.backward(*moved(torch.float64))
    for way, every in (("whole", _CHUNKS), ("segmented", 2)):
        results = zip(backward(every, *moved(device)), backward(every, *moved(device)), strict=True)
        for name, truth, (first, second) in zip(passes.Gradients._fields, truths, results, strict=True):
            if truth is None:
                continue
            assert first is not None and second is not None
            error = float((first.cpu().double() - truth).norm() / truth.norm())
            if not error <= TOLERANCE:
                return f"{name} of a {way} sequence has a relative error of {error:.2g}, above {TOLERANCE:g}"
            if not torch.equal(first, second):
                return f"{name} of a {way} sequence differs between two calls"
    return None


def main(backward: Backward = native_backward) -> None:
    fields, device, seconds = json.loads(sys.argv[1])
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(2 * seconds) + 1)  # A hung kernel must not outlive a caller that was killed.
    try:
        fault = fault_of(Variant(*fields), device, backward)
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    print(f"\n{VERDICT}{json.dumps(fault)}", flush=True)
