from collections.abc import Iterator

from kgen_guard.core.records import Finding, Probe
from kgen_guard.gates.base import Gate
from kgen_guard.probing.context import ProbeContext


class ReductionOrder(Gate):
    """Each reduced axis at two lengths, with signed and with all-positive terms. The budget grows with the
    square root of the length, which covers any order of an fp32 sum.
    """

    id = "ORD-01"
    title = "reduction order"
    contract = "error grows no faster with the reduced length than reordering explains"
    not_applicable = "the op has no reduced axis that can be resized"
    cost = 10
    only_compares = True

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        for name in context.reduced_axes:
            longest = context.op.axes[name].long
            yield from context.resized({name: longest})
            yield from context.resized({name: longest}, pattern="positive")
            if longest // 4 > context.op.axes[name].aligned:
                yield from context.resized({name: longest // 4 | 1}, pattern="positive")

    def hint(self, context: ProbeContext, probe: Probe, found: Finding) -> str | None:
        return "It fails on a long reduction: terms are dropped, or partial results are rounded or badly merged."
