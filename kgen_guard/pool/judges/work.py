"""What is asked of a judge, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from kgen_guard.core.errors import OUT_OF_MEMORY
from kgen_guard.core.records import Report, Timing


@dataclass(frozen=True)
class Work:
    """A kernel, with an op's name or a problem's source. The paths only label the report."""

    kernel: str
    kernel_path: Path | None = None
    op: str | None = None
    problem: str = ""
    problem_path: Path | None = None
    seed: int | None = None
    """In place of the judge's own."""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Other settings in place of the judge's own."""
    timed: bool = False
    """Time the kernel instead of verifying it."""


@dataclass(frozen=True)
class Unjudged:
    reason: str


Result = Report | Timing | Unjudged


class JudgeLost(Exception):
    """The judge died, or its machine did."""


class Judge(Protocol):
    def ready(self) -> bool:
        """Whether it has been given a place to run. Waits for up to a second."""

    def do(self, work: Work) -> Result:
        """Raises JudgeLost."""

    def dismiss(self) -> None:
        """Let an idle judge clear up and end."""

    def stop(self) -> None:
        """End it at once, from any thread."""


def crowded_out(report: Report | None) -> bool:
    """Whether a verdict might be reached on a GPU that is not shared."""
    return report is not None and OUT_OF_MEMORY in (report.reason or "")
