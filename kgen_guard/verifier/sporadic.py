"""Finds a fault that showed in the loose check and in no gate's probe, such as a rare race.

A loose failure alone proves nothing: the kernel may have other weights than the reference, or the tolerance may be too
fine. But it is a fault if the same call is right at another time, and its first result was beyond the budget.
"""

from __future__ import annotations

from contextlib import suppress

import torch

from kgen_guard.core.records import Finding
from kgen_guard.ops.base import EVAL, Case, Outputs, VoidProbe
from kgen_guard.probing.comparison import against_oracle
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import LooseMiss, NotRun, ProbeFailed, finding
from kgen_guard.verifier.loose import call_loosely, mismatch

_CALLS = 3


def wrong_now_and_then(context: ProbeContext) -> list[Finding]:
    """Repeat the call that failed the loose check, and return a finding if only that call was wrong."""
    miss, op = context.loose_miss, context.op
    if miss is None or context.client.abandoned or op.draws_randomly or op.base_variant == EVAL:
        return []
    context.client.session.stop()  # The gates have given this worker the reference's weights.
    with suppress(NotRun, VoidProbe, ProbeFailed, torch.OutOfMemoryError):
        context.client.start()
        with context.room_for(miss.probe):
            for call in range(_CALLS):
                if found := _call_again(context, miss, first=call == 0):
                    return [found]
    return []


def _call_again(context: ProbeContext, miss: LooseMiss, first: bool) -> Finding | None:
    """Return a finding if the outputs are right now, and are wrong once the missed element is put into them."""
    case, expected, outputs = call_loosely(context, miss.probe, first)
    want, y = expected[miss.output], outputs[miss.output]
    if want is None or y is None:
        return None
    misses_again, _ = mismatch({"y": want[miss.index]}, {"y": y[miss.index]}, context.settings.tolerance)
    if misses_again or _fault(context, case, outputs):
        return None
    y[miss.index] = miss.value
    if (found := _fault(context, case, outputs)) is None:
        return None
    message = f"{miss.output} was wrong in the loose check, and is right in another call on the same inputs"
    cause = "Threads or programs race, as where a barrier is missing, or memory is read before it is written."
    place = found.model_dump(include={"output", "index", "expected", "observed", "error_over_budget"})
    return finding("nondeterministic", message, None, "ORD-02", cause=cause, **place)


def _fault(context: ProbeContext, case: Case, outputs: Outputs) -> Finding | None:
    """Return how the outputs are wrong on the task. TF32 is granted, since the loose check leaves it on in cuDNN."""
    found = against_oracle(context.oracle, case, outputs, tf32=True, tolerance=context.settings.tolerance).finding
    return None if found is None or found.beyond else found
