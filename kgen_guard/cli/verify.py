"""`kgen-guard verify` and `kgen-guard replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, NoReturn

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


def verify(
    candidate: Candidate,
    op: options.OpName = None,
    problem: options.Problem = None,
    checks: options.Checks = "strict",
    device: options.Device = "auto",
    seed: options.Seed = 0,
    waive: options.Waive = None,
    allow: options.Allow = None,
    target: options.Target = None,
    timeout: options.Timeout = None,
    fail_fast: options.FailFast = False,
    tolerance: options.Tolerance = 1e-2,
    as_json: options.Json = False,
) -> None:
    """Run a kernel through the twelve gates, with the loose check beside them."""
    with gate_progress(Console(stderr=True)) as progress:
        report = verifier.verify(
            candidate,
            options.choose_op(op, problem),
            checks=checks,
            device=device,
            seed=seed,
            waive=waive or (),
            allow=allow or (),
            target=target,
            timeout=timeout,
            fail_fast=fail_fast,
            tolerance=tolerance,
            progress=progress,
        )
    _conclude(report, as_json)


def replay(
    candidate: Candidate,
    gate: Annotated[str, typer.Option(metavar="ID", help="The gate that made the finding.")],
    probe: Annotated[str, typer.Option(metavar="JSON", help="The finding's probe.")],
    op: options.OpName = None,
    problem: options.Problem = None,
    device: options.Device = "auto",
    allow: options.Allow = None,
    target: options.Target = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Judge one probe again. Every finding carries this command, filled in."""
    text = sources.read_candidate(candidate)
    try:
        parsed = Probe.model_validate_json(probe)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"--probe is not a probe: {'.'.join(map(str, first['loc']))} {first['msg']}") from None
    settings = resolve(device=device, allow=allow or (), target=target, timeout=timeout)
    resolved = resolve_op(options.choose_op(op, problem))
    _conclude(verifier.examine(text, resolved, settings, label=str(candidate), only=(gate, parsed)), as_json)


def _conclude(report: Report, as_json: bool) -> NoReturn:
    if as_json:
        options.print_json(report)
    else:
        print_report(Console(), report)
    raise typer.Exit(options.EXIT_STATUS[report.verdict])
