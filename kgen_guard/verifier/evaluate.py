"""`verify`: one candidate in, one report out."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import TYPE_CHECKING

from kgen_guard import __version__
from kgen_guard.core import sources
from kgen_guard.core.records import INTEGRITY, Environment, GateResult, Probe, Report
from kgen_guard.core.settings import DEFAULT_FUZZ, Settings, resolve
from kgen_guard.core.text import one_line
from kgen_guard.ops.loaders import check_op, resolve_op
from kgen_guard.sandbox import fork_server

if TYPE_CHECKING:
    from kgen_guard.gates.custom import CustomGate
    from kgen_guard.ops.base import Op
    from kgen_guard.verifier.gate_runner import Progress

_EMULATION_NOTE = (
    "Emulated on a CPU. Only a GPU can show: races within a program, miscompiles, offsets past 2^31, grids "
    "past 65,535, behaviour at a problem's full size, and speed."
)


def verify(
    candidate: str | os.PathLike[str],
    op: str | os.PathLike[str] | Op,
    *,
    checks: str = "strict",
    device: str = "auto",
    seed: int = 0,
    waive: Iterable[str] = (),
    allow: Iterable[str] = (),
    target: str | None = None,
    timeout: float | None = None,
    fail_fast: bool = False,
    tolerance: float = 1e-2,
    fuzz: int = DEFAULT_FUZZ,
    explain: bool = True,
    sanitize: bool = False,
    extra_gates: Iterable[str | CustomGate | type[CustomGate]] = (),
    progress: Callable[[str, int, int], None] | None = None,
) -> Report:
    """Verify a kernel. Raises `UsageError` for bad arguments; whatever the kernel does, it gets a report.

    Args:
        candidate: A path, or source text (a string with a newline in it).
        op: A built-in op's name, a KernelBench problem's path, or your own op or its "FILE.py:NAME".
        checks: "strict" for the gates with the loose check beside them, or "loose" for that alone.
        device: "auto", "cpu" to emulate, "cuda" or "cuda:N".
        waive: Ids of gates that are not run and do not count.
        allow: "tf32" accepts TF32 products of fp32 operands.
        target: The chip to compile for, such as "sm_100". By default the GPU's own, or sm_90.
        timeout: Seconds for one call of the candidate. By default 60 emulated and 120 on a GPU.
        fail_fast: Stop at the first failure.
        tolerance: The loose check's atol and rtol.
        fuzz: How many random probes are drawn from the op's schema, if the gates' own find nothing.
        explain: Shrink the first fault to a smallest probe, and test hypotheses about its cause.
        sanitize: On a GPU, RES-01 also runs the candidate under compute-sanitizer, if that is installed.
        extra_gates: Gates of your own: instances, classes or "FILE.py:CLASS".
        progress: Called with a check's id, the probes done and the probes in all.
    """
    text = sources.read_candidate(candidate)
    check_op(op)
    fork_server.warm()
    settings = resolve(
        checks=checks,
        device=device,
        seed=seed,
        waive=waive,
        allow=allow,
        target=target,
        timeout=timeout,
        fail_fast=fail_fast,
        tolerance=tolerance,
        fuzz=fuzz,
        explain=explain,
        sanitize=sanitize,
        extra_gates=extra_gates,
    )
    label = os.fspath(candidate) if sources.is_path(candidate) else None
    return examine(text, resolve_op(op), settings, label=label, progress=progress)


def examine(
    text: str,
    op: Op,
    settings: Settings,
    *,
    label: str | None = None,
    progress: Progress | None = None,
    only: tuple[str, Probe] | None = None,
) -> Report:
    """Verify with everything resolved. `label` is the candidate's path; `only` is a gate and probe to replay."""
    from kgen_guard.probing.client import open_client
    from kgen_guard.verifier.gate_runner import GateRunner

    started = time.monotonic()
    source = sources.unfenced(text, op)
    with open_client(source, op, settings) as client:
        runner = GateRunner(op, settings, client, progress)
        if only is None:
            runner.run()
        else:
            op.require(only[1])
            runner.replay(*only)
    command = ["kgen-guard", "replay", label or "CANDIDATE.py", *op.selector, *_options(settings)]
    return Report(
        verdict=runner.verdict,
        reason=runner.inconclusive_reason if runner.verdict == "inconclusive" else None,
        op=op.name,
        checks=settings.checks,
        seed=settings.seed,
        candidate_sha256=hashlib.sha256(source.encode()).hexdigest(),
        environment=Environment(
            device=settings.hardware,
            target=settings.target,
            sandbox="bubblewrap" if client.session.sandboxed else "process",
            versions={
                "kgen-guard": __version__,
                "python": platform.python_version(),
                **{name: version(name) for name in ("torch", "triton")},
            },
        ),
        allowed=list(settings.allow),
        loose=runner.loose,
        integrity=_replayable(runner.result(INTEGRITY), command),
        gates=[_replayable(runner.result(gate_id), command) for gate_id in runner.gate_ids],
        notes=[one_line(note, 600) for note in runner.context.notes] + [_EMULATION_NOTE] * settings.emulated,
        seconds=round(time.monotonic() - started, 2),
    )


def _options(settings: Settings) -> list[str]:
    allowances = [word for name in settings.allow for word in ("--allow", name)]
    files = [word for spec in settings.extra_gates if isinstance(spec, str) for word in ("--extra-gate", spec)]
    machine = ["--device", settings.device, "--target", settings.target, "--seed", str(settings.seed)]
    return [*machine, *allowances, *files, *["--sanitize"] * settings.sanitize]


def _replayable(result: GateResult, command: list[str]) -> GateResult:
    def line(probe: Probe | None) -> str:
        if probe is None:
            return shlex.join([command[0], "verify", *command[2:]])
        return shlex.join([*command, "--gate", result.id, "--probe", probe.model_dump_json(exclude_defaults=True)])

    findings = [found.model_copy(update={"replay": line(found.probe)}) for found in result.findings]
    return result.model_copy(update={"findings": findings})
