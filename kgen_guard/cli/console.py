"""The console that every command prints through, and progress that suits a terminal or a pipe."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import rich.console
from rich import progress
from rich.table import Table
from rich.text import Text

from kgen_guard.core.records import Progress
from kgen_guard.core.text import one_line, printable


class Console(rich.console.Console):
    """Rich's console, without the spaces that pad its lines where the output is a pipe or a file."""

    def print(self, *objects: Any, **options: Any) -> None:
        if self.is_terminal:
            return super().print(*objects, **options)
        with self.capture() as captured:
            super().print(*objects, **options)
        self.file.write(re.sub(r" +$", "", captured.get(), flags=re.MULTILINE))
        self.file.flush()

    def say(self, text: str, style: str = "") -> None:
        """Print text as it is: not as markup, not wrapped, and with control characters spelled out."""
        self.print(Text(printable(text), style), soft_wrap=True)

    def table(self, head: Sequence[object], rows: Iterable[Sequence[object]], left: int = 1) -> None:
        """Print a table whose first `left` columns are aligned left. A short row is filled up with dashes."""
        table = Table(box=None, pad_edge=False, header_style="dim")
        for at, title in enumerate(head):
            table.add_column(Text(str(title)), justify="left" if at < left else "right", overflow="fold")
        for row in rows:
            cells = [*row, *["-"] * (len(head) - len(row))]
            table.add_row(*(Text(one_line(str(cell), 400)) for cell in cells))
        self.print(table)


def progress_bar(console: Console, *before: progress.ProgressColumn) -> progress.Progress:
    """Return a bar that leaves no trace when it stops, and is drawn only in a terminal."""
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    return progress.Progress(*before, *columns, console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def gate_progress(console: Console) -> Iterator[Progress]:
    """Follow a verification: with a bar in a terminal, and elsewhere with a line as each check begins."""
    with progress_bar(console, progress.SpinnerColumn(), progress.TextColumn("{task.description:9}")) as bar:
        task = bar.add_task("starting", total=None)

        def update(check: str, done: int, total: int) -> None:
            if not console.is_terminal and check != bar.tasks[0].description:
                console.print(f"verifying: {check}", markup=False)
            bar.update(task, description=check, completed=done, total=max(total, 1))

        yield update
