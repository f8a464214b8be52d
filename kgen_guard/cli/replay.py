"""`kgen-guard replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from kgen_guard.cli import options
from kgen_guard.cli.verify import Candidate, conclude
from kgen_guard.core import plugins, sources
from kgen_guard.core.candidate import Candidate as Kernel
from kgen_guard.core.errors import UsageError
from kgen_guard.core.feedback import distinct_faults
from kgen_guard.core.records import Finding, Probe, Report
from kgen_guard.core.settings import OPTIONS
from kgen_guard.core.text import one_line
from kgen_guard.ops.builtin import BUILT_IN
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.verifier.evaluate import Task, evaluate
from kgen_guard.verifier.options import resolve

_REPORT = "A stored report. Its first fault is replayed, with its seed, target, timeout and allowances."


@options.verifying(without=[name for name, option in OPTIONS.items() if not option.replayed])
def replay(
    candidate: Candidate,
    gate: Annotated[str | None, typer.Option(metavar="ID", help="The gate that made the finding.")] = None,
    probe: Annotated[str | None, typer.Option(metavar="JSON", help="The finding's probe.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE.json", help=_REPORT, readable=False)] = None,
    pytest: Annotated[Path | None, typer.Option(metavar="FILE.py", help="Write the probe out as a test.")] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Also shrink the probe, and seek the cause.")] = False,
    op: options.OpName = None,
    problem: options.Problem = None,
    as_json: options.Json = False,
    **settings: Any,
) -> None:
    """Judge one probe again. Every finding carries this command, filled in."""
    kernel = Kernel.read(candidate)
    if pytest is not None and pytest.exists():
        raise UsageError(f"{one_line(str(pytest), 200)} exists already: give --pytest a new name")
    if report is not None and probe is None:
        stored = _read(report)
        found = _first(stored, gate)
        gate, chosen = found.gate, found.probe
        recorded = {"target": stored.environment.target, "allow": stored.allowed, "timeout": stored.timeout}
        settings = {**recorded, **settings, "seed": stored.seed}
        op = op or (stored.op if problem is None and stored.op in BUILT_IN else None)
    else:
        chosen = _parse(probe) if probe is not None and report is None else None
    if gate is None or chosen is None:
        raise UsageError("give either --gate and --probe, or --report")
    resolved, how = resolve_op(options.choose_op(op, problem)), resolve(**settings, explain=explain)
    result = evaluate(Task(kernel, resolved, how, replay=(gate, chosen))).report
    if pytest is not None:
        from kgen_guard.verifier.regression import write_test

        files = [candidate, *filter(None, [problem]), *(spec[0] for spec in map(plugins.split, [op or ""]) if spec)]
        write_test(pytest, files, resolved, how, gate, chosen, result)
        typer.echo(f"Wrote {one_line(str(pytest), 200)}", err=True)
    conclude(result, as_json)


def _parse(text: str) -> Probe:
    try:
        return Probe.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"--probe is not a probe: {'.'.join(map(str, first['loc']))} {first['msg']}") from None


def _read(path: Path) -> Report:
    try:
        return Report.model_validate_json(sources.read_text(path, "report"))
    except ValidationError as error:
        first = error.errors()[0]
        why = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
        raise UsageError(one_line(f"{path} is not a report of `kgen-guard verify --json`: {why}")) from None


def _first(report: Report, gate: str | None) -> Finding:
    """The smallest probe of the first fault, among one gate's findings if a gate is given."""
    findings = [
        found for found in report.findings if found.probe and found.gate.lower() == (gate or found.gate).lower()
    ]
    if not findings:
        raise UsageError(f"the report has no finding with a probe{f' in {one_line(gate, 40)}' if gate else ''}")
    fault = distinct_faults(findings)[0]
    return next((found for found in fault if found.shrunk_from), fault[0])
