"""`kgen-guard bench`."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from kgen_guard.errors import UsageError

if TYPE_CHECKING:
    from kgen_guard.studies.bench import Benchmark

_DEFAULT_SHAPE = "8,2048,16"
_SHAPE = f"Batch, tokens and heads. Repeat it for several shapes. Default: {_DEFAULT_SHAPE}."


def bench(
    shape: Annotated[list[str] | None, typer.Option(help=_SHAPE, metavar="B,T,H")] = None,
    head_size: Annotated[int, typer.Option(help="K and V, at most 128.")] = 128,
    dtype: Annotated[str, typer.Option(help="bf16, fp16 or fp32.")] = "bf16",
    json: Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")] = False,
) -> None:
    """Time the gold GDN backward beside flash-linear-attention's. Needs a GPU."""
    shapes = [_parse_shape(text) for text in shape or [_DEFAULT_SHAPE]]
    from kgen_guard.studies.bench import run

    with redirect_stdout(sys.stderr):  # Triton's autotuner can print while fla tunes.
        result = run(shapes, head_size, dtype, progress=print)
    if json:
        typer.echo(result.model_dump_json(indent=2))
    else:
        _show(result, Console(markup=False, highlight=False))


def _parse_shape(text: str) -> tuple[int, int, int]:
    try:
        batch, length, heads = map(int, text.split(","))
    except ValueError:
        raise UsageError(f"--shape takes three integers, such as {_DEFAULT_SHAPE}, not {text!r}") from None
    return batch, length, heads


def _show(result: Benchmark, console: Console) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    console.print(f"GDN backward, {result.dtype}, K = V = {result.head_size}")
    console.print(f"{result.device}, {versions}")

    times = Table("B, T, H", "", "gold ms", "fla ms", "gold / fla", "floor ms", box=box.SIMPLE_HEAD)
    for row in result.timings:
        called = (row.gold_ms, row.fla_ms, row.ratio, row.floor_ms)
        queued = (row.device_gold_ms, row.device_fla_ms, row.device_ratio, row.floor_ms)
        for sizes, label, figures in ((_sizes(row.shape), "as called", called), ("", "GPU only", queued)):
            times.add_row(sizes, label, *("-" if x is None else f"{x:.3f}" for x in figures))
    console.print(times)
    rate = result.copy_bytes_per_second / 1e12
    console.print("Times are medians. 'GPU only' leaves out waits for Python to launch kernels.")
    console.print(f"The floor moves each input and gradient once, at {rate:.2f} TB/s.")

    accuracy = result.accuracy
    console.print(f"\nRelative L2 from the float64 oracle at B, T, H = {_sizes(accuracy.shape)}")
    errors = Table("", *accuracy.gold, box=box.SIMPLE_HEAD)
    for name, distances in (("gold", accuracy.gold), ("fla", accuracy.fla)):
        if distances:
            errors.add_row(name, *(f"{x:.1e}" for x in distances.values()))
    console.print(errors)
    for note in result.notes:
        console.print(note)


def _sizes(shape: tuple[int, int, int]) -> str:
    return ", ".join(map(str, shape))
