"""`kgen-guard verify` and `kgen-guard replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from pydantic import ValidationError
from rich.console import Console

from kgen_guard import sources, verifier
from kgen_guard.cli import options
from kgen_guard.cli.render import gate_progress, print_report
from kgen_guard.errors import UsageError
from kgen_guard.ops import resolve_op
from kgen_guard.records import Probe, Report
from kgen_guard.settings import resolve

Candidate = Annotated[Path, typer.Argument(help="The kernel's Python file.", readable=False, show_default=False)]


@options.verifying()
def verify(
    candidate: Candidate,
    op: options.OpName = None,
    problem: options.Problem = None,
    as_json: options.Json = False,
    **settings: Any,
) -> None:
    """Run a kernel through the twelve gates, with the loose check beside them."""
    with gate_progress(Console(stderr=True)) as progress:
        report = verifier.verify(candidate, options.choose_op(op, problem), progress=progress, **settings)
    _conclude(report, as_json)


@options.verifying(without=("checks", "waive", "fail_fast", "tolerance", "fuzz"))
def replay(
    candidate: Candidate,
    gate: Annotated[str, typer.Option(metavar="ID", help="The gate that made the finding.")],
    probe: Annotated[str, typer.Option(metavar="JSON", help="The finding's probe.")],
    op: options.OpName = None,
    problem: options.Problem = None,
    as_json: options.Json = False,
    **settings: Any,
) -> None:
    """Judge one probe again. Every finding carries this command, filled in."""
    text = sources.read_candidate(candidate)
    try:
        parsed = Probe.model_validate_json(probe)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"--probe is not a probe: {'.'.join(map(str, first['loc']))} {first['msg']}") from None
    chosen = resolve(**settings)
    resolved = resolve_op(options.choose_op(op, problem))
    _conclude(verifier.examine(text, resolved, chosen, label=str(candidate), only=(gate, parsed)), as_json)


def _conclude(report: Report, as_json: bool) -> NoReturn:
    if as_json:
        options.print_json(report)
    else:
        print_report(Console(), report)
    raise typer.Exit(options.EXIT_STATUS[report.verdict])
