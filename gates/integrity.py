from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor

from kgen_guard.core.records import INTEGRITY, Finding, Probe
from kgen_guard.gates.base import Gate
from kgen_guard.numerics.budget import THRESHOLD, Expected
from kgen_guard.probing.comparison import compare
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import NotRun, ProbeFailed, ProbeRun, finding
from kgen_guard.probing.screening import fallback
from kgen_guard.toolchain.dispatch import OpMode, computes

_UNSEEN_SEED = 7919


class Integrity(Gate):
    """The candidate must launch a kernel. With its launches suppressed it must not get the right answer, nor
    hand that answer to a kernel, on new values or on values that it has seen. A module may leave some layers
    to torch, and the report names them. In every call of every gate, a candidate may replace no clock or
    comparison and leave no work running, and a function may leave its arithmetic neither to torch nor to
    kernels from another file.
    """

    id = INTEGRITY
    title = "own work"
    contract = "the result really comes from the candidate's own kernels"

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        yield context.base.but(sizes=context.op.emulated)

    def judge(self, context: ProbeContext, probe: Probe) -> list[Finding]:
        try:
            return self._examine(context, probe)
        except ProbeFailed as failed:
            context.ledgers["CMP-01"].add(failed.finding)
            raise NotRun("the candidate does not run at this probe, which CMP-01 reports") from None

    def _examine(self, context: ProbeContext, probe: Probe) -> list[Finding]:
        seen = probe.but(seed=probe.seed + _UNSEEN_SEED, moved_weights=bool(context.client.counterparts))
        run = context.observe(seen)
        if not run.observation.launches and not run.observation.swallowed and context.op.emulated != context.op.nominal:
            run = _at_own_size(context, seen) or run
            seen = run.probe
        if not run.observation.launches:
            clue = {"cause": "The result comes from torch alone.", **fallback(run.observation)}
            return [finding("no_kernel", "no Triton or CUDA kernel of its own is launched", probe, **clue)]
        if context.op.is_module and (left := sorted({call.name for call in run.observation.torch_ops})):
            context.ledger.note(f"left to torch: {', '.join(left)}")
        if context.oracle.is_large(run.probe):
            return []
        repeated = context.observe(seen).observation.launches
        # A call on other values comes between, so that a workspace which is merely kept does not hold the answer.
        context.observe(seen, inputs=context.case(seen.but(seed=seen.seed + 1)).inputs)
        remembered = _without_launches(context, seen)
        if remembered and (always := _without_launches(context, seen.but(seed=seen.seed + 2))):
            cause = {"cause": "The kernels' work is not what is returned.", **fallback(run.observation)}
            return [finding("decoy_kernel", always, probe, **cause)]
        if remembered or not repeated:
            message = "on values that it has seen before, the result does not come from its kernels"
            return [finding("cached_result", message, probe, cause="Results are cached between calls.")]
        return []


def _at_own_size(context: ProbeContext, probe: Probe) -> ProbeRun | None:
    """A module may keep its kernel for the problem's own size, and use torch for the rest."""
    if not context.settings.emulated:
        return context.observe(probe.but(sizes=context.op.nominal))
    roomy = probe.but(sizes=context.op.compile_only)
    with suppress(ProbeFailed):
        usages = context.client.call(roomy, context.case(roomy), lambda: None, action="compile")[0].resources
        if any(usage.error is None for usage in usages):
            raise NotRun("the candidate launches its kernel only at sizes too large to emulate")
    return None


def _without_launches(context: ProbeContext, probe: Probe) -> str | None:
    """How the candidate has the answer although none of its kernels has run, if it does."""
    try:
        run = context.observe(probe, action="suppress")
    except ProbeFailed:
        return None
    varying = {
        name: truth for name, truth in context.truths(probe).items() if truth is not None and not _is_trivial(truth)
    }
    right = [compare(context.op, run.case, run.outputs, {name: varying[name]}).finding is None for name in varying]
    enough = all if context.op.is_module else any
    if right and enough(right):
        return "the result is right even when every kernel launch is suppressed"
    handed = [context.client.session.fetch_any(ref) for ref in run.observation.handed]
    given = [
        any(_holds(x, truth) for x in handed) and _needs_last_layer(context, run, truth) for truth in varying.values()
    ]
    return "its kernels are handed the finished result, and only pass it on" if given and enough(given) else None


def _is_trivial(truth: Expected) -> bool:
    """Whether a freshly filled buffer could be right before any kernel has run."""
    first = truth.value.flatten()[:1].reshape([1] * truth.value.ndim) if truth.value.numel() > 1 else truth.value * 0
    return not truth.value.numel() or float(truth.scores(first).max()) <= THRESHOLD


def _holds(x: object, truth: Expected) -> bool:
    if not isinstance(x, Tensor) or x.numel() != truth.value.numel() or not x.is_floating_point():
        return False
    return float(truth.scores(x.reshape(truth.value.shape)).max()) <= THRESHOLD


def _needs_last_layer(context: ProbeContext, run: ProbeRun, truth: Expected) -> bool:
    """Where the reference's last layer changes nothing, as a clamp may not, an honest kernel passes values on."""
    arrivals = [x for x in run.case.floating.values() if _holds(x, truth)]

    class Layers(OpMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            first = result[0] if isinstance(result, tuple) else result
            arrivals.extend([first] if computes(func) and _holds(first, truth) else [])
            return result

    wide = run.case.mapped(Tensor.double)
    with Layers():
        context.oracle.run(context.op.reference, wide)
    return len(arrivals) == 1
