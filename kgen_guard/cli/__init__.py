"""The command line. Commands import torch and provider SDKs only when they run."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from kgen_guard import __version__
from kgen_guard.cli.audit import audit
from kgen_guard.cli.bench import bench
from kgen_guard.cli.catalogue import gates, ops
from kgen_guard.cli.compare import compare
from kgen_guard.cli.loop import loop
from kgen_guard.cli.mcp import mcp
from kgen_guard.cli.replay import replay
from kgen_guard.cli.report import report
from kgen_guard.cli.selfcheck import selfcheck
from kgen_guard.cli.serve import serve
from kgen_guard.cli.verify import verify
from kgen_guard.core.errors import UsageError, VerifierError
from kgen_guard.core.text import one_line

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (verify, loop, audit, compare, report, replay, selfcheck, bench, ops, gates, serve, mcp):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"kgen-guard {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Verify GPU kernels against twelve gates, and have a model repair them until they pass.

    Exit status: 0 pass, 1 fail, 2 wrong usage or unusable problem, 3 inconclusive.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kgen-guard")
    except (UsageError, VerifierError) as error:
        typer.echo(f"kgen-guard: {one_line(str(error), 1000)}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 3)
    except Exception:
        # Status 1 would read as a verdict on the kernel.
        sys.excepthook(*sys.exc_info())
        sys.exit(3)
