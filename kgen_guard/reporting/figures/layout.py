"""What the figures share: legends, panels, their headings, and the line that says where a figure comes from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kgen_guard.reporting import wording
from kgen_guard.reporting.figures.drawing import LOOSE, SOFT, STRICT, TASK, WIDTH, Canvas, Scale, wrapped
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


def finish(study: Study, canvas: Canvas, height: float, name: str, title: str, caption: str) -> Figure:
    """Return the figure, with the run's conditions drawn in, since it may be pasted without its caption."""
    footnote = wrapped(wording.provenance(study), 160, 3)
    for at, text in enumerate(footnote):
        canvas.text(WIDTH - 2, height + 8 + 12 * at, text, "end", font_size=9.5, fill=SOFT)
    caption = f"{caption} {wording.provenance(study)}"
    return Figure(name, title, caption, canvas.svg(height + 4 + 12 * len(footnote), title, caption))


def draw_legend(canvas: Canvas, x: float, colours: Sequence[str], dashes: str = "none") -> None:
    names = {LOOSE: "Loose check", TASK: "Task check", STRICT: "Strict check"}
    for at, colour in enumerate(colours):
        left = x + 118 * at
        canvas.path([(left, 9), (left + 26, 9)], colour, 1.4, stroke_dasharray="none" if at else dashes)
        canvas.marker(left + 13, 9, colour)
        canvas.text(left + 32, 9, names[colour])


def sample_size(study: Study, tally: Tally) -> str:
    return wording.count(tally.with_verdict + tally.outcomes.get("no_kernel", 0), "attempt" if study.plan else "kernel")


def draw_name(canvas: Canvas, tally: Tally, size: str, x: float, y: float, letters: int, centre: bool = False) -> None:
    """Draw a name above a note, which is at `y` unless both are centred there. "scripted" is never cut off."""
    name, _, feedback = tally.label.rpartition(", ") if tally.label.endswith(" feedback") else ("", "", "")
    lines = wrapped(name or tally.label, letters)
    if centre:
        y += 6.5 * len(lines)
    for at, text in enumerate(reversed(lines)):
        canvas.text(x, y - 13 * (at + 1), text, font_weight="bold")
    note = f"{feedback}, {size}" if name else size
    if tally.scripted and not any("scripted" in text for text in lines):
        note = f"scripted, {note}"
    canvas.text(x, y, note, font_size=10, fill=SOFT)


def draw_heading(canvas: Canvas, tally: Tally, size: str, x: Scale, top: float) -> None:
    draw_name(canvas, tally, size, x.start, top - 16, int((x.end - x.start) / 6.4))


def panel_order(study: Study) -> list[int]:
    """Return the order of panels that puts a model's runs under different feedback one below the other."""
    kinds = [score.feedback for score in study.scores]
    return sorted(range(len(study.tallies)), key=lambda at: kinds.index(kinds[at]) if kinds else 0)


def panels(count: int, left: float) -> list[tuple[int, float, float]]:
    """Return the row, the left edge and the right edge of each of `count` panels."""
    across, gutter = math.ceil(count / math.ceil(count / 3)), 24
    pitch = (WIDTH - left - 2 + gutter) / across
    starts = (left + at % across * pitch for at in range(count))
    return [(at // across, start, start + pitch - gutter) for at, start in enumerate(starts)]
