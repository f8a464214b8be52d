"""Runs the checks on one candidate in this process, and writes their results up as a report."""

import platform
import shlex
import time

from kgen_guard import __version__
from kgen_guard.core.candidate import Candidate
from kgen_guard.core.records import INTEGRITY, Environment, GateResult, Probe, Progress, Report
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
    candidate: Candidate, op: Op, settings: Settings, progress: Progress, replay: tuple[str, Probe] | None = None
) -> Report:
    """Run every check, or only the gate and probe in `replay`."""
    started = time.monotonic()
    with open_client(candidate, op, settings) as client:
        runner = GateRunner(op, settings, client, progress)
        if replay is None:
            runner.run()
        else:
            op.require(replay[1])
            runner.replay(*replay)
    notes = [one_line(note, 600) for note in runner.notes]
    if settings.emulated:
        notes.append(_EMULATION_NOTE)
    arguments = [candidate.path or "CANDIDATE.py", *op.selector]
    results = {result.id: _with_replay_commands(result, arguments, settings) for result in runner.results()}
    inconclusive = runner.verdict == "inconclusive"
    return Report(
        verdict=runner.verdict,
        reason=runner.inconclusive_reason if inconclusive else None,
        reason_code=runner.reason_code if inconclusive else None,
        op=op.name,
        checks=settings.checks,
        seed=settings.seed,
        timeout=settings.timeout,
        candidate_sha256=candidate.sha256,
        environment=Environment(
            device=settings.hardware,
            target=settings.target,
            sandbox="bubblewrap" if client.session.sandboxed else "process",
            versions={"kgen-guard": __version__, "python": platform.python_version(), **library_versions()},
        ),
        allowed=list(settings.allow),
        loose=runner.loose,
        integrity=results.pop(INTEGRITY),
        gates=list(results.values()),
        notes=notes,
        seconds=round(time.monotonic() - started, 2),
    )


def _with_replay_commands(result: GateResult, arguments: list[str], settings: Settings) -> GateResult:
    """Give each finding the command that shows it again. Without a probe, that is the whole verification."""
    findings = []
    for found in result.findings:
        if found.probe is None:
            words = ["verify", *arguments, *settings.flags(replay=False)]
        else:
            probe = found.probe.model_dump_json(exclude_defaults=True)
            words = ["replay", *arguments, *settings.flags(), "--gate", result.id, "--probe", probe]
        findings.append(found.model_copy(update={"replay": shlex.join(["kgen-guard", *words])}))
    return result.model_copy(update={"findings": findings})
