"""Follows an audit or a comparison on standard error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import typer
from rich.progress import TimeRemainingColumn
from rich.text import Text

from kgen_guard.cli.console import Console, progress_bar
from kgen_guard.core.text import one_line
from kgen_guard.evals.observer import Item, Observer


class RunProgress(Observer[Item]):
    """Prints `line(item)`, if there is one, for each item that ends. `unit` names the items."""

    def __init__(self, unit: str, jobs: int, line: Callable[[Item], Text | None]) -> None:
        self._unit, self._jobs, self._line = unit, jobs, line
        self._log = Console(stderr=True, soft_wrap=True)
        self._bar = progress_bar(self._log, TimeRemainingColumn())
        self._task = self._bar.add_task("", total=None)

    @contextmanager
    def shown(self, run: str) -> Iterator[RunProgress[Item]]:
        try:
            with self._bar:
                yield self
        except KeyboardInterrupt:
            self.note(f"Interrupted. The same command resumes this {run}.")
            raise typer.Exit(130) from None

    def started(self, total: int, stored: int, folder: Path) -> None:
        self.note(f"{total} {self._unit}, {stored} of them stored in {folder}; {self._jobs} verified at a time")
        self._bar.update(self._task, total=total, completed=stored)

    def finished(self, item: Item) -> None:
        self._bar.advance(self._task)
        if line := self._line(item):
            self._log.print(line)

    def note(self, message: str) -> None:
        self._log.say(one_line(message, 600))
