import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kgen_guard.core.records import UPSTREAM, Finding, Probe
from kgen_guard.gates.base import Gate, assumes_contiguous
from kgen_guard.numerics.budget import THRESHOLD, Expected
from kgen_guard.ops import patterns
from kgen_guard.ops.base import Adjoint, Case, Op, Outputs, VoidProbe
from kgen_guard.ops.signature import TORCH_DTYPES
from kgen_guard.probing.comparison import compare, pinpoint
from kgen_guard.probing.context import ProbeContext, values
from kgen_guard.probing.evidence import Evidence, Note, ProbeFailed, ProbeRun, Score, finding
from kgen_guard.probing.screening import of_incident

_STEP = 1e-5
_FACTOR = -1024.0


class Gradients(Gate):
    """A candidate's own backward, against autograd through the float64 oracle: in each declared dtype, at
    ragged sizes and with a transposed upstream gradient. For an op that is itself a
    backward: central differences of the float64 forward along a random direction in each input, and
    linearity in the upstream gradient. Skipped for a candidate that is forward-only on the base probe.
    """

    id = "CMP-02"
    title = "gradients"
    contract = "gradients are the oracle's, and linear in the upstream gradient"
    cost = 6

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        yield context.base
        yield context.base.but(sizes=context.op.ragged)
        if context.op.adjoint is None:
            yield context.base.but(layout="transposed", target=UPSTREAM)
            yield from (context.base.but(dtype=dtype) for dtype in context.op.contract.dtypes)

    def hint(self, context: ProbeContext, probe: Probe, found: Finding) -> str | None:
        if probe.target == UPSTREAM and not self.run(context.scratch(), context.base).findings:
            return assumes_contiguous(probe)
        return None

    def judge(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        if context.op.adjoint is None:
            yield from _own_backward(context, probe)
        else:
            run = context.observe(probe)
            yield from _differences(context, context.op.adjoint, run)
            yield from _linearity(context, context.op.adjoint, run)


def _direction(like: Tensor, probe: Probe, name: str) -> Tensor:
    source = patterns.generator(like.device, probe.seed, "direction", name)
    return torch.randn(like.shape, generator=source, device=like.device).double()


def _differences(context: ProbeContext, adjoint: Adjoint, run: ProbeRun) -> Iterator[Evidence]:
    """Compare each gradient with a central difference of the forward pass along a random direction."""
    wide = run.case.widened(torch.float64)
    for name, want in context.expected(run.probe, tf32=bool(run.observation.tf32)).items():
        gradient, variable = run.outputs[name], adjoint.gradient_of.get(name)
        if want is None or gradient is None or variable is None:
            continue
        direction = _direction(gradient, run.probe, name)
        ahead, behind = (
            float(adjoint.forward(wide.with_values({variable: wide.inputs[variable] + step * direction})))
            for step in (_STEP, -_STEP)
        )
        expected, observed = (ahead - behind) / (2 * _STEP), float((gradient.double() * direction).sum())
        score = abs(observed - expected) / float((want.budget * direction).norm())
        yield Score(score)
        if not score <= THRESHOLD:
            message = f"{name} disagrees with a finite difference of the forward pass in {variable}"
            evidence: dict[str, Any] = {"expected": expected, "observed": observed, "error_over_budget": score}
            if abs(observed - expected) <= context.settings.tolerance * float((want.value * direction).norm()):
                evidence["beyond"] = ["precision"]
            yield finding("wrong_gradient", message, run.probe, output=name, **evidence)


def _linearity(context: ProbeContext, adjoint: Adjoint, run: ProbeRun) -> Iterator[Finding]:
    """Scale the upstream gradient by a power of two, which is exact, and check that every gradient follows."""
    inputs = {name: x * _FACTOR if name in adjoint.upstream else x for name, x in run.case.inputs.items()}
    scaled = context.observe(run.probe, inputs=inputs).outputs
    for name, want in context.expected(run.probe, tf32=bool(run.observation.tf32)).items():
        once, again = run.outputs[name], scaled[name]
        if want is None or once is None or again is None or not bool(once.isfinite().all()):
            continue
        expected = Expected(once.double() * _FACTOR, want.dtype, want.budget * abs(_FACTOR))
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
    """Return the reference's gradient for each floating input and parameter."""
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


def _upstream(context: ProbeContext, probe: Probe) -> Outputs:
    """Return a random gradient for each floating output."""
    returned = context.op.signature.outputs
    return {
        name: _direction(y.value, probe, name).to(y.dtype)
        if y and name in returned and y.dtype in TORCH_DTYPES.values()
        else None
        for name, y in context.expected(probe).items()
    }


def _has_backward(context: ProbeContext) -> bool:
    """Return whether the candidate gives gradients on the base probe."""
    base = context.base
    observation = context.client.differentiate(base, context.case(base), list(_upstream(context, base).values()))
    return observation.gradients is not None


def _own_backward(context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
    """Compare the gradients of the candidate's own backward with autograd's through the oracle."""
    upstream, case = _upstream(context, probe), context.case(probe)
    differentiate = partial(_autograd, context.op, upstream)
    try:
        observation = context.client.differentiate(probe, case, list(upstream.values()))
        if observation.refusal is not None and probe != context.base and _has_backward(context):
            raise context.client.error_for(observation.refusal, probe)
    except ProbeFailed:
        context.oracle.run(differentiate, case)  # The probe is void if the reference has no backward either.
        raise
    refs = observation.gradients
    if refs is None:
        raise VoidProbe("the candidate is forward-only")
    for incident in observation.incidents:
        found = of_incident(incident, probe)
        yield found.model_copy(update={"gate": "", "message": f"in its backward, {found.message}"})
        return
    # A weight's gradient sums over the whole batch.
    length = max(context.op.reduced_length(probe.sizes), math.isqrt(context.op.work(probe.sizes)) * 4)
    tf32 = "tf32" in context.settings.allow or bool(observation.tf32)
    thorough = not context.oracle.is_large(probe)
    wanted = context.oracle.derive(differentiate, case, tf32, thorough, length)
    if lost := [name for name, want in wanted.items() if want is not None and want.is_noise]:
        why = f"in fp32 the reference itself gets no digit right in the gradient of {', '.join(lost[:8])}"
        yield Note(f"judged only by size: {why}")
    paired = context.client.counterparts
    gradients: Outputs = {}
    for name, expected in values(wanted).items():
        theirs = paired[name].name if name in paired else name
        if expected is None or theirs not in refs or name in context.oracle.frozen_weights:
            continue
        if (ref := refs[theirs]) is None:
            yield finding("wrong_gradient", f"its backward gives no gradient for {name}", probe, output=name)
            return
        flipped = name in paired and paired[name].transposed
        like = expected.reshape(ref.shape) if math.prod(ref.shape) == expected.numel() else expected
        gradient = context.client.fetch(probe, [ref], {name: like})[name]
        assert gradient is not None
        gradients[name] = gradient.mT if flipped else gradient.reshape(expected.shape)
    result = compare(
        context.op, case, gradients, {name: wanted[name] for name in gradients}, context.settings.tolerance
    )
    yield Score(result.score)
    if result.finding:
        changes = {"kind": "wrong_gradient", "probe": probe, "tolerance_free": False}
        yield result.finding.model_copy(update={**changes, "message": f"the gradient of {result.finding.message}"})
