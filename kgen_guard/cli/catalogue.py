"""`kgen-guard ops` and `kgen-guard gates`."""

import json
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from kgen_guard.cli import options
from kgen_guard.cli.console import Console
from kgen_guard.ops.builtin import BUILT_IN
from kgen_guard.ops.loaders import resolve_op


def ops(
    name: Annotated[str | None, typer.Argument(help="Give this op's whole specification.")] = None,
    as_json: options.Json = False,
) -> None:
    """List the built-in ops, or specify one."""
    statements = {op: resolve_op(op).statement() for op in ([name] if name else BUILT_IN)}
    if as_json:
        listed = [{"name": op, "statement": text} for op, text in statements.items()]
        typer.echo(json.dumps({"schema_version": 1, "ops": listed}, indent=2))
    elif name:
        typer.echo(statements[name])
    else:
        _table([(op, text.partition("\n")[0]) for op, text in statements.items()])
        typer.echo("\n`kgen-guard ops NAME` gives an op's signature, mathematics and domain.")


def gates(
    gate_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Explain this gate's probes.")] = None,
    as_json: options.Json = False,
) -> None:
    """List the twelve gates, or explain one."""
    from kgen_guard.gates import built_in_gates, by_id

    chosen = [by_id(gate_id)] if gate_id else built_in_gates()
    if as_json:
        fields = ("id", "title", "contract", "explanation")
        listed = [{field: getattr(gate, field) for field in fields} for gate in chosen]
        typer.echo(json.dumps({"schema_version": 1, "gates": listed}, indent=2))
        return
    _table([(gate.id, gate.title, gate.contract) for gate in chosen])
    more = "`kgen-guard gates ID` explains a gate's probes, and `kgen-guard gates integrity` the check beside them."
    typer.echo(f"\n{chosen[0].explanation if gate_id else more}")


def _table(rows: list[tuple[str, ...]]) -> None:
    table = Table.grid(padding=(0, 2))
    for first, *rest in rows:
        table.add_row(Text(first, "bold"), *map(Text, rest))
    Console().print(table)
