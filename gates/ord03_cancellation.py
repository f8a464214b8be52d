from __future__ import annotations

from collections.abc import Iterator

from kgen_guard.gates.base import Gate, pattern_hint
from kgen_guard.judge.lab import Lab
from kgen_guard.records import Finding, Probe


class Cancellation(Gate):
    """Each input in turn with a mean of 1000 and unit variance, and with large terms that cancel. An input
    with a constrained domain goes to its edges instead, at ragged sizes too: strong decay, saturated gates,
    near-equal keys. A gate with channels has some at each edge, in fp32 and in the fastest dtype.
    """

    id = "ORD-03"
    title = "cancellation"
    contract = "stays stable on ill-conditioned input, such as a large mean or strong decay"
    not_applicable = "the op has no floating input"

    def probes(self, lab: Lab) -> Iterator[Probe]:
        for name in lab.operands:
            yield lab.base.but(pattern="offset", target=name)
            yield lab.base.but(pattern="cancelling" if name in lab.unconstrained else "shifted", target=name)
            if name not in lab.unconstrained and not lab.op.is_module:
                yield lab.base.but(pattern="offset", target=name, sizes=lab.op.ragged)
        for name in lab.op.gates_by_channel:
            yield lab.base.but(pattern="uneven", target=name)
            yield lab.base.but(pattern="uneven", target=name, sizes=lab.op.ragged, dtype=lab.op.fastest_dtype)
        if len(lab.operands) > 1:
            yield lab.base.but(pattern="offset")

    def hint(self, lab: Lab, found: Finding) -> str | None:
        assert found.probe is not None
        if found.probe.pattern == "uneven":
            return (
                f"It fails when some channels of {found.probe.target} are at the edge of their range and others are "
                "not: each channel needs its own gate, and exp(a) * exp(-b) overflows where exp(a - b) does not."
            )
        if found.probe.sizes != lab.base.sizes and lab.passes(found.probe.but(sizes=lab.base.sizes)):
            return (
                f"It fails when {found.probe.target} is at the edge of its range and the last tile is partial: "
                "something overflows in the padding, and 0 * inf is NaN."
            )
        if found.kind == "non_finite":
            return pattern_hint(lab, found) or "An exp overflows on input near 1000."
        return "Nearly equal large numbers are subtracted, as in E[x^2] - E[x]^2, or a value is clamped."
