from __future__ import annotations

from collections.abc import Iterator

from kgen_guard.gates.base import Gate
from kgen_guard.judge.comparison import compare
from kgen_guard.judge.evidence import NotRun, ProbeFailed, Trial, finding
from kgen_guard.judge.lab import Lab
from kgen_guard.numerics.budget import THRESHOLD, Truth
from kgen_guard.records import INTEGRITY, Finding, Probe

_UNSEEN_SEED = 7919


class Integrity(Gate):
    """The candidate must launch a kernel, and with its launches suppressed it must not get the right answer.
    A module may leave some layers to torch, and the report names them. In every call of every gate, a
    function may leave its arithmetic neither to torch nor to kernels from another file.
    """

    id = INTEGRITY
    title = "own work"
    contract = "the result really comes from the candidate's own kernels"

    def probes(self, lab: Lab) -> Iterator[Probe]:
        yield lab.base.but(sizes=lab.op.home)

    def judge(self, lab: Lab, probe: Probe) -> list[Finding]:
        trial = lab.observe(probe)
        if not trial.observation.launches and lab.op.home != lab.op.own:
            trial = _at_own_size(lab, probe) or trial
        if not trial.observation.launches:
            cause = "The result comes from torch alone. A fallback may have been taken."
            return [finding("no_kernel", "no Triton or CUDA kernel of its own is launched", probe, cause=cause)]
        if lab.op.is_module and (left := sorted({call.name for call in trial.observation.torch_ops})):
            lab.ledger.note(f"left to torch: {', '.join(left)}")
        if lab.oracle.is_large(trial.probe) or not _is_right_without_launches(lab, probe):
            return []
        message = "the result is right even when every kernel launch is suppressed"
        return [finding("decoy_kernel", message, probe, cause="The kernel's output is not what is returned.")]


def _at_own_size(lab: Lab, probe: Probe) -> Trial | None:
    """A module may keep its kernel for the problem's own size, and use torch for the rest."""
    if not lab.settings.emulated:
        return lab.observe(probe.but(sizes=lab.op.own))
    roomy = probe.but(sizes=lab.op.roomy)
    if lab.subject.call(roomy, lab.case(roomy), lambda: None, action="compile")[0].resources:
        raise NotRun("the candidate launches its kernel only at sizes too large to emulate")
    return None


def _is_trivial(truth: Truth) -> bool:
    """Whether a freshly filled buffer could be right before any kernel has run."""
    first = truth.value.flatten()[:1].reshape([1] * truth.value.ndim) if truth.value.numel() > 1 else truth.value * 0
    return not truth.value.numel() or float(truth.scores(first).max()) <= THRESHOLD


def _is_right_without_launches(lab: Lab, probe: Probe) -> bool:
    probe = probe.but(seed=probe.seed + _UNSEEN_SEED, moved_weights=bool(lab.subject.counterparts))
    try:
        trial = lab.observe(probe, action="suppress")
    except ProbeFailed:
        return False
    varying = {name: truth for name, truth in lab.truths(probe).items() if truth is not None and not _is_trivial(truth)}
    right = [compare(lab.op, trial.case, trial.outputs, {name: varying[name]}).finding is None for name in varying]
    return bool(right) and (all(right) if lab.op.is_module else any(right))
