"""The process in which `first_use_check` compares a native variant with the oracle."""

from __future__ import annotations

import json
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen_guard.ops.builtin import recurrence_math
from kgen_guard.reference_kernels.first_use_check import VERDICT
from kgen_guard.reference_kernels.recurrence import passes
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK
from kgen_guard.reference_kernels.variants import Variant

BothPasses = Callable[..., Sequence[Tensor | None]]
"""Takes one of `_WAYS` and then a variant's inputs, and returns `_RESULTS`."""

_CHUNKS = 5
_LENGTH = _CHUNKS * CHUNK.value - 21
_STEEPER = 200
"""One head decays this much faster, so that a decay for each channel takes several levels."""
_WAYS = ("whole", "segmented", "packed")
_RESULTS = ("o", "final_state", *passes.Gradients._fields)
TOLERANCE = 1e-2
"""Of the relative L2 error. Good bfloat16 kernels stay below half of it."""


def native_passes(way: str, *inputs: Any) -> Sequence[Tensor | None]:
    from kgen_guard.reference_kernels.native.launch import NativeKernels

    native, tokens, cu_seqlens = NativeKernels(every=_CHUNKS if way == "whole" else 2), inputs[:7], None
    batch, length = tokens[0].shape[:2]
    if way == "packed":
        tokens = tuple(None if x is None else x.flatten(0, 1)[None] for x in tokens)
        cu_seqlens = length * torch.arange(batch + 1, dtype=torch.int32, device=tokens[0].device)
    q, k, v, g, b, w, do = tokens
    scale, initial, dht = inputs[7:]
    o, final, saved = passes.forward(q, k, v, g, b, w, scale, initial, cu_seqlens, True, native)
    return o, final, *passes.backward(q, k, v, g, b, w, do, scale, initial, dht, cu_seqlens, saved, native)


def fault_of(variant: Variant, device: str, both: BothPasses) -> str | None:
    """Return how the variant's results are wrong or fail to repeat, or None if they are right."""
    inputs = variant.draw(2, _LENGTH, 2)
    if (g := inputs[3]) is not None:
        g[1, :, 1] *= _STEEPER

    def moved(to: Any) -> list[Any]:
        return [x.to(to) if isinstance(x, Tensor) else x for x in inputs]

    exact = moved(torch.float64)
    expected = (*recurrence_math.forward(*exact[:6], *exact[7:9]), *recurrence_math.backward(*exact))
    for way in _WAYS if variant.dtype == "bfloat16" else _WAYS[:2]:
        results = zip(both(way, *moved(device)), both(way, *moved(device)), strict=True)
        for name, want, (first, second) in zip(_RESULTS, expected, results, strict=True):
            if want is None:
                continue
            assert first is not None and second is not None
            error = float((first.cpu().double().reshape(want.shape) - want).norm() / want.norm())
            if not error <= TOLERANCE:
                return f"{name} of a {way} sequence has a relative error of {error:.2g}, above {TOLERANCE:g}"
            if not torch.equal(first, second):
                return f"{name} of a {way} sequence differs between two calls"
    return None


def main(both: BothPasses = native_passes) -> None:
    fields, device, seconds = json.loads(sys.argv[1])
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(2 * seconds) + 1)  # A hung kernel must not outlive a caller that was killed.
    try:
        fault = fault_of(Variant(*fields), device, both)
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    print(f"\n{VERDICT}{json.dumps(fault)}", flush=True)


if __name__ == "__main__":
    main()
