"""Takes one candidate through the loose check, the integrity check and the gates."""

import itertools
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from kgen_guard.core.debug import log
from kgen_guard.core.errors import OUT_OF_MEMORY, VerifierError
from kgen_guard.core.feedback import distinct_faults
from kgen_guard.core.records import INTEGRITY, Finding, LooseResult, Probe, Progress
from kgen_guard.core.settings import Settings
from kgen_guard.gates import built_in_gates, by_id, load_extra_gates
from kgen_guard.gates.base import Gate, repeats_hint
from kgen_guard.gates.integrity import OtherPaths
from kgen_guard.ops.base import Op, VoidProbe
from kgen_guard.probing import gpu_memory
from kgen_guard.probing.client import CandidateClient
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import NotRun, ProbeFailed
from kgen_guard.probing.results import ProbeResult
from kgen_guard.toolchain.threads import single_threaded
from kgen_guard.verifier.explain.explanation import attribute, explain
from kgen_guard.verifier.fuzzing import fuzz_probes
from kgen_guard.verifier.grading import Grader, excesses, tamed
from kgen_guard.verifier.loose import changes_with_calls, loose_check
from kgen_guard.verifier.preparation import choose_base, compile_ahead, pair_weights, require_a_size_to_emulate
from kgen_guard.verifier.sporadic import wrong_now_and_then
from kgen_guard.verifier.verdicts import Verdicts

_ENOUGH_FAILURES = 6
_VALUES, _SHAPES = "CMP-01", "CMP-03"
_MOST_FUZZED_SHAPES = 3
_FEWER_SHAPES = "The kernel's language compiles for each shape, so fewer shapes were probed, and none was shrunk."


class GateRunner:
    """Runs every gate's probes on the task first, and then those beyond it.

    In that order, no crash or early stop beyond the task can hide a fault on it.
    """

    def __init__(self, op: Op, settings: Settings, client: CandidateClient, progress: Progress) -> None:
        self._settings, self._client, self._progress = settings, client, progress
        self.context = ProbeContext(op, settings, client)
        self._gates = [by_id(INTEGRITY), *built_in_gates(), *load_extra_gates(settings.extra_gates)]
        self._grader, self._unrunnable = Grader(self.context), False
        self._failures: Counter[tuple[str, bool]] = Counter()
        """How many probes of each gate have failed, by whether that was on the task."""
        self._done: dict[str, set[str]] = {gate.id: set() for gate in self._gates}
        self.verdicts = Verdicts(self._gates, settings)
        self.loose = LooseResult(passed=False, tolerance=settings.tolerance, message="the loose check did not run")
        self.notes = list(op.warnings)

    def run(self, small_first: bool = False) -> None:
        """Run every check, and explain the first fault. For `small_first`, see `Task`."""

        def steps() -> None:
            if not (small_first and self._base_probe_rejects()):
                self._run_all()

        self._guarded(steps)
        self._guarded(self._explain)

    def replay(self, gate_id: str, probe: Probe) -> None:
        """Run one probe under one gate."""
        gate = by_id(gate_id, self._gates)

        def steps() -> None:
            self.notes += pair_weights(self.context)
            self._run_gate(gate, [probe], total=1)
            self._settle(gate, had_probes=True)
            self.verdicts.skip_the_rest("only one probe was replayed")

        self._guarded(steps)
        self._guarded(self._explain)

    def _guarded(self, steps: Callable[[], None]) -> None:
        """Run `steps`, and turn whatever they raise into a finding or a reason for no verdict."""
        verdicts = self.verdicts
        try:
            with single_threaded():
                steps()
        except ProbeFailed as failed:
            self._unrunnable = True
            verdicts.waived.discard(_VALUES)  # No waiver excuses a candidate from running at all.
            verdicts.add(_VALUES, failed.finding)
            if failed.finding.kind == "over_resources":
                verdicts.add("RES-02", failed.finding)
            verdicts.skip_the_rest("the candidate does not run")
        except VerifierError as error:
            log.debug("The verification stopped.", exc_info=True)
            verdicts.give_up(str(error), error.code)
        except VoidProbe as void:
            verdicts.give_up(f"the problem cannot be judged on its own inputs: {void}", "unusable_problem")
        except torch.OutOfMemoryError:
            self.context.note_lack_of_room()
            verdicts.give_up(f"{OUT_OF_MEMORY} in the verifier", self._client.out_of_memory_code)
        except Exception as error:
            log.debug("The verifier failed.", exc_info=True)
            place = traceback.extract_tb(error.__traceback__)[-1]
            reason = f"the verifier failed with {error!r} at {Path(place.filename).name}:{place.lineno}"
            verdicts.give_up(reason, "verifier_fault")
            if verdicts.findings():
                self.notes.append(f"The findings may be incomplete: {reason}")
        gpu_memory.release(self._settings)

    def _base_probe_rejects(self) -> bool:
        """Run the base probe alone, and return whether that shows wrong values on the task. Nothing else is kept."""
        context, values = self.context, by_id(_VALUES)
        # Where only the task's sizes count, a kernel may settle on the first size that it meets.
        if self._settings.checks == "loose" or "size" in self._settings.allowed or _VALUES in self.verdicts.waived:
            return False
        try:
            pair_weights(context)
            if isinstance(outcome := context.outcome(context.base), ProbeFailed):
                raise outcome
        except (ProbeFailed, VoidProbe, NotRun):
            if self._client.abandoned:
                raise
            return False  # It may take only the task's own sizes.
        if outcome.finding is None or outcome.finding.beyond:
            return False
        context.base_is_sound = False
        if (found := self._grader.grade(values, outcome.finding)).beyond:
            return False
        self.verdicts.builders[_VALUES].probes += 1
        self.verdicts.add(_VALUES, found)
        self.verdicts.skip_the_rest("stopped at the first failure")
        return True

    def _run_all(self) -> None:
        context, verdicts = self.context, self.verdicts
        self._progress("loose", 0, 1)
        self.loose, loose_failure = loose_check(context)
        gpu_memory.release(self._settings)
        if self._settings.checks == "loose":
            verdicts.skip_the_rest("only the loose check was asked for")
            return
        if not self._prepare(loose_failure):
            return
        gates = [gate for gate in sorted(self._gates, key=lambda gate: gate.cost) if gate.id not in verdicts.waived]
        if self._client.compiles_each_shape:
            self.notes.append(_FEWER_SHAPES)
        may_stop_soon = self._settings.fail_fast and not (self.loose.passed and context.base_passes)
        if self._client.only_triton and not may_stop_soon:
            later = [probe for gate in gates if self._compiles(gate) for probe in gate.probes(context.scratch())]
            compile_ahead(context, sorted(later, key=lambda probe: not self._is_on_task(probe)))
        self._run_gates(gates, on_task=True)
        if _VALUES not in verdicts.waived and not verdicts.builders[_VALUES].probes and not self._must_stop():
            verdicts.rule_out_a_pass(f"{_VALUES} could not execute", "not_run")
        verdicts.task_is_done = True
        self._run_gates(gates, on_task=False)
        context.oracle.probes_are_shared = False
        if _VALUES not in verdicts.waived:
            self._fuzz()
        if not (verdicts.wrong_on_task or self._must_stop() or self._client.abandoned):
            self._check_other_paths()
        if not (verdicts.wrong_on_task or self._must_stop()) and (unreached := self._client.coverage.note()):
            self.notes.append(unreached)
        if self.loose.passed and verdicts.findings() and "ORD-02" not in verdicts.waived:
            self._route(by_id("ORD-02"), changes_with_calls(context, verdicts.findings()))
        if not verdicts.wrong_on_task and "ORD-02" not in verdicts.waived:
            self._route(by_id("ORD-02"), wrong_now_and_then(context))

    def _prepare(self, loose_failure: ProbeFailed | None) -> bool:
        """Pair the weights and choose the base probe. Returns whether the gates can run."""
        context = self.context
        if loose_failure and self._client.abandoned:
            raise loose_failure
        try:
            self.notes += pair_weights(context)
            choose_base(context, runs_at_nominal=not (self._settings.emulated or loose_failure))
        except ProbeFailed as failure:
            if loose_failure and not self._client.abandoned:
                require_a_size_to_emulate(context, loose_failure.finding)
                raise loose_failure from None
            if self._client.abandoned or self.loose.sizes == context.op.emulated:
                raise
            # It ran in the loose check, at the nominal size, so the fault is one of shapes.
            beyond = [] if context.op.contract.declared_ranges else ["size"]
            self.verdicts.add(_SHAPES, failure.finding.model_copy(update={"beyond": beyond}))
            self.verdicts.give_up("the candidate runs at no size but the op's own", "not_run")
            return False
        if self._settings.emulated and self.loose.sizes != context.home:
            self.loose = loose_check(context)[0]
        self._route(by_id(_VALUES), context.take_violations())
        return True

    def _compiles(self, gate: Gate) -> bool:
        """Return whether the code for a gate's probes is worth compiling ahead."""
        if not self._settings.emulated:
            return gate.compile_ahead
        # Only RES-02 compiles here. Layers that are left to torch would run once more, at that gate's large sizes.
        return gate.id == "RES-02" and not self.context.op.contract.torch_layers

    def _is_on_task(self, probe: Probe) -> bool:
        """Return whether a probe stays on the task, or differs from it only in the sizes that stand in for it."""
        context = self.context
        stands_in = probe.sizes in (context.base.sizes, context.home)
        return not excesses(context, probe) and (stands_in or context.on_task(probe.sizes))

    def _must_stop(self) -> bool:
        """Return whether `fail_fast` has its answer. A fault beyond the task leaves the task verdict open."""
        verdicts = self.verdicts
        return self._settings.fail_fast and bool(
            verdicts.wrong_on_task or (verdicts.task_is_done and verdicts.findings())
        )

    def _run_gates(self, gates: Sequence[Gate], on_task: bool) -> None:
        for gate in gates:
            if self._must_stop():
                self.verdicts.skip_the_rest("stopped at the first failure")
            elif self._client.abandoned:
                self.verdicts.give_up(self._client.abandoned, "not_run")
            else:
                probes = list({probe.model_dump_json(): probe for probe in gate.probes(self.context)}.values())
                self._run_gate(gate, [probe for probe in probes if self._is_on_task(probe) == on_task], len(probes))
                if not on_task:
                    self._settle(gate, had_probes=bool(probes))

    def _run_gate(self, gate: Gate, probes: list[Probe], total: int) -> None:
        """Run some of a gate's `total` probes, until enough have failed."""
        builder, done = self.verdicts.builders[gate.id], self._done[gate.id]
        while probes:
            probe = probes.pop(0)
            if probe.model_dump_json() in done:
                continue
            # Mild failures never end the probes on the task.
            failures = self._failures[gate.id, True]
            if self.verdicts.task_is_done:
                failures += self._failures[gate.id, False]
            if self._client.abandoned or self._must_stop() or failures >= _ENOUGH_FAILURES:
                builder.stopped = f"stopped after {len(done)} of {total} probes"
                break
            self._progress(gate.id, min(len(done), total), total)
            done.add(probe.model_dump_json())
            result = self._run_probe(gate, probe)
            if result.refused:
                probes[:0] = self._at_accepted_sizes(probe)
            findings = [self._add(gate, self._grader.grade(gate, found)) for found in result.findings]
            if findings:
                self._failures[gate.id, not all(found.beyond for found in findings)] += 1
            if builder.probes or builder.findings:
                builder.skipped = None
            gpu_memory.release(self._settings)

    def _settle(self, gate: Gate, had_probes: bool) -> None:
        """Say why a gate that has judged no probe is skipped."""
        builder, reason = self.verdicts.builders[gate.id], self.verdicts.inconclusive_reason
        if not builder.probes:
            builder.skipped = next(iter(builder.void), reason[0] if reason and had_probes else gate.not_applicable)
        self._progress(gate.id, len(self._done[gate.id]), len(self._done[gate.id]))

    def _at_accepted_sizes(self, probe: Probe) -> list[Probe]:
        """Return a refused probe with the base probe's size on each axis that the constructor is told."""
        op = self.context.op
        changes = {axis: size for axis, size in probe.sizes.items() if axis not in op.constructor_axes}
        sizes = op.resized(self.context.base.sizes, changes)
        return [probe.but(sizes=sizes)] if sizes else []

    def _fuzz(self) -> None:
        """Run the autotune configs that no gate has pinned, and then random probes, until one fails on the task."""
        context, verdicts, values = self.context, self.verdicts, by_id(_VALUES)
        configs = [probe.but(config=n) for probe, count in context.unswept.values() for n in range(count)]
        new_sizes = 0
        for done, probe in enumerate(itertools.chain(configs, fuzz_probes(context))):
            if verdicts.wrong_on_task or self._must_stop() or self._client.abandoned:
                break
            self._progress("fuzz", done, max(done + 1, len(configs) + self._settings.fuzz))
            if verdicts.findings():
                probe = tamed(context, probe)  # Only the task verdict is still open.
            if self._client.compiles_each_shape and probe.config is None:
                new_sizes += probe.sizes != context.base.sizes
                if new_sizes > _MOST_FUZZED_SHAPES:
                    probe = probe.but(sizes=context.base.sizes)
            for found in self._run_probe(values, probe).findings:
                owner, found = attribute(context, found)
                self._add(owner, self._grader.grade(values, found))

    def _check_other_paths(self) -> None:
        """Finish the integrity check, now that the probes have shown which paths the candidate takes."""
        gate = OtherPaths()
        for probe in gate.probes(self.context):
            for found in self._run_probe(gate, probe).findings:
                self.verdicts.add(gate.id, found)
            if self.verdicts.wrong_on_task or self._client.abandoned:
                break

    def _run_probe(self, gate: Gate, probe: Probe) -> ProbeResult:
        """Run one probe, and record all that came of it but the gate's own findings."""
        result, builder = self._run_confirmed(gate, probe), self.verdicts.builders[gate.id]
        self._route(gate, result.routed)
        for score in result.scores:
            builder.score(score)
        builder.own_work = result.own_work or builder.own_work
        for note in result.notes:
            builder.note(note)
        if result.not_run:
            builder.note_not_run(probe.describe(), str(result.not_run))
            reason = f"{gate.id} could not run every probe: {result.not_run}"
            self.verdicts.rule_out_a_pass(reason, result.not_run.code, self._is_on_task(probe))
        elif result.void:
            builder.void[result.void] += 1
        elif result.findings and self._raised_at_other_sizes(gate, result.findings[0]):
            self._add(by_id(_SHAPES), self._grader.grade(gate, result.findings.pop(0)))
            builder.void[f"the candidate does not run at this size, which {_SHAPES} reports"] += 1
        else:
            builder.probes += 1
        return result

    def _run_confirmed(self, gate: Gate, probe: Probe) -> ProbeResult:
        """Run one probe. If it fails on the unspecialised build, rerun it on Triton's normal build and keep that.

        No user would ever run the unspecialised build, so no verdict may rest on it alone.
        """
        client, result = self._client, gate.run(self.context, probe)
        suspected = self._counted(result)
        is_settled = self.verdicts.wrong_on_task or (self.verdicts.findings() and not self._is_on_task(probe))
        if not suspected or is_settled or client.abandoned or not client.shares_a_binary(probe):
            return result
        self.context.forget(probe)
        client.exact = True
        result = gate.run(self.context, probe)
        if self._counted(result):
            client.exact = False
        else:
            where = f"only when compiled without Triton's specialisations ({probe.describe()})"
            result.notes.append(f"{where}: {suspected[0].message}")
        return result

    def _counted(self, result: ProbeResult) -> list[Finding]:
        return result.findings + [found for found in result.routed if found.gate not in self.verdicts.waived]

    def _raised_at_other_sizes(self, gate: Gate, found: Finding) -> bool:
        """Return whether the candidate raised at a size that a gate chose for another purpose: a fault of shapes."""
        probe, base = found.probe, self.context.base
        if probe is None or gate.id in (_VALUES, _SHAPES, "RES-02") or _SHAPES in self.verdicts.waived:
            return False
        resized = probe.dtype == base.dtype and probe.sizes not in (base.sizes, self.context.home)
        return resized and found.kind in ("exception", "compile_error")

    def _add(self, gate: Gate, found: Finding) -> Finding:
        """Record a graded finding. If the base probe passes, what sets this probe apart from it hints at the cause."""
        if found.probe and self.context.base_passes and (hint := self._hint(gate, found.probe, found)):
            found = found.model_copy(update={"cause": f"{hint} {found.cause}" if found.cause else hint})
        self._route(by_id(_VALUES), self.context.take_violations())
        self.verdicts.add(gate.id, found)
        return found

    def _hint(self, gate: Gate, probe: Probe, found: Finding) -> str | None:
        repeats = repeats_hint(self.context, probe) if found.kind == "wrong_values" else None
        return repeats or gate.hint(self.context, probe, found)

    def _route(self, seen_by: Gate, findings: Iterable[Finding]) -> None:
        """Grade and record findings that name their gate."""
        for found in findings:
            is_waived = found.gate in self.verdicts.waived
            self.verdicts.add(found.gate, found if is_waived else self._grader.grade(seen_by, found))

    def _explain(self) -> None:
        counted = self.verdicts.findings()
        if not self._settings.explain or not counted or self._client.abandoned or self._unrunnable:
            return
        self._progress("explain", 0, 1)
        first = distinct_faults(counted)[0][0]
        findings = self.verdicts.builders[first.gate].findings
        place = findings.index(first)
        findings[place : place + 1] = explain(self.context, by_id(first.gate, self._gates), first)
