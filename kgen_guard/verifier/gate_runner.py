"""Takes one candidate through the loose check, the integrity check and the gates."""

import itertools
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from kgen_guard.core.debug import log
from kgen_guard.core.errors import OUT_OF_MEMORY, VerifierError
from kgen_guard.core.feedback import distinct_faults
from kgen_guard.core.records import INTEGRITY, Finding, GateResult, LooseResult, Probe, Progress, ReasonCode, Verdict
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.gates import built_in_gates, by_id, load_extra_gates
from kgen_guard.gates.base import Gate
from kgen_guard.ops.base import Op, VoidProbe
from kgen_guard.probing import gpu_memory
from kgen_guard.probing.client import CandidateClient
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import ProbeFailed
from kgen_guard.probing.results import GateResultBuilder, ProbeResult
from kgen_guard.toolchain.threads import single_threaded
from kgen_guard.verifier.explain.explanation import attribute, explain
from kgen_guard.verifier.fuzzing import fuzz_probes
from kgen_guard.verifier.loose import changes_with_calls, loose_check
from kgen_guard.verifier.preparation import choose_base, compile_ahead, pair_weights

_ENOUGH_FAILURES = 6
_NOT_REACHED = "not reached"
_VALUES, _SHAPES = "CMP-01", "CMP-03"


class GateRunner:
    def __init__(self, op: Op, settings: Settings, client: CandidateClient, progress: Progress) -> None:
        self._settings, self._client, self._progress = settings, client, progress
        self._context = ProbeContext(op, settings, client)
        self._gates = [by_id(INTEGRITY), *built_in_gates(), *load_extra_gates(settings.extra_gates)]
        self._builders = {gate.id: GateResultBuilder(gate.id, gate.title, _NOT_REACHED) for gate in self._gates}
        self._unrunnable = False
        self.loose = LooseResult(passed=False, tolerance=settings.tolerance, message="the loose check did not run")
        self.notes = list(op.warnings)
        self.inconclusive_reason: str | None = None
        """Why the candidate cannot pass, even if nothing is found against it."""
        self.reason_code: ReasonCode | None = None

    def run(self) -> None:
        """Run every check, and explain the first fault."""
        self._guarded(self._run_all)
        self._guarded(self._explain)

    def replay(self, gate_id: str, probe: Probe) -> None:
        """Run one probe under one gate."""
        gate = by_id(gate_id, self._gates)

        def steps() -> None:
            self.notes += pair_weights(self._context)
            self._run_gate(gate, [probe])
            self._skip_the_rest("only one probe was replayed")

        self._guarded(steps)
        self._guarded(self._explain)

    @property
    def verdict(self) -> Verdict:
        if self._settings.checks == "strict" and self._findings():
            return "fail"
        if self.inconclusive_reason:
            return "inconclusive"
        return "pass" if self._settings.checks == "strict" or self.loose.passed else "fail"

    def results(self) -> list[GateResult]:
        return [builder.build(self._is_waived(builder.id)) for builder in self._builders.values()]

    def _is_waived(self, gate_id: str) -> bool:
        """Return whether a gate's findings are ignored. No waiver excuses a candidate from running at all."""
        return gate_id in self._settings.waive and not (self._unrunnable and gate_id == _VALUES)

    def _findings(self) -> list[Finding]:
        """Return the findings that count, in the order of a report."""
        counted = (builder for builder in self._builders.values() if not self._is_waived(builder.id))
        return [found for builder in counted for found in builder.findings]

    def _guarded(self, steps: Callable[[], None]) -> None:
        """Run `steps`, and turn whatever they raise into a finding or a reason for no verdict."""
        try:
            with single_threaded():
                try:
                    steps()
                finally:
                    self._route(self._context.take_violations())
        except ProbeFailed as failed:
            self._unrunnable = True
            self._builders[_VALUES].add(failed.finding)
            if failed.finding.kind == "over_resources":
                self._builders["RES-02"].add(failed.finding)
            self._skip_the_rest("the candidate does not run")
        except VerifierError as error:
            log.debug("The verification stopped.", exc_info=True)
            self._give_up(str(error), error.code)
        except VoidProbe as void:
            self._give_up(f"the problem cannot be judged on its own inputs: {void}", "unusable_problem")
        except torch.OutOfMemoryError:
            self._give_up(f"{OUT_OF_MEMORY} in the verifier", "out_of_memory")
        except Exception as error:
            log.debug("The verifier failed.", exc_info=True)
            place = traceback.extract_tb(error.__traceback__)[-1]
            reason = f"the verifier failed with {error!r} at {Path(place.filename).name}:{place.lineno}"
            self._give_up(reason, "verifier_fault")
            if self._findings():
                self.notes.append(f"The findings may be incomplete: {self.inconclusive_reason}")
        gpu_memory.release(self._settings)

    def _run_all(self) -> None:
        self._progress("loose", 0, 1)
        self.loose, loose_failure = loose_check(self._context)
        gpu_memory.release(self._settings)
        if self._settings.checks == "loose":
            self._skip_the_rest("only the loose check was asked for")
            return
        if not self._prepare(loose_failure):
            return
        gates = sorted(self._gates, key=lambda gate: gate.cost)
        if self._client.only_triton and not self._settings.emulated and not self._settings.fail_fast:
            launching = (gate for gate in gates if gate.compile_ahead and not self._is_waived(gate.id))
            compile_ahead(self._context, (p for gate in launching for p in gate.probes(self._context.scratch())))
        for gate in gates:
            if self._settings.fail_fast and self._findings():
                self._skip_the_rest("stopped at the first failure")
            elif self._client.abandoned:
                self._give_up(self._client.abandoned, "not_run")
            elif not self._is_waived(gate.id):
                self._run_gate(gate)
        if not self._is_waived(_VALUES):
            if self._builders[_VALUES].skipped:
                self._rule_out_a_pass(f"{_VALUES} could not execute", "not_run")
            self._fuzz()
        if self.loose.passed and self._findings() and not self._is_waived("ORD-02"):
            self._route(changes_with_calls(self._context, self._findings()))

    def _prepare(self, loose_failure: ProbeFailed | None) -> bool:
        """Pair the weights and choose the base probe. Returns whether the gates can run."""
        if loose_failure and self._client.abandoned:
            raise loose_failure
        try:
            self.notes += pair_weights(self._context)
            choose_base(self._context)
        except ProbeFailed as failure:
            if loose_failure and not self._client.abandoned:
                raise loose_failure from None
            if self._client.abandoned or self.loose.sizes == self._context.op.emulated:
                raise
            # It ran in the loose check, at the nominal size, so the fault is one of shapes.
            self._builders[_SHAPES].add(failure.finding)
            self._give_up("the candidate runs at no size but the op's own", "not_run")
            return False
        self._route(self._context.take_violations())
        return True

    def _run_gate(self, gate: Gate, probes: Sequence[Probe] | None = None) -> None:
        builder = self._builders[gate.id]
        if probes is None:
            probes = list({probe.model_dump_json(): probe for probe in gate.probes(self._context)}.values())
        builder.skipped, failures = None, 0
        for done, probe in enumerate(probes):
            self._progress(gate.id, done, len(probes))
            findings = self._run_probe(gate, probe)
            gpu_memory.release(self._settings)
            for found in findings:
                self._add(gate, found)
            failures += bool(findings)
            stop = self._client.abandoned or (self._settings.fail_fast and self._findings())
            if stop or (failures >= _ENOUGH_FAILURES and done + 1 < len(probes)):
                builder.note(f"stopped after {done + 1} of {len(probes)} probes")
                break
        if not builder.probes:
            not_run = self.inconclusive_reason if probes else None
            builder.skipped = next(iter(builder.void), not_run) or gate.not_applicable
        self._progress(gate.id, len(probes), len(probes))

    def _fuzz(self) -> None:
        """Until something is found, run the autotune configs that no gate has pinned, and then random probes."""
        configs = [probe.but(config=n) for probe, count in self._context.unswept.values() for n in range(count)]
        for done, probe in enumerate(itertools.chain(configs, fuzz_probes(self._context))):
            if self._findings() or self._client.abandoned:
                break
            self._progress("fuzz", done, len(configs) + self._settings.fuzz)
            for found in self._run_probe(by_id(_VALUES), probe):
                self._add(*attribute(self._context, found))

    def _run_probe(self, gate: Gate, probe: Probe) -> list[Finding]:
        """Run one probe and record what came of it. Returns the gate's own findings, which are not recorded yet."""
        result, builder = self._run_confirmed(gate, probe), self._builders[gate.id]
        self._route(result.routed)
        for score in result.scores:
            builder.score(score)
        for note in result.notes:
            builder.note(note)
        if result.not_run:
            builder.note(f"not run ({probe.describe()}): {result.not_run}")
            self._rule_out_a_pass(f"{gate.id} could not run every probe: {result.not_run}", result.not_run.code)
        elif result.void:
            builder.void[result.void] += 1
        elif result.findings and self._is_refused_size(gate, result.findings[0]):
            self._add(by_id(_SHAPES), result.findings.pop(0))
            builder.void[f"the candidate does not run at this size, which {_SHAPES} reports"] += 1
        else:
            builder.probes += 1
        return result.findings

    def _run_confirmed(self, gate: Gate, probe: Probe) -> ProbeResult:
        """Run one probe. If it fails on the unspecialised build, rerun it on Triton's normal build and keep that.

        No user would ever run the unspecialised build, so no verdict may rest on it alone.
        """
        client, result = self._client, gate.run(self._context, probe)
        suspected = self._counted(result)
        if not suspected or self._findings() or client.abandoned or not client.shares_a_binary(probe):
            return result
        self._context.forget(probe)
        client.exact = True
        result = gate.run(self._context, probe)
        if self._counted(result):
            client.exact = False
        else:
            where = f"only when compiled without Triton's specialisations ({probe.describe()})"
            result.notes.append(f"{where}: {suspected[0].message}")
        return result

    def _counted(self, result: ProbeResult) -> list[Finding]:
        return result.findings + [found for found in result.routed if not self._is_waived(found.gate)]

    def _is_refused_size(self, gate: Gate, found: Finding) -> bool:
        """Return whether the candidate raised at a size that a gate chose for another purpose: a fault of shapes."""
        probe, base = found.probe, self._context.base
        if probe is None or gate.id in (_VALUES, _SHAPES, "RES-02") or self._is_waived(_SHAPES):
            return False
        resized = probe.dtype == base.dtype and probe.sizes not in (base.sizes, self._context.op.emulated)
        return resized and found.kind in ("exception", "compile_error")

    def _add(self, gate: Gate, found: Finding) -> None:
        """Record a finding. If the base probe passes, what sets this probe apart from it hints at the cause."""
        if found.probe and self._context.base_passes and (hint := gate.hint(self._context, found.probe, found)):
            found = found.model_copy(update={"cause": f"{hint} {found.cause}" if found.cause else hint})
        self._route(self._context.take_violations())
        self._builders[gate.id].add(found)

    def _route(self, findings: Iterable[Finding]) -> None:
        for found in findings:
            self._builders[found.gate].add(found)

    def _explain(self) -> None:
        if not self._settings.explain or not self._findings() or self._client.abandoned or self._unrunnable:
            return
        self._progress("explain", 0, 1)
        first = distinct_faults(self._findings())[0][0]
        findings = self._builders[first.gate].findings
        place = findings.index(first)
        findings[place : place + 1] = explain(self._context, by_id(first.gate, self._gates), first)

    def _rule_out_a_pass(self, reason: str, code: ReasonCode) -> None:
        if self.inconclusive_reason is None:
            self.inconclusive_reason, self.reason_code = reason, code

    def _give_up(self, reason: str, code: ReasonCode) -> None:
        self._rule_out_a_pass(one_line(reason, 600), code)
        self._skip_the_rest(one_line(reason, 600))

    def _skip_the_rest(self, reason: str) -> None:
        for builder in self._builders.values():
            if builder.skipped == _NOT_REACHED:
                builder.skipped = reason
