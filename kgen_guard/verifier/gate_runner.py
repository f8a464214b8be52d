"""One candidate's way through the loose check, the integrity check and the gates."""

from __future__ import annotations

import copy
import itertools
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from kgen_guard.core.errors import OUT_OF_MEMORY, VerifierError
from kgen_guard.core.feedback import distinct_faults
from kgen_guard.core.plugins import load_gates
from kgen_guard.core.records import Finding, GateResult, LooseResult, Probe, Verdict
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.gates import CHEAPEST_FIRST, GATES, INTEGRITY_CHECK, by_id
from kgen_guard.gates.base import Gate
from kgen_guard.ops.base import Op, VoidProbe
from kgen_guard.probing import gpu_memory
from kgen_guard.probing.client import CandidateClient
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import NotRun, ProbeFailed
from kgen_guard.probing.results import GateResultBuilder
from kgen_guard.toolchain.threads import single_threaded
from kgen_guard.verifier.explain.explanation import attributed, changes_with_calls, explained
from kgen_guard.verifier.fuzzing import fuzz_probes
from kgen_guard.verifier.loose import loose_check
from kgen_guard.verifier.preparation import choose_base, compile_ahead, pair_weights

Progress = Callable[[str, int, int], None]
_ENOUGH_FAILURES = 6
_NOT_REACHED = "not reached"
_SHAPES = "CMP-03"


class GateRunner:
    def __init__(self, op: Op, settings: Settings, client: CandidateClient, progress: Progress | None) -> None:
        self._settings, self._progress = settings, progress or (lambda *_: None)
        self._extra = load_gates(settings.extra_gates)
        self.gate_ids = [gate.id for gate in (*GATES, *self._extra)]
        checks = (*GATES, INTEGRITY_CHECK, *self._extra)
        self._ledgers = {gate.id: GateResultBuilder(gate.id, gate.title, _NOT_REACHED) for gate in checks}
        self.context = ProbeContext(op, settings, client, self._ledgers)
        self.loose = LooseResult(passed=False, tolerance=settings.tolerance, message="the loose check did not run")
        self.inconclusive_reason: str | None = None
        """Why the candidate cannot pass, even if nothing is found against it."""
        self._unrunnable = False

    def run(self) -> None:
        self._guarded(self._run_all)
        self._guarded(self._explain)

    def replay(self, gate_id: str, probe: Probe) -> None:
        """Judge one probe as one gate does."""
        gate = by_id(gate_id, self._extra)

        def steps() -> None:
            pair_weights(self.context)
            self._run_gate(gate, [probe])
            self._skip_the_rest("only one probe was replayed")

        self._guarded(steps)
        self._guarded(self._explain)

    @property
    def verdict(self) -> Verdict:
        if self._settings.checks == "loose":
            return "inconclusive" if self.inconclusive_reason else "pass" if self.loose.passed else "fail"
        return "fail" if self._has_failed() else "inconclusive" if self.inconclusive_reason else "pass"

    def result(self, gate_id: str) -> GateResult:
        return self._ledgers[gate_id].result(self._is_waived(gate_id))

    def _is_waived(self, gate_id: str) -> bool:
        """No waiver excuses a candidate from running at all."""
        return gate_id in self._settings.waive and not (self._unrunnable and gate_id == GATES[0].id)

    def _has_failed(self) -> bool:
        return any(ledger.findings and not self._is_waived(ledger.id) for ledger in self._ledgers.values())

    def _guarded(self, steps: Callable[[], None]) -> None:
        try:
            with single_threaded():
                steps()
        except ProbeFailed as failed:
            self._cannot_run(failed.finding)
        except (NotRun, VerifierError) as error:
            self._give_up(str(error))
        except VoidProbe as void:
            self._give_up(f"the problem cannot be judged on its own inputs: {void}")
        except torch.OutOfMemoryError:
            self._give_up(f"{OUT_OF_MEMORY} in the verifier")
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self._give_up(f"the verifier failed with {error!r} at {Path(place.filename).name}:{place.lineno}")
            self.context.notes += [f"The findings may be incomplete: {self.inconclusive_reason}"] * self._has_failed()
        gpu_memory.release(self._settings)

    def _run_all(self) -> None:
        self._progress("loose", 0, 1)
        self.loose, failed = loose_check(self.context)
        gpu_memory.release(self._settings)
        if self._settings.checks == "loose":
            self._skip_the_rest("only the loose check was asked for")
            return
        if failed is not None and self.context.client.abandoned:
            raise failed
        try:
            pair_weights(self.context)
            choose_base(self.context)
        except ProbeFailed as problem:
            # It may still have run at the op's own size. Then the fault is one of shapes.
            same_sizes = self.loose.sizes == self.context.op.emulated
            if failed is not None or same_sizes or self.context.client.abandoned:
                raise (problem if self.context.client.abandoned else failed or problem) from None
            self._ledgers[_SHAPES].add(problem.finding)
            self._give_up("the candidate runs at no size but the op's own")
            return
        if self.context.client.only_triton and not self._settings.emulated and not self._settings.fail_fast:
            gates = (gate for gate in CHEAPEST_FIRST[:-1] if not self._is_waived(gate.id))
            compile_ahead(self.context, (probe for gate in gates for probe in gate.probes(self.context.aside())))
        for gate in (*CHEAPEST_FIRST, *self._extra):
            if self._settings.fail_fast and self._has_failed():
                self._skip_the_rest("stopped at the first failure")
            elif self.context.client.abandoned:
                self._give_up(self.context.client.abandoned)
            elif not self._is_waived(gate.id):
                self._run_gate(gate)
        first = self._ledgers[GATES[0].id]
        if not self._is_waived(first.id) and first.skipped:
            self.inconclusive_reason = self.inconclusive_reason or f"{first.id} could not execute"
        if not self._is_waived(first.id) and not self._has_failed():
            self._run_further()
        if self.loose.passed and self._has_failed() and not self._is_waived("ORD-02"):
            for found in changes_with_calls(self.context, self._findings()):
                self._ledgers["ORD-02"].add(found)

    def _run_further(self) -> None:
        """With nothing found so far: the configs of kernels that only some probe launched, and then fuzz."""
        ledger = self.context.ledger = self._ledgers[GATES[0].id]
        configs = [probe.but(config=n) for probe, count in self.context.unswept.values() for n in range(count)]
        for done, probe in enumerate(itertools.chain(configs, fuzz_probes(self.context))):
            if self._has_failed() or self.context.client.abandoned:
                break
            self._progress("fuzz", done, len(configs) + self._settings.fuzz)
            for found in self._judge(GATES[0], ledger, probe):
                owner, found = attributed(self.context, found)
                self._ledgers[owner.id].add(self._with_hint(owner, found))

    def _findings(self) -> list[Finding]:
        """In the order of a report's."""
        ids = (INTEGRITY_CHECK.id, *self.gate_ids)
        return [found for gate in ids if not self._is_waived(gate) for found in self._ledgers[gate].findings]

    def _explain(self) -> None:
        if not self._settings.explain or not self._has_failed() or self.context.client.abandoned or self._unrunnable:
            return
        self._progress("explain", 0, 1)
        first = distinct_faults(self._findings())[0][0]
        findings = self._ledgers[first.gate].findings
        place = findings.index(first)
        findings[place : place + 1] = explained(self.context, by_id(first.gate, self._extra), first)

    def _run_gate(self, gate: Gate, probes: Sequence[Probe] | None = None) -> None:
        ledger = self.context.ledger = self._ledgers[gate.id]
        if probes is None:
            probes = list({probe.model_dump_json(): probe for probe in gate.probes(self.context)}.values())
        ledger.skipped, failures = None, 0
        for done, probe in enumerate(probes):
            self._progress(gate.id, done, len(probes))
            findings = self._judge(gate, ledger, probe)
            gpu_memory.release(self._settings)
            for found in findings:
                ledger.add(self._with_hint(gate, found))
            failures += bool(findings)
            stop = self.context.client.abandoned or (self._settings.fail_fast and self._has_failed())
            if stop or (failures >= _ENOUGH_FAILURES and done + 1 < len(probes)):
                ledger.note(f"stopped after {done + 1} of {len(probes)} probes")
                break
        if not ledger.probes:
            ledger.skipped = (
                next(iter(ledger.void), self.inconclusive_reason if probes else None) or gate.not_applicable
            )
        self._progress(gate.id, len(probes), len(probes))

    def _judge(self, gate: Gate, ledger: GateResultBuilder, probe: Probe) -> list[Finding]:
        """No verdict rests on the shared binary alone, since no user would ever run that code."""
        client = self.context.client
        if self._has_failed() or not client.shares_a_binary(probe):
            return self._judge_once(gate, ledger, probe)
        before = copy.deepcopy(self._ledgers)
        findings = self._judge_once(gate, ledger, probe)
        if client.abandoned or not (doubted := findings or self._findings()):
            return findings
        for gate_id, earlier in before.items():
            self._ledgers[gate_id].restore(earlier)
        self.context.forget(probe)
        client.exact = True
        findings = self._judge_once(gate, ledger, probe)
        if findings or self._has_failed():
            client.exact = False
        else:
            ledger.note(
                f"only when compiled without Triton's specialisations ({probe.describe()}): {doubted[0].message}"
            )
        return findings

    def _judge_once(self, gate: Gate, ledger: GateResultBuilder, probe: Probe) -> list[Finding]:
        try:
            findings = gate.judge(self.context, probe)
        except ProbeFailed as failed:
            if self._is_refused_size(gate, failed.finding):
                self._ledgers[_SHAPES].add(self._with_hint(by_id(_SHAPES), failed.finding))
                ledger.void[f"the candidate does not run at this size, which {_SHAPES} reports"] += 1
                return []
            findings = [failed.finding]
        except VoidProbe as void:
            ledger.void[str(void)] += 1
            return []
        except torch.OutOfMemoryError:
            ledger.void["the GPU has no room for the float64 oracle at this size"] += 1
            return []
        except NotRun as error:
            ledger.note(f"not run ({probe.describe()}): {error}")
            self.inconclusive_reason = self.inconclusive_reason or f"{gate.id} could not run every probe: {error}"
            return []
        ledger.probes += 1
        return findings

    def _is_refused_size(self, gate: Gate, found: Finding) -> bool:
        """Gates that are about something else change sizes too. Raising there is still a fault of shapes."""
        probe, base = found.probe, self.context.base
        resized = (
            probe is not None
            and probe.dtype == base.dtype
            and probe.sizes not in (base.sizes, self.context.op.emulated)
        )
        is_elsewhere = gate.id not in ("CMP-01", _SHAPES, "RES-02") and not self._is_waived(_SHAPES)
        return resized and is_elsewhere and found.kind in ("exception", "compile_error")

    def _with_hint(self, gate: Gate, found: Finding) -> Finding:
        """If the base probe passes, whatever sets a failing probe apart from it is evidence of the cause."""
        if found.probe is None or not self.context.base_passes or not (hint := gate.hint(self.context, found)):
            return found
        return found.model_copy(update={"cause": " ".join(filter(None, [hint, found.cause]))})

    def _cannot_run(self, found: Finding) -> None:
        self._unrunnable = True
        self._ledgers[GATES[0].id].add(found)
        if found.kind == "over_resources":
            self._ledgers["RES-02"].add(found)
        self._skip_the_rest("the candidate does not run")

    def _give_up(self, reason: str) -> None:
        self.inconclusive_reason = self.inconclusive_reason or one_line(reason, 600)
        self._skip_the_rest(one_line(reason, 600))

    def _skip_the_rest(self, reason: str) -> None:
        for ledger in self._ledgers.values():
            if ledger.skipped == _NOT_REACHED:
                ledger.skipped = reason
