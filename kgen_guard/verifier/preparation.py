"""What is settled before any gate runs: which weights correspond, and which probe the others vary."""

from collections.abc import Iterable
from contextlib import suppress

from kgen_guard.core.records import Probe
from kgen_guard.ops.base import VoidProbe
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import ProbeFailed
from kgen_guard.toolchain.weights import pair


def pair_weights(context: ProbeContext) -> list[str]:
    """Find the candidate's counterpart of each weight, so that probes can set it. Returns notes for the report."""
    probe = context.base.but(sizes=context.op.emulated, pattern="own")
    ours = context.op.initial_weights(probe.sizes)
    if not ours:
        return []
    theirs = context.client.weights(probe, context.case(probe))
    paired = context.client.counterparts = pair(ours, theirs)
    context.oracle.frozen_weights = frozenset(weight.name for weight in ours) - set(paired)
    spare = {weight.name for weight in theirs} - {other.name for other in paired.values()}
    notes = []
    for owner, names in (("reference", context.oracle.frozen_weights), ("candidate", spare)):
        if names:
            listed = ", ".join(sorted(names)[:12])
            notes.append(f"These weights of the {owner} could not be paired, and keep their initial values: {listed}")
    return notes


def choose_base(context: ProbeContext) -> None:
    """Choose a base probe that the candidate gets right if there is one, so that each gate fails for its own reason.

    Raises ProbeFailed if the candidate runs on none.
    """
    try:
        context.expected(context.base)
    except VoidProbe:
        context.base = context.base.but(pattern="own")
    base, runnable = context.base, []
    first = context.outcome(base)
    for probe in (base, base.but(sizes=context.op.emulated), base.but(variant=context.op.default_variant)):
        with suppress(VoidProbe):
            result = context.outcome(probe)
            if isinstance(result, ProbeFailed):
                if context.client.abandoned:
                    raise result
            elif result.finding is None:
                context.base, context.base_passes = probe, True
                return
            else:
                runnable.append(probe)
    if runnable:
        context.base = runnable[0]
    elif isinstance(first, ProbeFailed):
        raise first


def compile_ahead(context: ProbeContext, probes: Iterable[Probe]) -> None:
    """Have the worker compile, in the background and in order, one probe of each kind that may need new code."""
    distinct: dict[object, Probe] = {}
    for probe in probes:
        if probe.repeats == 1 and not context.oracle.is_large(probe):
            distinct.setdefault((*probe.sizes.values(), probe.dtype, probe.layout, probe.config, probe.variant), probe)
    for probe in distinct.values():
        with suppress(VoidProbe):
            context.client.prepare(probe, context.case(probe))
        if not context.client.session.running:
            return
