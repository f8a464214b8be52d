"""What is settled before any gate runs: which weights correspond, and which probe the others vary."""

from collections.abc import Iterable
from contextlib import suppress

from kgen_guard.core.records import Finding, Probe
from kgen_guard.ops.base import VoidProbe
from kgen_guard.ops.signature import Sizes
from kgen_guard.probing.comparison import Comparison
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import NotRun, ProbeFailed
from kgen_guard.toolchain.weights import pair

_RIGHT, _IMPRECISE, _WRONG, _RAISES = range(4)
_CAPS = (128, 512, 2048)
_EMULATED_GROWTH = 16


def pair_weights(context: ProbeContext) -> list[str]:
    """Find the candidate's counterpart of each weight, so that probes can set it. Returns notes for the report."""
    op = context.op
    if not context.case(context.base.but(sizes=op.emulated, pattern="own")).weights:
        return []
    # A specialised kernel's constructor may refuse the smaller sizes.
    choices = [op.emulated, *_larger_sizes(context)]
    for sizes in choices:
        probe = context.base.but(sizes=sizes, pattern="own")
        try:
            theirs = context.client.weights(probe, context.case(probe))
            break
        except ProbeFailed:
            if context.client.abandoned or sizes is choices[-1]:
                raise
    ours = op.initial_weights(sizes)
    paired = context.client.counterparts = pair(ours, theirs)
    context.oracle.frozen_weights = frozenset(weight.name for weight in ours) - set(paired)
    spare = {weight.name for weight in theirs} - {other.name for other in paired.values()}
    notes = []
    for owner, names in (("reference", context.oracle.frozen_weights), ("candidate", spare)):
        if names:
            listed = ", ".join(sorted(names)[:12])
            notes.append(f"These weights of the {owner} could not be paired, and keep their initial values: {listed}")
    return notes


def choose_base(context: ProbeContext, runs_at_nominal: bool) -> None:
    """Choose a base probe that the candidate gets right if there is one, so that each gate fails for its own reason.

    A kernel that is specialised to its task may take only sizes near the nominal ones, which are tried last.
    Raises ProbeFailed if the candidate runs on none.
    """
    op, client = context.op, context.client
    try:
        context.expected(context.base)
    except VoidProbe:
        context.base = context.base.but(pattern="own")
    base = context.base
    first = context.outcome(base)
    outcomes = _outcomes(
        context, [base, base.but(sizes=op.emulated), base.but(variant=op.default_variant)], runs_at_nominal
    )
    grades = [_grade(outcome) for _, outcome in outcomes]
    may_be_specialised = min(grades) == _RAISES or (runs_at_nominal and min(grades) == _WRONG)
    if may_be_specialised and not op.contract.declared_ranges:
        larger = [base.but(sizes=sizes) for sizes in _larger_sizes(context)]
        outcomes += _outcomes(context, larger, runs_at_nominal)
    context.base, best = min(outcomes, key=lambda pair: _grade(pair[1]))
    if isinstance(best, ProbeFailed):
        raise first if isinstance(first, ProbeFailed) else best
    context.base_passes, context.base_is_sound = best.finding is None, _grade(best) < _WRONG
    if context.base.sizes not in (op.aligned, op.emulated):
        context.home = context.base.sizes
    client.accepted_sizes = [context.base.sizes, *context.task_sizes, *op.task_sizes]


def _grade(outcome: Comparison | ProbeFailed) -> int:
    if isinstance(outcome, ProbeFailed):
        return _RAISES
    if outcome.finding is None:
        return _RIGHT
    return _IMPRECISE if outcome.finding.beyond else _WRONG


def _outcomes(
    context: ProbeContext, probes: list[Probe], runs_at_nominal: bool
) -> list[tuple[Probe, Comparison | ProbeFailed]]:
    """Run probes until one is right. A candidate that runs at the nominal size is not given up for crashing here."""
    outcomes = []
    for probe in probes:
        with suppress(VoidProbe):
            outcome = context.outcome(probe)
            if isinstance(outcome, ProbeFailed) and context.client.abandoned:
                raise outcome
            if runs_at_nominal:
                context.client.crashes = 0
            outcomes.append((probe, outcome))
            if _grade(outcome) == _RIGHT:
                break
    return outcomes


def _larger_sizes(context: ProbeContext) -> list[Sizes]:
    """Return sizes on the way to the task's own. Short axes, such as a head size, reach theirs first."""
    op = context.op
    larger = [*map(op.capped, _CAPS), min(op.task_sizes, key=op.work)]
    most = _EMULATED_GROWTH * op.work(op.emulated) if context.settings.emulated else op.work(larger[-1])
    return [sizes for sizes in larger if op.work(op.aligned) < op.work(sizes) <= most]


def require_a_size_to_emulate(context: ProbeContext, refusal: Finding) -> None:
    """Raise NotRun if the candidate refuses every size that can be emulated, but compiles at the task's."""
    op = context.op
    reduced = {axis for axis in op.constructor_axes if op.emulated[axis] != op.compile_only[axis]}
    if not (context.settings.emulated and reduced and refusal.kind == "exception"):
        return
    # If it gets as far as a launch at the small size too, it has refused nothing: that launch has failed.
    if _reaches_a_launch(context, op.compile_only) and not _reaches_a_launch(context, op.emulated):
        raise NotRun(f"the candidate takes only sizes too large to emulate: {refusal.message}", "unsupported")


def _reaches_a_launch(context: ProbeContext, sizes: Sizes) -> bool:
    probe = context.base.but(sizes=sizes)
    try:
        return any(usage.error is None for usage in context.client.compile(probe, context.case(probe)))
    except (ProbeFailed, VoidProbe):
        return False


def compile_ahead(context: ProbeContext, probes: Iterable[Probe]) -> None:
    """Have the worker compile, in the background and in order, one probe of each kind that may need new code."""
    distinct: dict[object, Probe] = {}
    for probe in probes:
        if not context.oracle.is_large(probe):
            kind = (*probe.sizes.values(), probe.dtype, probe.layout, probe.config, probe.variant, probe.repeats)
            distinct.setdefault(kind, _with_fewer_repeats(probe))
    for probe in distinct.values():
        with suppress(VoidProbe):
            context.client.prepare(probe, context.case(probe))
        if not context.client.session.running:
            return


def _with_fewer_repeats(probe: Probe) -> Probe:
    """Return a vast probe at about a 64th of its size, which most kernels compile the same code for.

    Other verifiers wait while the vast one runs, so it should not have to compile. Triton specialises on whether a
    size divides by 16, so the remainder is kept.
    """
    if probe.repeats < 1024:
        return probe
    return probe.but(repeats=probe.repeats // 1024 * 16 + probe.repeats % 16)
