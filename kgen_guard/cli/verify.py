"""`kgen-guard verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console

from kgen_guard.cli import options
from kgen_guard.cli.render import gate_progress, print_report
from kgen_guard.core.records import Report
from kgen_guard.verifier import api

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
        report = api.verify(candidate, options.choose_op(op, problem), progress=progress, **settings)
    conclude(report, as_json)


def conclude(report: Report, as_json: bool) -> NoReturn:
    if as_json:
        options.print_json(report)
    else:
        print_report(Console(), report)
    raise typer.Exit(options.EXIT_STATUS[report.verdict])
