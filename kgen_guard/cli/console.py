"""The console that every command prints through, and progress that suits a terminal or a pipe."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rich.console
from rich import progress

from kgen_guard.core.records import Progress


class Console(rich.console.Console):
    """Rich's console, without the spaces that pad its lines where the output is a pipe or a file."""

    def print(self, *objects: Any, **options: Any) -> None:
        if self.is_terminal:
            return super().print(*objects, **options)
        with self.capture() as captured:
            super().print(*objects, **options)
        self.file.write(re.sub(r" +$", "", captured.get(), flags=re.MULTILINE))
        self.file.flush()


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
