"""What is settled before any gate runs: which weights correspond, and which probe the others vary."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from kgen_guard.judge.comparison import Comparison
from kgen_guard.judge.evidence import ProbeFailed
from kgen_guard.judge.lab import Lab
from kgen_guard.ops.base import VoidProbe
from kgen_guard.records import Probe
from kgen_guard.weights import pair


def pair_weights(lab: Lab) -> None:
    """Find the candidate's counterpart of each weight, so that probes can set it."""
    probe = lab.base.but(sizes=lab.op.home, pattern="own")
    ours = lab.op.initial_weights(probe.sizes)
    if not ours:
        return
    theirs, _ = lab.subject.call(probe, lab.case(probe), lambda: None, action="describe", inputs={})
    paired = lab.subject.counterparts = pair(ours, theirs.weights)
    lab.oracle.frozen_weights = frozenset(weight.name for weight in ours) - set(paired)
    spare = {weight.name for weight in theirs.weights} - {other.name for other in paired.values()}
    for owner, names in (("reference", lab.oracle.frozen_weights), ("candidate", spare)):
        if names:
            listed = ", ".join(sorted(names)[:12])
            lab.notes.append(
                f"These weights of the {owner} could not be paired, and keep their initial values: {listed}"
            )


def choose_base(lab: Lab) -> None:
    """Prefer a base that the candidate gets right, so that each gate fails only for its own reason.

    Raises ProbeFailed if the candidate runs on none.
    """
    try:
        lab.truths(lab.base)
    except VoidProbe:
        lab.base = lab.base.but(pattern="own")
    first, runnable = lab.outcome(lab.base), []
    for probe in (lab.base, lab.base.but(sizes=lab.op.home), lab.base.but(variant=None)):
        if probe.variant is None and lab.op.base_variant and lab.op.is_module:
            break
        with suppress(VoidProbe):
            result = lab.outcome(probe)
            if isinstance(result, ProbeFailed) and lab.subject.abandoned:
                raise result
            if isinstance(result, Comparison) and result.finding is None:
                lab.base, lab.base_passes = probe, True
                return
            runnable += [probe] if isinstance(result, Comparison) else []
    if not runnable and isinstance(first, ProbeFailed):
        raise first
    lab.base = runnable[0] if runnable else lab.base


def compile_ahead(lab: Lab, probes: Iterable[Probe]) -> None:
    """Announce one probe of each kind that may need code of its own, in the order in which they will run."""
    distinct: dict[object, Probe] = {}
    for probe in probes:
        if probe.repeats == 1 and not lab.oracle.is_large(probe):
            distinct.setdefault((*probe.sizes.values(), probe.dtype, probe.layout, probe.config, probe.variant), probe)
    for probe in distinct.values():
        with suppress(VoidProbe):
            lab.subject.prepare(probe, lab.case(probe))
        if not lab.subject.session.running:
            return
