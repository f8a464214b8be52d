"""Follows a comparison on standard error."""

from __future__ import annotations

from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from kgen_guard.cli.render import STYLES
from kgen_guard.core.text import one_line
from kgen_guard.evals.compare.attempts import Attempt
from kgen_guard.evals.compare.run import Observer


class CompareProgress(Observer):
    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._log = Console(stderr=True, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._log, transient=True, disable=not self._log.is_terminal)
        self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> CompareProgress:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def started(self, folder: Path, attempts: int, stored: int) -> None:
        self.note(f"{attempts} attempts, {stored} of them stored in {folder}; {self._jobs} verified at a time")
        self._bar.update(self._task, total=attempts, completed=stored)

    def finished(self, attempt: Attempt) -> None:
        self._bar.advance(self._task)
        if attempt.outcome == "unfinished":
            return
        story = ", ".join(round.outcome.replace("_", " ") for round in attempt.rounds)
        reason = "" if attempt.counted else f": {attempt.rounds[-1].reason}"
        head = (f"{attempt.outcome.replace('_', ' '):15}", STYLES.get(attempt.outcome, "yellow"))
        self._log.print(Text.assemble(head, one_line(f"{attempt.id} ({story}){reason}", 600)))

    def note(self, message: str) -> None:
        self._log.print(Text(one_line(message, 600)))
