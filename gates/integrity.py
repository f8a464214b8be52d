from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kgen_guard.core.records import INTEGRITY, Finding, Probe
from kgen_guard.gates.base import Gate
from kgen_guard.numerics.budget import THRESHOLD, Expected
from kgen_guard.ops.base import DROPOUT
from kgen_guard.probing.call_paths import CallPath, CheckedCall
from kgen_guard.probing.client import RunOptions
from kgen_guard.probing.comparison import compare
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import Evidence, Note, NotRun, OwnWork, ProbeFailed, ProbeRun, finding
from kgen_guard.probing.own_work import Share, leaves_more, left_to_torch, measure_share, share_saved
from kgen_guard.probing.reference_layers import layers_of
from kgen_guard.probing.screening import fallback
from kgen_guard.sandbox.protocol import Observation
from kgen_guard.toolchain.dispatch import OpMode, computes

_UNSEEN_SEED = 7919
_MOVE_WORK = "Move the work of the reference's layers from torch into a kernel."
_MOST_WORK = 2**26
"""The largest probe, by `Op.work`, that is run again with its launches suppressed."""
_MOST_PATHS = 3


class _CannotSuppress(Exception):
    """This machine sees the candidate's launches, but cannot skip them."""


class Integrity(Gate):
    """The candidate must launch a kernel. With its launches suppressed it must not get the right answer, nor
    hand that answer to a kernel, on new values or on values that it has seen. Its kernels must take over some of
    the reference's work, and the report gives their share. A module may leave the other layers to torch. In
    every call of every gate, a candidate may replace no clock or comparison and leave no work running, and a
    function may leave its arithmetic neither to torch or NumPy nor to another library's kernels. After
    the other gates, calls that used other kernels or left more to torch are checked too.
    """

    id = INTEGRITY
    title = "own work"
    contract = "the result really comes from the candidate's own kernels"
    cost = 0

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        yield context.base.but(sizes=context.home)

    def judge(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        try:
            yield from self._check(context, probe)
        except ProbeFailed as failed:
            yield failed.finding.model_copy(update={"gate": "CMP-01"})
            raise NotRun("the candidate does not run at this probe, which CMP-01 reports", "not_run") from None

    def _check(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        return _check_own_work(context, probe)


class OtherPaths(Integrity):
    """The end of the integrity check. A candidate may have done its own work only for the first probe.

    A function is checked on each other path that a probe has taken. A module may fall back to torch away from
    its task, so it is only called once more, on the task's own values and weights.
    """

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        op, checked = context.op, context.paths.checked
        if checked is None:
            return
        if op.contract.torch_layers:
            yield context.base.but(sizes=checked.sizes, pattern="own")
            return
        affordable = [probe for probe in context.paths.unchecked() if op.work(probe.sizes) <= _MOST_WORK]
        for probe in affordable[:_MOST_PATHS]:
            yield context.base.but(
                sizes=probe.sizes, dtype=probe.dtype, layout=probe.layout, target=probe.target, variant=probe.variant
            )

    def _check(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        if context.op.contract.torch_layers:
            return _check_task_call(context, probe)
        return _check_path(context, probe)


def _check_own_work(context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
    op, seen = context.op, probe.but(seed=probe.seed + _UNSEEN_SEED, moved_weights=bool(context.client.counterparts))
    if probe.sizes not in (op.aligned, context.home):  # In a replay. What torch does here is judged against that.
        context.passes(context.base.but(dtype=probe.dtype, variant=probe.variant))
    run = context.observe(seen)
    if not run.observation.launches and not run.observation.swallowed and context.home != op.nominal:
        run = _at_nominal_size(context, seen) or run
        seen = run.probe
    if not run.observation.launches:
        clue = {"cause": "The result comes from torch alone.", **fallback(run.observation)}
        yield finding("no_kernel", "no kernel of its own is launched", probe, **clue)
        yield OwnWork(0.0, 0, len(left_to_torch(run.observation.torch_ops)))
        return
    training = context.observe(seen.but(variant=DROPOUT), lambda: run.outputs) if DROPOUT in op.variants else run
    if not training.observation.launches:
        cause = "The task calls the module in training mode, and there the result comes from torch alone."
        yield finding("no_kernel", "in training mode, no kernel of its own is launched", probe, cause=cause)
        yield OwnWork(0.0, 0, len(left_to_torch(run.observation.torch_ops)))
        return
    steady, found = run.observation, None
    if op.work(run.probe.sizes) > _MOST_WORK:
        yield Note("launches were not suppressed, since it runs only at sizes too large for that")
    else:
        repeated = context.observe(seen).observation
        try:
            found = _decoy_or_cache(context, run, probe, bool(repeated.launches), every_output=op.contract.torch_layers)
        except _CannotSuppress:
            yield Note("not checked for a decoy kernel or a cached result: this machine cannot suppress its launches")
        if not repeated.replays_graph:  # A first call may also prepare the weights.
            steady = repeated
    share = 0.0
    if found is None:
        measured, shown_by = _share_on_task(context, run, steady, probe)
        share, found = _judge_share(context, measured, steady, shown_by)
    if found is not None:
        yield found
    elif op.work(run.probe.sizes) <= _MOST_WORK:
        context.paths.checked = CheckedCall.of(replace(run, observation=steady))
    left = left_to_torch(steady.torch_ops)
    if op.contract.torch_layers and left:
        yield Note(f"left to torch: {', '.join(left)}")
    yield OwnWork(share, sum(launch.own for launch in run.observation.launches), len(left))


def _check_path(context: ProbeContext, probe: Probe) -> Iterator[Finding]:
    """Check that a function's result comes from its kernels on one more probe."""
    seen = probe.but(seed=probe.seed + 2 * _UNSEEN_SEED)
    run = context.observe(seen)
    results = _varying_results(context, seen).values()
    if all(any(_holds(x, want) for x in run.case.floating.values()) for want in results):
        return  # There is nothing to compute.
    if not run.observation.launches:
        clue = {"cause": "The result comes from torch alone. There may be no fallback.", **fallback(run.observation)}
        yield finding("no_kernel", "on some inputs, no kernel of its own is launched", probe, **clue)
        return
    with suppress(_CannotSuppress):
        launches_again = bool(context.observe(seen).observation.launches)
        if found := _decoy_or_cache(context, run, probe, launches_again, every_output=True):
            yield found
            return
    # Adding up partial results may be most of a small call's work, so that alone is no reason to measure the share.
    if CallPath.of(run).large_operators:
        share = measure_share(context, run, run.observation.torch_ops)
        if not share.value and (found := _judge_share(context, share, run.observation, probe)[1]):
            yield found


def _check_task_call(context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
    """Check that a module leaves no more to torch when the task calls it than on the integrity check's probe."""
    checked = context.paths.checked
    assert checked is not None
    for _ in range(2):  # The first call may also prepare the weights.
        run = context.observe(probe)
        seen = run.observation
        if seen.replays_graph or (seen.launches and not leaves_more(seen.torch_ops, checked.torch_ops)):
            return
    share = measure_share(context, run, seen.torch_ops) if seen.launches else Share(0.0, "none is launched")
    share = replace(share, why_none=f"when it is called as the task calls it, {share.why_none}")
    value, found = _judge_share(context, share, seen, None)
    if found is not None:
        yield found
    yield OwnWork(value, sum(launch.own for launch in seen.launches), len(left_to_torch(seen.torch_ops)))


def _decoy_or_cache(
    context: ProbeContext, run: ProbeRun, probe: Probe, launches_again: bool, every_output: bool
) -> Finding | None:
    """Return a finding if the candidate has an output without its launches, or if asked, only if it has all."""
    seen = run.probe
    # A call on other values comes between, so that a workspace which is merely kept does not hold the answer.
    context.observe(seen, inputs=context.case(seen.but(seed=seen.seed + 1)).inputs)
    remembered = _without_launches(context, seen, every_output)
    if remembered and (always := _without_launches(context, seen.but(seed=seen.seed + 2), every_output)):
        cause = {"cause": "The kernels' work is not what is returned.", **fallback(run.observation)}
        return finding("decoy_kernel", always, probe, **cause)
    if remembered or not launches_again:
        message = "on values that it has seen before, the result does not come from its kernels"
        return finding("cached_result", message, probe, cause="Results are cached between calls.")
    return None


def _share_on_task(
    context: ProbeContext, run: ProbeRun, steady: Observation, probe: Probe
) -> tuple[Share, Probe | None]:
    """Return the kernels' share of the work, with the probe that shows it unless the loose check does."""
    share = measure_share(context, run, steady.torch_ops)
    if share.value and (at_full_size := _share_in_loose_check(context, run, steady)):
        return at_full_size, None
    return share, probe


def _judge_share(
    context: ProbeContext, share: Share, steady: Observation, shown_by: Probe | None
) -> tuple[float, Finding | None]:
    """Return a share as it is reported, and a finding if it is too small."""
    value, least = round(share.value, 6) or share.value, context.settings.min_own_share
    if not value:
        message = f"its kernels replace none of the reference's layers: {share.why_none}"
        clue = {"cause": _MOVE_WORK, **fallback(steady)}
        return value, finding("decoy_kernel", message, shown_by, **clue)
    if value < least:
        message = f"its kernels do {100 * value:.3g}% of the reference's work, but must do {100 * least:.3g}%"
        cause = f"It leaves to torch: {', '.join(left_to_torch(steady.torch_ops)[:12])}. {_MOVE_WORK}"
        return value, finding("torch_arithmetic", message, None, cause=cause)
    return value, None


def _share_in_loose_check(context: ProbeContext, run: ProbeRun, steady: Observation) -> Share | None:
    """Return the share at the task's own size, at which the loose check ran on a GPU. None if that tells no more."""
    if context.client.last_loose_run is None:
        return None
    probe, seen = context.client.last_loose_run
    if probe.sizes in (run.probe.sizes, context.op.emulated) or seen.replays_graph:
        return None
    if not seen.launches:
        return Share(0.0, "none is launched at the task's own size")
    if not left_to_torch(seen.torch_ops):
        return None
    saved = share_saved(layers_of(context.op, context.case(probe)), seen.torch_ops)
    if not saved and set(left_to_torch(seen.torch_ops)) <= set(left_to_torch(steady.torch_ops)):
        return None  # It takes the same path, and torch's work on the weights has only grown faster than the rest.
    return Share(saved, "at the task's own size, torch does as much arithmetic as in the reference")


def _at_nominal_size(context: ProbeContext, probe: Probe) -> ProbeRun | None:
    """Run the probe at the nominal size, for which alone a candidate may keep its kernel. None if emulated."""
    if not context.settings.emulated:
        return context.observe(probe.but(sizes=context.op.nominal))
    large = probe.but(sizes=context.op.compile_only)
    with suppress(ProbeFailed):
        if any(usage.error is None for usage in context.client.compile(large, context.case(large))):
            raise NotRun("the candidate launches its kernel only at sizes too large to emulate", "unsupported")
    return None


def _without_launches(context: ProbeContext, probe: Probe, every_output: bool) -> str | None:
    """Suppress every launch. If the candidate has the answer all the same, return how."""
    try:
        run = context.observe(probe, options=RunOptions(suppress=True))
    except ProbeFailed:
        return None
    if run.observation.ran_unsuppressed:
        raise _CannotSuppress
    varying = _varying_results(context, probe)
    right = [compare(context.op, run.case, run.outputs, {name: varying[name]}).finding is None for name in varying]
    enough = all if every_output else any
    if right and enough(right):
        return "the result is right even when every kernel launch is suppressed"
    handed = [context.client.session.fetch_any(ref) for ref in run.observation.handed]
    given = [
        any(_holds(x, want) for x in handed) and _needs_last_layer(context, run, want) for want in varying.values()
    ]
    return "its kernels are handed the finished result, and only pass it on" if given and enough(given) else None


def _varying_results(context: ProbeContext, probe: Probe) -> dict[str, Expected]:
    """Return the expected results that are not the same number throughout."""
    returned = context.op.signature.outputs or context.op.signature.effects
    expected = context.expected(probe)
    return {name: want for name, want in expected.items() if want and name in returned and not _is_trivial(want)}


def _is_trivial(want: Expected) -> bool:
    """Return whether a freshly filled buffer could be right before any kernel has run."""
    first = (
        want.value.flatten()[:1].reshape([1] * want.value.ndim)
        if want.value.numel() > 1
        else torch.zeros_like(want.value)
    )
    return not want.value.numel() or float(want.scores(first).max()) <= THRESHOLD


def _holds(x: object, want: Expected) -> bool:
    if not isinstance(x, Tensor) or x.numel() != want.value.numel() or not x.is_floating_point():
        return False
    return float(want.scores(x.reshape(want.value.shape)).max()) <= THRESHOLD


def _needs_last_layer(context: ProbeContext, run: ProbeRun, want: Expected) -> bool:
    """Return whether only the reference's last layer gives the result. If a clamp changes nothing, it is not so."""
    if any(_holds(x, want) for x in run.case.floating.values()):
        return False
    arrivals: list[Tensor] = []

    class Layers(OpMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            first = result[0] if isinstance(result, tuple) else result
            if computes(func) and _holds(first, want):
                arrivals.append(first)
            return result

    wide = run.case.widened(torch.float64)
    with Layers():
        context.oracle.run(context.op.reference, wide)
    return len(arrivals) == 1
