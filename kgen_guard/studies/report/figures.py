"""The figures: loose against strict, the repair curve, and failures by gate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kgen_guard.records import INTEGRITY
from kgen_guard.studies.report import wording
from kgen_guard.studies.report.drawing import GRID, LOOSE, SOFT, STRICT, WIDTH, Canvas, Scale, whole_ticks, wrapped
from kgen_guard.studies.report.records import Study, Tally

_PERCENT = range(0, 101, 25)
_MISSED, _CAUGHT = "#b84a00", "#c3c9d0"
_HEADING = 48
"""The height that a panel's heading may take."""


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    caption: str
    svg: str


def figures(study: Study) -> list[Figure]:
    made = (_loop_curve,) if study.kind == "loop" else (_loose_against_strict, _repair_curve, _by_gate)
    return [figure for make in made if (figure := make(study))]


def _figure(study: Study, canvas: Canvas, height: float, name: str, title: str, caption: str) -> Figure:
    """Where the figures come from is drawn into the picture, which may be pasted without its caption."""
    footnote = wrapped(wording.provenance(study), 160, 3)
    for at, text in enumerate(footnote):
        canvas.text(WIDTH - 2, height + 8 + 12 * at, text, "end", font_size=9.5, fill=SOFT)
    caption = f"{caption} {wording.provenance(study)}"
    return Figure(name, title, caption, canvas.svg(height + 4 + 12 * len(footnote), title, caption))


def _legend(canvas: Canvas, x: float, strict: bool, dashes: str = "none") -> None:
    for at, (colour, name) in enumerate([(LOOSE, "Loose check"), (STRICT, "Strict check")][: 1 + strict]):
        left = x + 118 * at
        canvas.path([(left, 9), (left + 26, 9)], colour, 1.4, stroke_dasharray="none" if at else dashes)
        canvas.marker(left + 13, 9, colour)
        canvas.text(left + 32, 9, name)


def _attempts(study: Study, tally: Tally) -> str:
    return wording.count(tally.judged + tally.outcomes.get("no_kernel", 0), "attempt" if study.plan else "kernel")


def _name(canvas: Canvas, tally: Tally, size: str, x: float, bottom: float, lines: list[str]) -> None:
    """However much of a long name is cut, the word "scripted" stays."""
    for at, text in enumerate(reversed(lines)):
        canvas.text(x, bottom - 13 * (at + 1), text, font_weight="bold")
    unsaid = tally.scripted and not any("scripted" in text for text in lines)
    canvas.text(x, bottom, f"scripted, {size}" if unsaid else size, font_size=10, fill=SOFT)


def _heading(canvas: Canvas, tally: Tally, size: str, x: Scale, top: float) -> None:
    _name(canvas, tally, size, x.start, top - 14, wrapped(tally.label, int((x.end - x.start) / 6.4)))


def _panels(count: int, left: float) -> list[tuple[int, float, float]]:
    """The row, the left edge and the right edge of each of `count` panels."""
    across, gutter = math.ceil(count / math.ceil(count / 3)), 24
    pitch = (WIDTH - left - 2 + gutter) / across
    return [(at // across, start := left + at % across * pitch, start + pitch - gutter) for at in range(count)]


def _loose_against_strict(study: Study) -> Figure | None:
    if not any(tally.rates for tally in study.tallies):
        return None
    canvas, x, top, pitch = Canvas(), Scale(0, 100, 196, 566), 24, 48
    bottom = top + pitch * len(study.tallies)
    measure = f"pass@{study.k}" if study.plan else "Pass rate"
    _legend(canvas, x.start, study.strict)
    canvas.x_axis(x, bottom, _PERCENT, f"{measure} (%)", grid_to=top)
    canvas.text(642, 9, "% [95% interval]", "middle", fill=SOFT)
    canvas.text(744, 9, "Gap (points)" * study.strict, "middle", fill=SOFT)
    for at, tally in enumerate(study.tallies):
        middle = top + pitch * (at + 0.5)
        canvas.path([(0, middle - pitch / 2), (WIDTH, middle - pitch / 2)], GRID)
        lines = wrapped(tally.label, 28)
        _name(canvas, tally, _attempts(study, tally), 0, middle + 6.5 * len(lines), lines)
        if (rates := tally.rates) is None:
            canvas.text(x(50), middle, "too few attempts were counted", "middle", fill=SOFT, font_style="italic")
            continue
        for estimate, colour, y in (
            (rates.loose, LOOSE, middle - 8 * study.strict),
            (rates.strict, STRICT, middle + 8),
        ):
            if estimate is not None:
                low, high = x(100 * estimate.low), x(100 * estimate.high)
                ends = [(low, y - 3), (low, y + 3), (low, y), (high, y), (high, y - 3), (high, y + 3)]
                canvas.path(ends, colour, 1.4)
                canvas.marker(x(100 * estimate.value), y, colour)
                canvas.text(620, y, wording.percent(estimate.value), "end")
                canvas.text(625, y, wording.interval(estimate), font_size=10.5, fill=SOFT)
        if rates.gap is not None:
            canvas.text(744, middle - 8, wording.percent(rates.gap.value), "middle", font_weight="bold")
            canvas.text(744, middle + 8, wording.interval(rates.gap), "middle", font_size=10.5, fill=SOFT)
    what = "The share of judged kernels that pass, taken as independent trials."
    if study.plan:
        what = (
            f"{measure} of each attempt's final kernel after up to {wording.count(study.plan.rounds, 'round')}, "
            f"over {wording.count(len(study.tasks), 'task')} with {wording.count(study.plan.samples, 'sample')} each."
        )
    gap = " The gap is loose minus strict on the same kernels, with Bonett and Price's paired interval." * study.strict
    caption = f"{what} {wording.checks(study)} Bars are 95% Wilson intervals.{gap}"
    title = "Loose against strict" if study.strict else "The loose check"
    return _figure(study, canvas, bottom + 40, "loose-against-strict", title, caption)


def _round_ticks(rounds: int) -> Sequence[int]:
    return range(1, rounds + 1) if rounds <= 10 else [1, *(n for n in whole_ticks(rounds) if 1 < n <= rounds)]


def _repair_curve(study: Study) -> Figure | None:
    scored = [(tally, score.by_round) for tally, score in zip(study.tallies, study.scores, strict=False)]
    scored = [(tally, rates) for tally, rates in scored if len(rates) > 1]
    if not scored:
        return None
    canvas, left, bottom = Canvas(), 52, 0.0
    _legend(canvas, left, True, dashes="4 3")
    for (tally, rates), (row, start, end) in zip(scored, _panels(len(scored), left), strict=True):
        top = 18 + _HEADING + row * (176 + _HEADING)
        bottom = top + 130
        x, y = Scale(0.75, len(rates) + 0.25, start, end), Scale(-0.04, 1, bottom, top)
        _heading(canvas, tally, _attempts(study, tally), x, top)
        canvas.y_axis(x, Scale(-4, 100, bottom, top), _PERCENT, "pass@1 (%)" if start == left else None)
        canvas.x_axis(x, bottom, _round_ticks(len(rates)), "Round")
        band = [(x(at.round), y(at.strict.low)) for at in rates]
        band += [(x(at.round), y(at.strict.high)) for at in reversed(rates)]
        canvas.path(band, "none", fill=STRICT, fill_opacity=0.12)
        loose = [(x(at.round), y(at.loose.value)) for at in rates]
        strict = [(x(at.round), y(at.strict.value)) for at in rates]
        for points, colour, dashes in ((loose, LOOSE, "4 3"), (strict, STRICT, "none")):
            canvas.path(points, colour, 1.4, stroke_dasharray=dashes)
            for point in points:
                canvas.marker(*point, colour)
    caption = (
        "pass@1 had every attempt been stopped after that round. The band is the strict rate's 95% Wilson interval."
    )
    return _figure(study, canvas, bottom + 40, "repair-curve", "Repair curve", caption)


def _loop_curve(study: Study) -> Figure | None:
    entries = [entry for _, entry, _ in study.entries()]
    judged = [(number, entry) for number, entry in enumerate(entries, 1) if entry.loose]
    if not judged or not study.strict:
        return None
    canvas, top, bottom = Canvas(), _HEADING, _HEADING + 140
    ticks = whole_ticks(max(len(entry.failed_gates) for _, entry in judged))
    x, y = Scale(0.5, len(entries) + 0.5, 84, WIDTH - 2), Scale(-0.06 * ticks[-1], ticks[-1], bottom, top)
    _heading(canvas, study.tallies[0], wrapped(study.tasks[0], 100, 1)[0], x, top)
    canvas.y_axis(x, y, ticks, "Checks failed")
    canvas.x_axis(x, bottom, _round_ticks(len(entries)), "Round")
    canvas.path([(x(number), y(len(entry.failed_gates))) for number, entry in judged], STRICT, 1.4)
    for number, entry in judged:
        canvas.marker(x(number), y(len(entry.failed_gates)), STRICT)
    canvas.path([(0, bottom + 44), (x.end, bottom + 44)], GRID)
    for at, name in enumerate(("Loose check", "Strict check")):
        row = bottom + 56 + 17 * at
        canvas.text(0, row, name)
        for number, entry in enumerate(entries, 1):
            passed = entry.outcome == "pass" if at else entry.loose is not None and entry.loose.passed
            word, colour = ("none", SOFT) if entry.loose is None else ("pass", STRICT) if passed else ("fail", _MISSED)
            canvas.text(x(number), row, word if len(entries) <= 22 else word[0], "middle", fill=colour)
    caption = (
        "How many checks each round's kernel fails, with both verdicts below. A kernel that does not run fails one, "
        f"and a round with no verdict has no point. {wording.checks(study)}"
    )
    return _figure(study, canvas, bottom + 86, "repair-curve", "Repair curve", caption)


def _by_gate(study: Study) -> Figure | None:
    tallies = [tally for tally in study.tallies if tally.judged]
    most = max((number / tally.judged for tally in tallies for number in tally.failing_by_gate.values()), default=0)
    if not most:
        return None
    canvas, left, pitch, bottom = Canvas(), 160, 15, 0.0
    ticks = whole_ticks(100 * most)
    for at, (colour, name) in enumerate([(_MISSED, "Passes the loose check"), (_CAUGHT, "Fails the loose check too")]):
        canvas.add("rect", x=left + 160 * at, y=4, width=14, height=10, fill=colour)
        canvas.text(left + 160 * at + 20, 9, name)
    for tally, (row, start, end) in zip(tallies, _panels(len(tallies), left), strict=True):
        top = 18 + _HEADING + row * (pitch * len(study.gates) + 48 + _HEADING)
        bottom = top + pitch * len(study.gates) + 2
        x = Scale(0, ticks[-1] * 1.14, start, end)
        _heading(canvas, tally, wording.count(tally.judged, "kernel"), x, top + 4)
        canvas.x_axis(x, bottom, ticks, "Kernels failing (%)", grid_to=top)
        for at, (gate, title) in enumerate(study.gates.items()):
            y = top + pitch * (at + 0.5)
            if start == left:
                canvas.text(0, y, wrapped(gate, 24, 1)[0], font_size=10.5)
                if len(gate) <= 6 or gate == INTEGRITY:  # A longer id takes the title's room.
                    canvas.text(54, y, wrapped(title, 19, 1)[0], font_size=10.5, fill=SOFT)
            failing = tally.failing_by_gate.get(gate, 0)
            for number, colour in ((failing, _CAUGHT), (tally.accepted_failing_by_gate.get(gate, 0), _MISSED)):
                if number:
                    width = x(100 * number / tally.judged) - start
                    canvas.add("rect", x=start, y=y - 5, width=width, height=10, fill=colour)
            if failing:
                canvas.text(x(100 * failing / tally.judged) + 4, y - 0.5, f"{failing:,}", font_size=10, fill=SOFT)
    caption = (
        f"The share of {'final' if study.plan else 'judged'} kernels that fail each check, with their number beside "
        "the bar. One kernel may fail several. The dark part is what the loose check lets through."
    )
    return _figure(study, canvas, bottom + 40, "failures-by-gate", "Failures by gate", caption)
