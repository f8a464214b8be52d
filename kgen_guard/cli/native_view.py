"""Print the result of `selfcheck --native` in the terminal."""

from __future__ import annotations

from rich.table import Column, Table
from rich.text import Text

from kgen_guard.cli.console import Console
from kgen_guard.cli.render import STYLES, print_report
from kgen_guard.core.text import printable
from kgen_guard.evals.native.records import NativeCheck

_FIGURES = {
    "tcgen05": "tcgen05_mma",
    "wgmma": "wgmma",
    "tmem": "tmem_columns",
    "shared": "shared_bytes",
    "regs": "registers",
    "spill": "spill_bytes",
}


def show(record: NativeCheck) -> None:
    """Print all but the benchmark, which has already printed its own lines."""
    console = Console()
    for title, kernels in (("matrix kernel", record.kernels), ("helper", record.helpers)):
        figures = (Column(header, justify="right", no_wrap=True) for header in _FIGURES)
        table = Table(Column(title, no_wrap=True), "variant", *figures, box=None, pad_edge=False, padding=(0, 0, 0, 1))
        for one in kernels:
            cells = (f"{getattr(one, field):,}" if one.cubin_bytes else "-" for field in _FIGURES.values())
            table.add_row(one.name, one.variant, *cells, style="red" if one.problem else None)
        console.print(table, "")
    console.print("MMA instructions, tensor-memory columns, bytes a block, and a thread's registers and spills.\n")
    for report in record.reports:
        print_report(console, report)
        console.print()
    for style, lines in (("fail", record.failures), ("inconclusive", record.unfinished)):
        for line in lines:
            console.print(Text(printable(line), STYLES[style]), soft_wrap=True)
    where = f"{record.device or 'compiled only'}, {record.target}, {record.seconds:.0f} s"
    verdict = (f"native selfcheck: {record.verdict.upper()}", STYLES[record.verdict])
    console.print(Text.assemble(verdict, (f" ({where})", "dim")), soft_wrap=True)
