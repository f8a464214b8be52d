from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from kgen_guard.gates.base import Gate, assumes_contiguous
from kgen_guard.judge.comparison import compare, pinpoint
from kgen_guard.judge.evidence import ProbeFailed, Trial, finding
from kgen_guard.judge.lab import Lab, values
from kgen_guard.judge.screening import of_incident
from kgen_guard.numerics.budget import THRESHOLD, Truth
from kgen_guard.ops import patterns
from kgen_guard.ops.base import Adjoint, Case, Op, Outputs, VoidProbe
from kgen_guard.records import UPSTREAM, Finding, Probe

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

    def probes(self, lab: Lab) -> Iterator[Probe]:
        yield lab.base
        yield lab.base.but(sizes=lab.op.ragged)
        if lab.op.adjoint is None:
            yield lab.base.but(layout="transposed", target=UPSTREAM)
            yield from (lab.base.but(dtype=dtype) for dtype in lab.op.dtypes)

    def hint(self, lab: Lab, found: Finding) -> str | None:
        assert found.probe is not None
        base_fails = any(other.probe == lab.base for other in lab.ledgers[self.id].findings)
        if found.probe.target == UPSTREAM and not base_fails:
            return assumes_contiguous(found.probe)
        return None

    def judge(self, lab: Lab, probe: Probe) -> list[Finding]:
        if lab.op.adjoint is None:
            return _own_backward(lab, probe)
        trial = lab.observe(probe)
        return [*_differences(lab, lab.op.adjoint, trial), *_linearity(lab, lab.op.adjoint, trial)]


def _direction(like: Tensor, probe: Probe, name: str) -> Tensor:
    source = patterns.generator(like.device, probe.seed, "direction", name)
    return torch.randn(like.shape, generator=source, device=like.device).double()


def _differences(lab: Lab, adjoint: Adjoint, trial: Trial) -> Iterator[Finding]:
    wide = trial.case.mapped(Tensor.double)
    for name, truth in lab.truths(trial.probe, tf32=bool(trial.observation.tf32)).items():
        gradient, variable = trial.outputs[name], adjoint.gradient_of.get(name)
        if truth is None or gradient is None or variable is None:
            continue
        direction = _direction(gradient, trial.probe, name)
        ahead, behind = (
            float(adjoint.forward(wide.with_values({variable: wide.inputs[variable] + step * direction})))
            for step in (_STEP, -_STEP)
        )
        expected, observed = (ahead - behind) / (2 * _STEP), float((gradient.double() * direction).sum())
        score = abs(observed - expected) / float((truth.budget * direction).norm())
        lab.ledger.score(score)
        if not score <= THRESHOLD:
            message = f"{name} disagrees with a finite difference of the forward pass in {variable}"
            evidence = {"expected": expected, "observed": observed, "error_over_budget": score}
            yield finding("wrong_gradient", message, trial.probe, output=name, **evidence)


def _linearity(lab: Lab, adjoint: Adjoint, trial: Trial) -> Iterator[Finding]:
    """Scaling by a power of two is exact, so every gradient must scale with it."""
    inputs = {name: x * _FACTOR if name in adjoint.upstream else x for name, x in trial.case.inputs.items()}
    scaled = lab.observe(trial.probe, inputs=inputs).outputs
    for name, truth in lab.truths(trial.probe, tf32=bool(trial.observation.tf32)).items():
        once, again = trial.outputs[name], scaled[name]
        if truth is None or once is None or again is None or not bool(once.isfinite().all()):
            continue
        expected = Truth(once.double() * _FACTOR, truth.dtype, truth.budget * abs(_FACTOR))
        scores = expected.scores(again)
        if (score := float(scores.max())) > THRESHOLD:
            yield finding(
                "nonlinear_gradient",
                f"{name} does not scale with the upstream gradient when that is multiplied by {_FACTOR:g}",
                trial.probe,
                error_over_budget=score,
                cause="A gradient is clipped, or a term that does not depend on the upstream gradient is added.",
                **pinpoint(lab.op, name, scores > THRESHOLD, again, expected.value, scores),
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


def _own_backward(lab: Lab, probe: Probe) -> list[Finding]:
    upstream: Outputs = {
        name: _direction(y.value, probe, name).to(y.dtype) if y is not None and y.dtype.is_floating_point else None
        for name, y in lab.truths(probe).items()
    }
    case = lab.case(probe)
    differentiate = partial(_autograd, lab.op, upstream)
    try:
        observation, _ = lab.subject.call(probe, case, lambda: None, upstream=list(upstream.values()))
    except ProbeFailed:
        lab.oracle.run(differentiate, case)  # The probe is void if the reference has no backward either.
        raise
    refs = observation.gradients
    if refs is None:
        raise VoidProbe("the candidate is forward-only")
    for incident in observation.incidents:
        found = of_incident(incident, probe)
        return [found.model_copy(update={"message": f"in its backward, {found.message}"})]
    # A weight's gradient sums over the whole batch.
    length = max(lab.op.reduced_length(probe.sizes), math.isqrt(lab.op.work(probe.sizes)) * 4)
    tf32 = "tf32" in lab.settings.allow or bool(observation.tf32)
    thorough = not lab.oracle.is_large(probe)
    truths = lab.oracle.derive(differentiate, case, tf32, thorough, length)
    if lost := [name for name, truth in truths.items() if truth is not None and truth.is_noise]:
        why = f"in fp32 the reference itself gets no digit right in the gradient of {', '.join(lost[:8])}"
        lab.ledger.note(f"judged only by size: {why}")
    paired = lab.subject.counterparts
    gradients: Outputs = {}
    for name, expected in values(truths).items():
        theirs = paired[name].name if name in paired else name
        if expected is None or theirs not in refs or name in lab.oracle.frozen_weights:
            continue
        if (ref := refs[theirs]) is None:
            return [finding("wrong_gradient", f"its backward gives no gradient for {name}", probe, output=name)]
        flipped = name in paired and paired[name].transposed
        like = expected.reshape(ref.shape) if math.prod(ref.shape) == expected.numel() else expected
        gradient = lab.subject.fetch(probe, [ref], {name: like})[name]
        assert gradient is not None
        gradients[name] = gradient.mT if flipped else gradient.reshape(expected.shape)
    result = compare(lab.op, case, gradients, {name: truths[name] for name in gradients})
    lab.ledger.score(result.score)
    if result.finding is None:
        return []
    changes = {
        "kind": "wrong_gradient",
        "probe": probe,
        "tolerance_free": False,
        "message": f"the gradient of {result.finding.message}",
    }
    return [result.finding.model_copy(update=changes)]
