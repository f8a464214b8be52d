"""The options that several commands share."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer
from pydantic import BaseModel

from kgen_guard.errors import UsageError
from kgen_guard.records import Verdict

EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}

OpName = Annotated[str | None, typer.Option("--op", metavar="NAME", help="A built-in op. `ops` lists them.")]
Problem = Annotated[Path | None, typer.Option(metavar="FILE.py", help="A KernelBench problem.", readable=False)]
Checks = Annotated[str, typer.Option(metavar="strict|loose", help="The twelve gates, or only allclose.")]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda[:N]", help="`cpu` emulates a GPU.")]
Seed = Annotated[int, typer.Option(help="Seeds every probe.")]
Waive = Annotated[list[str] | None, typer.Option(metavar="GATE", help="Leave a gate out. May be repeated.")]
Allow = Annotated[list[str] | None, typer.Option(metavar="tf32", help="Accept TF32 products of fp32 inputs.")]
Target = Annotated[str | None, typer.Option(metavar="sm_NN", help="The chip to fit. Default: the GPU's own, or sm_90.")]
Timeout = Annotated[
    float | None, typer.Option(help="Seconds for one call of the kernel. Default: 60 emulated, 120 on a GPU.")
]
FailFast = Annotated[bool, typer.Option("--fail-fast", help="Stop at the first failure.")]
Tolerance = Annotated[float, typer.Option(help="The loose check's atol and rtol.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


def choose_op(op: str | None, problem: Path | None) -> str | Path:
    if problem is not None and op is None:
        return problem
    if op is not None and problem is None:
        return op
    raise UsageError("give either --op NAME or --problem FILE.py")


def print_json(record: BaseModel) -> None:
    """In ASCII, so that a terminal acts on none of it."""
    typer.echo(json.dumps(json.loads(record.model_dump_json()), indent=2))
