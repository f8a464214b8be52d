"""What makes a member into a candidate that runs the native kernel or refuses. `native_source` excerpts it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from kgen_guard.reference_kernels.native.launch import NativeKernels
from kgen_guard.reference_kernels.native.scope import out_of_scope
from kgen_guard.reference_kernels.recurrence.members import Results

# Probes have so few heads that each chunk would get a segment of its own, and the kernel's loop would never turn.
# With three chunks in a segment, short probes run whole, long ones run segmented, and every barrier's phase wraps.
_CHUNKS_IN_A_SEGMENT = 3


def natively(member: Callable[..., Results]) -> Callable[..., Results]:
    signature = inspect.signature(member)

    def call(*args: Any, **kwargs: Any) -> Results:
        given = signature.bind(*args, **kwargs).arguments
        if obstacle := out_of_scope(given["q"], given["v"], given.get("g"), given.get("beta", given.get("b"))):
            raise ValueError(obstacle)
        return member(**given, native=NativeKernels(every=_CHUNKS_IN_A_SEGMENT))

    return call
