"""What is settled before any gate runs: which weights correspond, and which probe the others vary."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from kgen_guard.core.records import Probe
from kgen_guard.ops.base import VoidProbe
from kgen_guard.probing.comparison import Comparison
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import ProbeFailed
from kgen_guard.toolchain.weights import pair


def pair_weights(context: ProbeContext) -> None:
    """Find the candidate's counterpart of each weight, so that probes can set it."""
    probe = context.base.but(sizes=context.op.emulated, pattern="own")
    ours = context.op.initial_weights(probe.sizes)
    if not ours:
        return
    theirs, _ = context.client.call(probe, context.case(probe), lambda: None, action="describe", inputs={})
    paired = context.client.counterparts = pair(ours, theirs.weights)
    context.oracle.frozen_weights = frozenset(weight.name for weight in ours) - set(paired)
    spare = {weight.name for weight in theirs.weights} - {other.name for other in paired.values()}
    for owner, names in (("reference", context.oracle.frozen_weights), ("candidate", spare)):
        if names:
            listed = ", ".join(sorted(names)[:12])
            context.notes.append(
                f"These weights of the {owner} could not be paired, and keep their initial values: {listed}"
            )


def choose_base(context: ProbeContext) -> None:
    """Prefer a base that the candidate gets right, so that each gate fails only for its own reason.

    Raises ProbeFailed if the candidate runs on none.
    """
    try:
        context.truths(context.base)
    except VoidProbe:
        context.base = context.base.but(pattern="own")
    first, runnable = context.outcome(context.base), []
    for probe in (context.base, context.base.but(sizes=context.op.emulated), context.base.but(variant=None)):
        if probe.variant is None and context.op.base_variant and context.op.is_module:
            break
        with suppress(VoidProbe):
            result = context.outcome(probe)
            if isinstance(result, ProbeFailed) and context.client.abandoned:
                raise result
            if isinstance(result, Comparison) and result.finding is None:
                context.base, context.base_passes = probe, True
                return
            runnable += [probe] if isinstance(result, Comparison) else []
    if not runnable and isinstance(first, ProbeFailed):
        raise first
    context.base = runnable[0] if runnable else context.base


def compile_ahead(context: ProbeContext, probes: Iterable[Probe]) -> None:
    """Announce one probe of each kind that may need code of its own, in the order in which they will run."""
    distinct: dict[object, Probe] = {}
    for probe in probes:
        if probe.repeats == 1 and not context.oracle.is_large(probe):
            distinct.setdefault((*probe.sizes.values(), probe.dtype, probe.layout, probe.config, probe.variant), probe)
    for probe in distinct.values():
        with suppress(VoidProbe):
            context.client.prepare(probe, context.case(probe))
        if not context.client.session.running:
            return
