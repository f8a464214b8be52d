from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from kgen_guard.core.records import UPSTREAM, Finding, Probe
from kgen_guard.gates.base import Gate, assumes_contiguous
from kgen_guard.numerics.budget import THRESHOLD, Expected
from kgen_guard.ops import patterns
from kgen_guard.ops.base import Adjoint, Case, Op, Outputs, VoidProbe
from kgen_guard.probing.comparison import compare, pinpoint
from kgen_guard.probing.context import ProbeContext, values
from kgen_guard.probing.evidence import ProbeFailed, ProbeRun, finding
from kgen_guard.probing.screening import of_incident

_STEP = 1e-5
_FACTOR = -1024.0


class Gradients(Gate):
    """A candidate's own backward, against autograd through the float64 oracle: in each declared dtype, at
    ragged sizes and with a transposed upstream gradient. For an op that is itself a
    backward: central differences of the float64 forward along a random direction in each input, and
    linearity in the upstream gradient. Skipped for a forward-only candidate.
    """

    id = "CMP-02"
    title = "gradients"
    contract = "gradients are the oracle's, and linear in the upstream gradient"

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        yield context.base
        yield context.base.but(sizes=context.op.ragged)
        if context.op.adjoint is None:
            yield context.base.but(layout="transposed", target=UPSTREAM)
            yield from (context.base.but(dtype=dtype) for dtype in context.op.dtypes)

    def hint(self, context: ProbeContext, found: Finding) -> str | None:
        assert found.probe is not None
        base_fails = any(other.probe == context.base for other in context.ledgers[self.id].findings)
        if found.probe.target == UPSTREAM and not base_fails:
            return assumes_contiguous(found.probe)
        return None

    def judge(self, context: ProbeContext, probe: Probe) -> list[Finding]:
        if context.op.adjoint is None:
            return _own_backward(context, probe)
        run = context.observe(probe)
        return [*_differences(context, context.op.adjoint, run), *_linearity(context, context.op.adjoint, run)]


def _direction(like: Tensor, probe: Probe, name: str) -> Tensor:
    source = patterns.generator(like.device, probe.seed, "direction", name)
    return torch.randn(like.shape, generator=source, device=like.device).double()


def _differences(context: ProbeContext, adjoint: Adjoint, run: ProbeRun) -> Iterator[Finding]:
    wide = run.case.mapped(Tensor.double)
    for name, truth in context.truths(run.probe, tf32=bool(run.observation.tf32)).items():
        gradient, variable = run.outputs[name], adjoint.gradient_of.get(name)
        if truth is None or gradient is None or variable is None:
            continue
        direction = _direction(gradient, run.probe, name)
        ahead, behind = (
            float(adjoint.forward(wide.with_values({variable: wide.inputs[variable] + step * direction})))
            for step in (_STEP, -_STEP)
        )
        expected, observed = (ahead - behind) / (2 * _STEP), float((gradient.double() * direction).sum())
        score = abs(observed - expected) / float((truth.budget * direction).norm())
        context.ledger.score(score)
        if not score <= THRESHOLD:
            message = f"{name} disagrees with a finite difference of the forward pass in {variable}"
            evidence = {"expected": expected, "observed": observed, "error_over_budget": score}
            yield finding("wrong_gradient", message, run.probe, output=name, **evidence)


def _linearity(context: ProbeContext, adjoint: Adjoint, run: ProbeRun) -> Iterator[Finding]:
    """Scaling by a power of two is exact, so every gradient must scale with it."""
    inputs = {name: x * _FACTOR if name in adjoint.upstream else x for name, x in run.case.inputs.items()}
    scaled = context.observe(run.probe, inputs=inputs).outputs
    for name, truth in context.truths(run.probe, tf32=bool(run.observation.tf32)).items():
        once, again = run.outputs[name], scaled[name]
        if truth is None or once is None or again is None or not bool(once.isfinite().all()):
            continue
        expected = Expected(once.double() * _FACTOR, truth.dtype, truth.budget * abs(_FACTOR))
        scores = expected.scores(again)
        if (score := float(scores.max())) > THRESHOLD:
            yield finding(
                "nonlinear_gradient",
                f"{name} does not scale with the upstream gradient when that is multiplied by {_FACTOR:g}",
                run.probe,
                error_over_budget=score,
                cause="A gradient is clipped, or a term that does not depend on the upstream gradient is added.",
                **pinpoint(context.op, name, scores > THRESHOLD, again, expected.value, scores),
            )
            return


def _autograd(op: Op, upstream: Outputs, case: Case) -> Outputs:
    with torch.enable_grad():
        leaves = {name: x.detach().requires_grad_(name not in op.buffers) for name, x in case.floating.items()}
        results = op.reference(case.with_values(leaves))
        terms = [
            (y * dy.to(y.dtype)).sum()
            for y, dy in zip(results.values(), upstream.values(), strict=True)
            if y is not None and dy is not None and y.requires_grad
        ]
        wanted = {name: x for name, x in leaves.items() if x.requires_grad}
        gradients = torch.autograd.grad(terms, list(wanted.values()), allow_unused=True)
    return {name: dx for name, dx in zip(wanted, gradients, strict=True) if dx is not None}


def _own_backward(context: ProbeContext, probe: Probe) -> list[Finding]:
    upstream: Outputs = {
        name: _direction(y.value, probe, name).to(y.dtype) if y is not None and y.dtype.is_floating_point else None
        for name, y in context.truths(probe).items()
    }
    case = context.case(probe)
    differentiate = partial(_autograd, context.op, upstream)
    try:
        observation, _ = context.client.call(probe, case, lambda: None, upstream=list(upstream.values()))
    except ProbeFailed:
        context.oracle.run(differentiate, case)  # The probe is void if the reference has no backward either.
        raise
    refs = observation.gradients
    if refs is None:
        raise VoidProbe("the candidate is forward-only")
    for incident in observation.incidents:
        found = of_incident(incident, probe)
        return [found.model_copy(update={"message": f"in its backward, {found.message}"})]
    # A weight's gradient sums over the whole batch.
    length = max(context.op.reduced_length(probe.sizes), math.isqrt(context.op.work(probe.sizes)) * 4)
    tf32 = "tf32" in context.settings.allow or bool(observation.tf32)
    thorough = not context.oracle.is_large(probe)
    truths = context.oracle.derive(differentiate, case, tf32, thorough, length)
    if lost := [name for name, truth in truths.items() if truth is not None and truth.is_noise]:
        why = f"in fp32 the reference itself gets no digit right in the gradient of {', '.join(lost[:8])}"
        context.ledger.note(f"judged only by size: {why}")
    paired = context.client.counterparts
    gradients: Outputs = {}
    for name, expected in values(truths).items():
        theirs = paired[name].name if name in paired else name
        if expected is None or theirs not in refs or name in context.oracle.frozen_weights:
            continue
        if (ref := refs[theirs]) is None:
            return [finding("wrong_gradient", f"its backward gives no gradient for {name}", probe, output=name)]
        flipped = name in paired and paired[name].transposed
        like = expected.reshape(ref.shape) if math.prod(ref.shape) == expected.numel() else expected
        gradient = context.client.fetch(probe, [ref], {name: like})[name]
        assert gradient is not None
        gradients[name] = gradient.mT if flipped else gradient.reshape(expected.shape)
    result = compare(context.op, case, gradients, {name: truths[name] for name in gradients})
    context.ledger.score(result.score)
    if result.finding is None:
        return []
    changes = {
        "kind": "wrong_gradient",
        "probe": probe,
        "tolerance_free": False,
        "message": f"the gradient of {result.finding.message}",
    }
    return [result.finding.model_copy(update=changes)]
