"""What a gate works with: run a probe, compare it with the oracle, record what was seen."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from kgen_guard.judge.comparison import Comparison, compare
from kgen_guard.judge.evidence import NotRun, ProbeFailed, Trial, finding
from kgen_guard.judge.ledger import Ledger
from kgen_guard.judge.screening import screen
from kgen_guard.judge.subject import Subject
from kgen_guard.numerics.oracle import Oracle, Truths, values_of
from kgen_guard.ops.base import Case, Op, Outputs, Sizes, VoidProbe
from kgen_guard.records import Finding, Probe
from kgen_guard.settings import Settings
from kgen_guard.weights import pair

_TF32_CAUSE = (
    'Pass input_precision="ieee" or "tf32x3" to tl.dot, and leave torch\'s TF32 switch off. '
    "If TF32 is wanted, verify with --allow tf32."
)


class Lab:
    def __init__(self, op: Op, settings: Settings, subject: Subject, ledgers: dict[str, Ledger]) -> None:
        self.op, self.settings, self.subject, self.ledgers = op, settings, subject, ledgers
        self.oracle = Oracle(op, settings.device)
        self.ledger = next(iter(ledgers.values()))
        """That of the gate which is running."""
        self.base = Probe(
            sizes=op.base, dtype=op.dtypes[0], seed=settings.seed, pattern="signed", variant=op.base_variant
        )
        """The probe that the others vary. If the candidate gets any simple probe right, it is that one."""
        self.base_passes = False
        self.autotune_configs = 1
        self.saw_tf32 = False
        self.notes = list(op.warnings)
        self._checked: dict[str, Comparison | ProbeFailed] = {}

    @property
    def operands(self) -> list[str]:
        """The floating inputs that are present in the base probe."""
        if self.op.is_module:
            return list(self.op.operands())
        given = self.case(self.base).inputs
        return [name for name in self.op.operands() if name in given]

    @property
    def unconstrained(self) -> list[str]:
        return [name for name in self.operands if name in self.op.unconstrained()]

    @property
    def reduced_axes(self) -> list[str]:
        """The longest first."""
        axes = self.op.axes
        return sorted((name for name in axes if axes[name].reduced), key=lambda name: -axes[name].long)

    def resized(self, changes: Sizes, **fields: Any) -> list[Probe]:
        """The base probe at other sizes, or nothing if the op has no valid sizes near those."""
        sizes = self.op.resized(self.base.sizes, changes)
        return [] if sizes is None else [self.base.but(sizes=sizes, **fields)]

    def case(self, probe: Probe) -> Case:
        return self.oracle.case(values_of(probe))

    def truths(self, probe: Probe, tf32: bool = False) -> Truths:
        return self.oracle.truths(self.case(probe), tf32 or "tf32" in self.settings.allow)

    def observe(self, probe: Probe, expected: Callable[[], Outputs] | None = None, **options: Any) -> Trial:
        """Run the candidate, and file whatever it did that no call may do.

        `expected` gives tensors shaped like the right outputs, by default the oracle's. `options` are
        fields of the worker's `Call`.
        """
        case = self.case(probe)

        def from_oracle() -> Outputs:
            return self.oracle.native(case) if self.oracle.is_large(probe) else values(self.truths(probe))

        observation, shapes = self.subject.call(probe, case, expected or from_oracle, **options)
        trial = Trial(probe, case, self.subject.outputs(probe, observation, shapes), observation)
        self.autotune_configs = max([self.autotune_configs, *(launch.configs for launch in observation.launches)])
        self.saw_tf32 |= bool(observation.tf32) and probe.dtype == "fp32"
        if options.get("action", "run") == "run":
            paired = self.subject.counterparts
            exempt = frozenset(paired[name].name if name in paired else name for name in self.op.may_modify)
            for found in screen(self.op, trial, shapes, exempt):
                self.ledgers[found.gate].add(found)
        return trial

    def compare(self, trial: Trial) -> Comparison:
        """Hold a trial against the oracle. An error that only TF32 explains is filed under PRC-01."""
        allowed = "tf32" in self.settings.allow
        result = self._compare(trial, allowed)
        if result.finding and trial.observation.tf32 and trial.probe.dtype == "fp32" and not allowed:
            strict, result = result.finding, self._compare(trial, tf32=True)
            if result.finding is None:
                message = f"fp32 operands are multiplied as TF32 by {trial.observation.tf32}: {strict.message}"
                evidence = strict.model_dump(include={"output", "index", "expected", "observed", "error_over_budget"})
                self.ledgers["PRC-01"].add(finding("tf32", message, trial.probe, cause=_TF32_CAUSE, **evidence))
        if result.finding and result.finding.kind == "unwritten_output":
            self.ledgers["RES-01"].add(result.finding)
        return result

    def compiled_to_tf32(self, kernel: str, probe: Probe) -> None:
        """Some Triton releases turn a sum of broadcast products into a TF32 `tl.dot`, which emulation misses."""
        if self.settings.emulated and probe.dtype == "fp32" and not self.saw_tf32 and "tf32" not in self.settings.allow:
            message = f"the compiler turns a sum of products in {kernel} into a TF32 matrix product"
            cause = 'Write that product as tl.dot with input_precision="ieee".'
            self.ledgers["PRC-01"].add(finding("tf32", message, None, cause=cause))

    def check(self, probe: Probe) -> list[Finding]:
        """Observe and compare, once for all the gates that ask."""
        result = self.outcome(probe)
        if isinstance(result, ProbeFailed):
            raise result
        self.ledger.score(result.score)
        return [result.finding] if result.finding else []

    def outcome(self, probe: Probe) -> Comparison | ProbeFailed:
        key = probe.model_dump_json()
        if key not in self._checked:
            try:
                self._checked[key] = self.compare(self.observe(probe))
            except ProbeFailed as failed:
                self._checked[key] = ProbeFailed(failed.finding)
        return self._checked[key]

    def passes(self, probe: Probe) -> bool:
        """For explaining a finding, which must not be lost if this probe cannot run."""
        try:
            return self.outcome(probe).finding is None
        except (VoidProbe, NotRun):
            return False

    def pair_weights(self) -> None:
        """Find the candidate's counterpart of each weight, so that probes can set it."""
        probe = self.base.but(sizes=self.op.home, pattern="own")
        ours = self.op.initial_weights(probe.sizes)
        if not ours:
            return
        theirs, _ = self.subject.call(probe, self.case(probe), lambda: None, action="describe", inputs={})
        paired = self.subject.counterparts = pair(ours, theirs.weights)
        self.oracle.frozen_weights = frozenset(weight.name for weight in ours) - set(paired)
        spare = {weight.name for weight in theirs.weights} - {other.name for other in paired.values()}
        for owner, names in (("reference", self.oracle.frozen_weights), ("candidate", spare)):
            if names:
                listed = ", ".join(sorted(names)[:12])
                self.notes.append(
                    f"These weights of the {owner} could not be paired, and keep their initial values: {listed}"
                )

    def choose_base(self) -> None:
        """Prefer a base that the candidate gets right, so that each gate fails only for its own reason.

        Raises ProbeFailed if the candidate runs on none.
        """
        try:
            self.truths(self.base)
        except VoidProbe:
            self.base = self.base.but(pattern="own")
        first, runnable = self.outcome(self.base), []
        for probe in (self.base, self.base.but(sizes=self.op.home), self.base.but(variant=None)):
            if probe.variant is None and self.op.base_variant and self.op.is_module:
                break
            with suppress(VoidProbe):
                result = self.outcome(probe)
                if isinstance(result, ProbeFailed) and self.subject.abandoned:
                    raise result
                if isinstance(result, Comparison) and result.finding is None:
                    self.base, self.base_passes = probe, True
                    return
                runnable += [probe] if isinstance(result, Comparison) else []
        if not runnable and isinstance(first, ProbeFailed):
            raise first
        self.base = runnable[0] if runnable else self.base

    def release_gpu_memory(self) -> None:
        """What torch has cached after a large probe is needed by the worker, and by other verifiers."""
        if not self.settings.emulated and torch.cuda.is_initialized():
            spare = torch.cuda.memory_reserved(self.settings.device) - torch.cuda.memory_allocated(self.settings.device)
            if spare > 2**30:
                torch.cuda.empty_cache()

    def has_room_for(self, probe: Probe) -> bool:
        """Whether a vast probe can run: its inputs, outputs and some workspace must fit on a GPU."""
        if self.settings.emulated:
            return False
        inputs = sum(x.numel() * x.element_size() for x in self.case(probe).floating.values())
        return 3 * inputs * probe.repeats < torch.cuda.mem_get_info(self.settings.device)[0]

    def _compare(self, trial: Trial, tf32: bool, thorough: bool = False) -> Comparison:
        worst = Comparison(0.0)
        for rows, truths in self.oracle.pieces(trial.case, tf32, thorough):
            result = compare(self.op, trial.case, trial.outputs, truths, rows)
            if result.finding and result.may_be_chance and not thorough:
                return self._compare(trial, tf32, thorough=True)
            if result.finding:
                return Comparison(result.score, result.finding.model_copy(update={"probe": trial.probe}))
            worst = max(worst, result, key=lambda comparison: comparison.score)
        return worst


def values(truths: Truths) -> Outputs:
    return {name: None if truth is None else truth.value for name, truth in truths.items()}
