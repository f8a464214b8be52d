"""`kgen-guard bench`."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from kgen_guard.cli import options
from kgen_guard.core.errors import UsageError

_DEFAULT_OP, _DEFAULT_SHAPE = "gdn_backward", "8,2048,16"
_OP = f"A recurrence's backward op, or all. Repeat it for several. Default: {_DEFAULT_OP}."
_SHAPE = f"Batch, tokens and heads. Repeat it for several shapes. Default: {_DEFAULT_SHAPE}."
_BACKEND = "Gold's backend: auto, triton or native. Repeat it for several. Default: auto."
_PEER = "Measure only this peer: fla, flashqla or cudnn. Repeat it for several."
_DECAY = "The log-decay is minus this times the size of a standard normal draw, and no less than -20."


def bench(
    op: Annotated[list[str] | None, typer.Option(help=_OP, metavar="NAME")] = None,
    shape: Annotated[list[str] | None, typer.Option(help=_SHAPE, metavar="B,T,H")] = None,
    backend: Annotated[list[str] | None, typer.Option(help=_BACKEND, metavar="NAME")] = None,
    head_size: Annotated[int, typer.Option(help="K and V, at most 256.")] = 128,
    dtype: Annotated[str, typer.Option(help="bf16, fp16 or fp32.")] = "bf16",
    decay: Annotated[float, typer.Option(help=_DECAY)] = 0.05,
    peers: Annotated[bool, typer.Option(help="Measure fla, FlashQLA and cuDNN too, where installed.")] = True,
    as_json: options.Json = False,
    peer: Annotated[list[str] | None, typer.Option(help=_PEER, metavar="NAME")] = None,
    packed: Annotated[bool, typer.Option("--packed", help="Pack each shape's tokens into uneven sequences.")] = False,
    group: Annotated[int, typer.Option(help="Value heads for each query and key head. H counts value heads.")] = 1,
) -> None:
    """Time the gold recurrences beside flash-linear-attention's, FlashQLA's and cuDNN's. Needs a GPU."""
    shapes = [_parse_shape(text) for text in shape or [_DEFAULT_SHAPE]]
    from kgen_guard.cli.bench_view import View
    from kgen_guard.evals.bench.records import Plan
    from kgen_guard.evals.bench.run import check, run
    from kgen_guard.ops.builtin.recurrence import MEMBERS

    ops = [name for given in op or [_DEFAULT_OP] for name in (MEMBERS if given == "all" else [given])]
    plan = Plan(
        ops=list(dict.fromkeys(ops)),
        shapes=list(dict.fromkeys(shapes)),
        backends=list(dict.fromkeys(backend or ["auto"])),
        head_size=head_size,
        dtype=dtype,
        decay=decay,
        peers=peers,
        only_peers=tuple(dict.fromkeys(peer or [])),
        packed=packed,
        group=group,
    )
    check(plan)
    view = View(sys.stderr if as_json else sys.stdout)
    view.begin(plan)
    with redirect_stdout(sys.stderr):  # The peers print while they compile and tune.
        result = run(plan, view.show)
    view.end(result)
    if as_json:
        typer.echo(result.model_dump_json(indent=2))
    if not result.complete:
        raise typer.Exit(1)


def _parse_shape(text: str) -> tuple[int, int, int]:
    try:
        batch, length, heads = map(int, text.split(","))
    except ValueError:
        raise UsageError(f"--shape takes three integers, such as {_DEFAULT_SHAPE}, not {text!r}") from None
    return batch, length, heads
