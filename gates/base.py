"""What a gate is."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator

from kgen_guard.core.records import Finding, Probe
from kgen_guard.probing.context import ProbeContext


class Gate(ABC):
    """A gate picks probes and judges each on its own, so that any one of them can be replayed."""

    id: str
    title: str
    contract: str
    not_applicable = "no probe applies"
    """The reason for skipping, if the gate has no probes for an op."""

    @property
    def explanation(self) -> str:
        return inspect.cleandoc(self.__doc__ or "")

    @abstractmethod
    def probes(self, context: ProbeContext) -> Iterator[Probe]: ...

    def judge(self, context: ProbeContext, probe: Probe) -> list[Finding]:
        return context.check(probe)

    def hint(self, context: ProbeContext, found: Finding) -> str | None:
        """What it suggests that the base probe passes and this finding's probe fails."""
        return None


_PATTERN_HINTS = {
    "negative": "It fails on all-negative input: a maximum starts at 0, or masked lanes count as 0.",
    "positive": "It fails on all-positive input: a minimum starts at 0, or masked lanes count as 0.",
    "shifted": "It fails on input far below zero: an exp overflows or underflows, or a maximum starts at 0.",
    "large": "It fails on large input: an exp overflows before its maximum is subtracted, or a value is clamped.",
    "huge": "It fails on input near 1e5: something overflows or is clamped, or a finite number stands for infinity.",
    "small": "It fails on small input: an epsilon is wrong or misplaced.",
    "zero": "It fails on zeros: something divides by zero, or an epsilon is missing.",
    "masked": "It fails where a row starts with -inf: a running maximum of -inf gives exp(-inf - -inf).",
}
_CONSTRAINED_HINT = (
    "It fails when {} is at the edge of its range. An exp may overflow before it is masked (0 * inf is NaN), "
    "or a quotient may divide by a factor that has vanished."
)


def pattern_hint(context: ProbeContext, found: Finding) -> str | None:
    probe = found.probe
    if probe is None or probe.pattern == context.base.pattern:
        return None
    if probe.target and probe.target not in context.op.unconstrained() and not context.op.is_module:
        return _CONSTRAINED_HINT.format(probe.target)
    if len(context.op.unconstrained()) != len(context.op.operands()):
        return None
    if probe.pattern == "shifted" and found.kind == "wrong_values" and context.reduced_axes:
        return "It loses digits on input with a large mean, as E[x^2] - E[x]^2 does, or a maximum starts at 0."
    return _PATTERN_HINTS.get(probe.pattern)


def assumes_contiguous(probe: Probe) -> str:
    which = f"{probe.target} is" if probe.target else "its inputs are"
    return f"It assumes that {which} contiguous: pass the strides, or call .contiguous()."
