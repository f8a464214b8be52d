"""Runs the checks on one candidate in this process, and writes their results up as a report."""

import platform
import shlex
import time

from kgen_guard import __version__
from kgen_guard.core.candidate import Candidate
from kgen_guard.core.records import (
    INTEGRITY,
    Environment,
    Finding,
    GateResult,
    Probe,
    Progress,
    ReasonCode,
    Report,
    TaskResult,
    Verdict,
    describe_sizes,
)
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.ops.base import Op
from kgen_guard.probing.client import open_client
from kgen_guard.toolchain.versions import library_versions
from kgen_guard.verifier.gate_runner import GateRunner

_EMULATION_NOTE = (
    "Emulated on a CPU. Only a GPU can show: races within a program, miscompiles, offsets past 2^31, grids "
    "past 65,535, behaviour at a problem's full size, and speed."
)


def run_checks(
    candidate: Candidate,
    op: Op,
    settings: Settings,
    progress: Progress,
    replay: tuple[str, Probe] | None = None,
    small_first: bool = False,
) -> Report:
    """Run every check, or only the gate and probe in `replay`. If the machine fails, start again once."""
    started = time.monotonic()

    def attempt(earlier_fault: int | None = None) -> GateRunner:
        with open_client(candidate, op, settings, earlier_fault=earlier_fault) as client:
            runner = GateRunner(op, settings, client, progress)
            if replay is None:
                runner.run(small_first)
            else:
                op.require(replay[1])
                runner.replay(*replay)
        return runner

    runner = attempt()
    if (fault_at := runner.context.client.session.fault_at) is not None:
        runner = attempt(fault_at)
    notes = [one_line(note, 600) for note in runner.notes]
    if settings.emulated:
        notes.append(_EMULATION_NOTE)
    arguments = [candidate.path or "CANDIDATE.py", *op.selector]
    results = {result.id: _with_replay_commands(result, arguments, settings) for result in runner.verdicts.results()}
    verdict, reason = _verdict(runner, settings)
    return Report(
        verdict=verdict,
        reason=reason[0] if reason else None,
        reason_code=reason[1] if reason else None,
        op=op.name,
        checks=settings.checks,
        seed=settings.seed,
        fuzz_seed=settings.fuzz_seed,
        timeout=settings.timeout,
        candidate_sha256=candidate.sha256,
        environment=Environment(
            device=settings.hardware,
            target=settings.target,
            sandbox="bubblewrap" if runner.context.client.session.sandboxed else "process",
            versions={"kgen-guard": __version__, "python": platform.python_version(), **library_versions()},
        ),
        allowed=list(settings.allow),
        loose=runner.loose,
        task=_task_result(runner, settings),
        integrity=results.pop(INTEGRITY),
        gates=list(results.values()),
        notes=notes,
        crowded=runner.context.client.crowded,
        seconds=round(time.monotonic() - started, 2),
    )


def _verdict(runner: GateRunner, settings: Settings) -> tuple[Verdict, tuple[str, ReasonCode] | None]:
    """Return the verdict of the check that was asked for, with the reason if it is inconclusive."""
    verdicts = runner.verdicts
    verdict, reason = verdicts.strict, verdicts.inconclusive_reason
    if settings.checks == "task":
        verdict, reason = verdicts.task, verdicts.task_inconclusive_reason
    elif settings.checks == "loose":
        verdict = "pass" if runner.loose.passed else "fail"
        if reason:
            verdict = "inconclusive"
    return verdict, reason if verdict == "inconclusive" else None


def _task_result(runner: GateRunner, settings: Settings) -> TaskResult:
    context, verdicts, reduced = runner.context, runner.verdicts, None
    if too_large := [sizes for sizes in context.op.task_sizes if sizes not in context.task_sizes]:
        reduced = f"{describe_sizes(context.home)} stood in for {', '.join(map(describe_sizes, too_large))}"
    if settings.checks == "loose":
        return TaskResult(verdict="inconclusive", reason="only the loose check was asked for", reduced=reduced)
    reason = verdicts.task_inconclusive_reason if verdicts.task == "inconclusive" else None
    return TaskResult(verdict=verdicts.task, reason=reason[0] if reason else None, reduced=reduced)


def _with_replay_commands(result: GateResult, arguments: list[str], settings: Settings) -> GateResult:
    """Give each finding the command that shows it again. Without a probe, that is the whole verification."""

    def with_command(found: Finding) -> Finding:
        if found.probe is None:
            words = ["verify", *arguments, *settings.flags(replay=False)]
        else:
            probe = found.probe.model_dump_json(exclude_defaults=True)
            words = ["replay", *arguments, *settings.flags(), "--gate", result.id, "--probe", probe]
        return found.model_copy(update={"replay": shlex.join(["kgen-guard", *words])})

    changes = {"findings": [*map(with_command, result.findings)], "allowed": [*map(with_command, result.allowed)]}
    return result.model_copy(update=changes)
