from __future__ import annotations

from collections.abc import Iterator

from kgen_guard.gates.base import Gate
from kgen_guard.judge.lab import Lab
from kgen_guard.records import Finding, Probe

_PAST_FP16 = 65 * 1024


class Accumulator(Gate):
    """Long reductions of constant and of positive terms in fp16 and bf16, where a half accumulator stalls.
    In fp16, partial sums that pass 65,504 although the result is finite.
    """

    id = "PRC-02"
    title = "accumulator"
    contract = "accumulates fp16 and bf16 inputs in fp32"
    not_applicable = "the op has no reduced axis that can be resized"

    def probes(self, lab: Lab) -> Iterator[Probe]:
        for name in lab.reduced_axes[:2]:
            axis = lab.op.axes[name]
            for dtype in ("fp16", "bf16"):
                yield from lab.resized({name: axis.long}, dtype=dtype, pattern="constant")
                yield from lab.resized({name: axis.long}, dtype=dtype, pattern="positive")
            # An op that rounds intermediates for tensor cores may overflow where its result would not.
            if not lab.op.roundoff:
                for operand in lab.unconstrained:
                    yield from lab.resized({name: axis.long}, dtype="fp16", pattern="surge", target=operand)
                    if not lab.op.is_module:  # It may leave a scan to torch, whose own overflows on a GPU.
                        yield from lab.resized({name: axis.long}, dtype="fp16", pattern="swing", target=operand)
                if axis.limit >= _PAST_FP16 or not lab.op.is_module:
                    yield from lab.resized({name: _PAST_FP16}, dtype="fp16", pattern="constant")

    def judge(self, lab: Lab, probe: Probe) -> list[Finding]:
        findings = lab.check(probe)
        if not findings or not lab.passes(probe.but(dtype="fp32")):
            return findings
        cause = "The same values pass in fp32. Accumulate in fp32, and cast only the result."
        return [
            found.model_copy(update={"cause": cause, "kind": "overflow" if found.kind == "non_finite" else found.kind})
            for found in findings
        ]
