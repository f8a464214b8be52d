"""What a gate works with: run a probe, compare it with the oracle, record what was seen."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kgen_guard.core.records import Finding, Probe
from kgen_guard.core.settings import Settings
from kgen_guard.numerics.oracle import ExpectedOutputs, Oracle, values_of
from kgen_guard.ops.base import Case, Op, Outputs, Sizes, VoidProbe
from kgen_guard.probing.client import CandidateClient
from kgen_guard.probing.comparison import Comparison, against_oracle
from kgen_guard.probing.evidence import NotRun, ProbeFailed, ProbeRun, finding
from kgen_guard.probing.results import GateResultBuilder
from kgen_guard.probing.screening import screen

_TF32_CAUSE = (
    'Pass input_precision="ieee" or "tf32x3" to tl.dot, and leave torch\'s TF32 switch off. '
    "If TF32 is wanted, verify with --allow tf32."
)


class ProbeContext:
    def __init__(
        self, op: Op, settings: Settings, client: CandidateClient, ledgers: dict[str, GateResultBuilder]
    ) -> None:
        self.op, self.settings, self.client, self.ledgers = op, settings, client, ledgers
        self.oracle = Oracle(op, settings.device)
        self.ledger = next(iter(ledgers.values()))
        """That of the gate which is running."""
        self.base = Probe(
            sizes=op.aligned, dtype=op.dtypes[0], seed=settings.seed, pattern="signed", variant=op.base_variant
        )
        """The probe that the others vary. If the candidate gets any simple probe right, it is that one."""
        self.base_passes = False
        self.autotune_configs = 1
        self.unswept: dict[str, tuple[Probe, int]] = {}
        """Autotuned kernels that no probe has pinned a config of: a probe that launches each, and its configs."""
        self._swept: set[str] = set()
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

    def truths(self, probe: Probe, tf32: bool = False) -> ExpectedOutputs:
        return self.oracle.truths(self.case(probe), tf32 or "tf32" in self.settings.allow)

    def observe(self, probe: Probe, expected: Callable[[], Outputs] | None = None, **options: Any) -> ProbeRun:
        """Run the candidate, and file whatever it did that no call may do.

        `expected` gives tensors shaped like the right outputs, by default the oracle's. `options` are
        fields of the worker's `Call`.
        """
        case = self.case(probe)

        def from_oracle() -> Outputs:
            return self.oracle.native(case) if self.oracle.is_large(probe) else values(self.truths(probe))

        observation, shapes = self.client.call(probe, case, expected or from_oracle, **options)
        run = ProbeRun(probe, case, self.client.outputs(probe, observation, shapes), observation)
        for launch in (launch for launch in observation.launches if launch.configs > 1):
            self.autotune_configs = max(self.autotune_configs, launch.configs)
            if probe.config is not None:
                self._swept.add(launch.kernel)
                self.unswept.pop(launch.kernel, None)
            elif launch.kernel not in self._swept and probe.plant is None and probe.repeats == 1:
                self.unswept.setdefault(launch.kernel, (probe, launch.configs))
        self.saw_tf32 |= bool(observation.tf32) and probe.dtype == "fp32"
        if options.get("action", "run") == "run":
            paired = self.client.counterparts
            exempt = frozenset(paired[name].name if name in paired else name for name in self.op.may_modify)
            for found in screen(self.op, run, shapes, exempt):
                self.ledgers[found.gate].add(found)
        return run

    def compare(self, run: ProbeRun) -> Comparison:
        """Hold a trial against the oracle. An error that only TF32 explains is filed under PRC-01."""
        allowed = "tf32" in self.settings.allow
        result = self._compare(run, allowed)
        if result.finding and run.observation.tf32 and run.probe.dtype == "fp32" and not allowed:
            strict, result = result.finding, self._compare(run, tf32=True)
            if result.finding is None:
                message = f"fp32 operands are multiplied as TF32 by {run.observation.tf32}: {strict.message}"
                evidence = strict.model_dump(include={"output", "index", "expected", "observed", "error_over_budget"})
                self.ledgers["PRC-01"].add(finding("tf32", message, run.probe, cause=_TF32_CAUSE, **evidence))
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

    def fails(self, probe: Probe) -> bool:
        """Not the opposite of `passes`: a probe that cannot run does neither."""
        try:
            return self.outcome(probe).finding is not None
        except (VoidProbe, NotRun):
            return False

    def forget(self, probe: Probe) -> None:
        self._checked.pop(probe.model_dump_json(), None)

    def aside(self) -> ProbeContext:
        """A lab for trying things out. What it finds is filed with no gate, and it spares the sanitizer."""
        other = copy.copy(self)
        other.ledgers = {gate: GateResultBuilder(gate, ledger.title) for gate, ledger in self.ledgers.items()}
        other.ledger, other._checked = other.ledgers[self.ledger.id], {}
        other.settings = self.settings.model_copy(update={"sanitize": False})
        return other

    def _compare(self, run: ProbeRun, tf32: bool) -> Comparison:
        result = against_oracle(self.oracle, run.case, run.outputs, tf32)
        return replace(result, finding=result.finding and result.finding.model_copy(update={"probe": run.probe}))


def values(truths: ExpectedOutputs) -> Outputs:
    return {name: None if truth is None else truth.value for name, truth in truths.items()}
