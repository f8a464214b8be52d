from __future__ import annotations

from collections.abc import Iterator

from kgen_guard.gates.base import Gate
from kgen_guard.judge.lab import Lab
from kgen_guard.records import Finding, Probe


class ReductionOrder(Gate):
    """Each reduced axis at two lengths, with signed and with all-positive terms. The budget grows with the
    square root of the length, which covers any order of an fp32 sum.
    """

    id = "ORD-01"
    title = "reduction order"
    contract = "error grows no faster with the reduced length than reordering explains"
    not_applicable = "the op has no reduced axis that can be resized"

    def probes(self, lab: Lab) -> Iterator[Probe]:
        for name in lab.reduced_axes:
            longest = lab.op.axes[name].long
            yield from lab.resized({name: longest})
            yield from lab.resized({name: longest}, pattern="positive")
            if longest // 4 > lab.op.axes[name].base:
                yield from lab.resized({name: longest // 4 | 1}, pattern="positive")

    def hint(self, lab: Lab, found: Finding) -> str | None:
        return "It fails on a long reduction: terms are dropped, or partial results are rounded or badly merged."
