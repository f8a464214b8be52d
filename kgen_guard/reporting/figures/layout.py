"""What the figures share: legends, panels, their headings, and the line that says where a figure comes from."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kgen_guard.reporting import wording
from kgen_guard.reporting.figures.drawing import (
    LOOSE,
    SOFT,
    STRICT,
    WIDTH,
    Canvas,
    Scale,
    wrapped,
)
from kgen_guard.reporting.records import Study, Tally

PERCENT = range(0, 101, 25)
MISSED, CAUGHT = "#b84a00", "#c3c9d0"
HEADING = 50
"""The height that a panel's heading may take."""


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    caption: str
    svg: str


def finished(study: Study, canvas: Canvas, height: float, name: str, title: str, caption: str) -> Figure:
    """Where the figures come from is drawn into the picture, which may be pasted without its caption."""
    footnote = wrapped(wording.provenance(study), 160, 3)
    for at, text in enumerate(footnote):
        canvas.text(WIDTH - 2, height + 8 + 12 * at, text, "end", font_size=9.5, fill=SOFT)
    caption = f"{caption} {wording.provenance(study)}"
    return Figure(name, title, caption, canvas.svg(height + 4 + 12 * len(footnote), title, caption))


def legend(canvas: Canvas, x: float, strict: bool, dashes: str = "none") -> None:
    for at, (colour, name) in enumerate([(LOOSE, "Loose check"), (STRICT, "Strict check")][: 1 + strict]):
        left = x + 118 * at
        canvas.path([(left, 9), (left + 26, 9)], colour, 1.4, stroke_dasharray="none" if at else dashes)
        canvas.marker(left + 13, 9, colour)
        canvas.text(left + 32, 9, name)


def attempts(study: Study, tally: Tally) -> str:
    return wording.count(tally.judged + tally.outcomes.get("no_kernel", 0), "attempt" if study.plan else "kernel")


def name_of(canvas: Canvas, tally: Tally, size: str, x: float, y: float, letters: int, centred: bool = False) -> None:
    """The name, over a note at `y` or around it. However much of a long name is cut, the word "scripted" stays."""
    name, _, feedback = tally.label.rpartition(", ") if tally.label.endswith(" feedback") else ("", "", "")
    lines = wrapped(name or tally.label, letters)
    y += 6.5 * len(lines) * centred
    for at, text in enumerate(reversed(lines)):
        canvas.text(x, y - 13 * (at + 1), text, font_weight="bold")
    unsaid = tally.scripted and not any("scripted" in text for text in lines)
    note = ", ".join(filter(None, ["scripted" * unsaid, name and feedback, size]))
    canvas.text(x, y, note, font_size=10, fill=SOFT)


def heading(canvas: Canvas, tally: Tally, size: str, x: Scale, top: float) -> None:
    name_of(canvas, tally, size, x.start, top - 16, int((x.end - x.start) / 6.4))


def by_feedback(study: Study) -> list[int]:
    """The order of panels that puts a model's runs under different feedback one below the other."""
    kinds = [score.feedback for score in study.scores]
    return sorted(range(len(study.tallies)), key=lambda at: kinds.index(kinds[at]) if kinds else 0)


def panels(count: int, left: float) -> list[tuple[int, float, float]]:
    """The row, the left edge and the right edge of each of `count` panels."""
    across, gutter = math.ceil(count / math.ceil(count / 3)), 24
    pitch = (WIDTH - left - 2 + gutter) / across
    return [(at // across, start := left + at % across * pitch, start + pitch - gutter) for at in range(count)]
