"""Draw the repair curve of a comparison, and of one loop."""

from collections.abc import Sequence

from kgen_guard.reporting import wording
from kgen_guard.reporting.figures import layout
from kgen_guard.reporting.figures.drawing import GRID, LOOSE, SOFT, STRICT, WIDTH, Canvas, Scale, whole_ticks, wrapped
from kgen_guard.reporting.figures.layout import HEADING, MISSED, PERCENT, Figure
from kgen_guard.reporting.records import Study


def _round_ticks(rounds: int) -> Sequence[int]:
    return range(1, rounds + 1) if rounds <= 10 else [1, *(n for n in whole_ticks(rounds) if 1 < n <= rounds)]


def repair_curve(study: Study) -> Figure | None:
    scored = [(study.tallies[at], study.scores[at].by_round) for at in layout.panel_order(study) if study.scores]
    scored = [(tally, rates) for tally, rates in scored if len(rates) > 1]
    if not scored:
        return None
    canvas, left, bottom = Canvas(), 52, 0.0
    layout.draw_legend(canvas, left, (LOOSE, STRICT), dashes="4 3")
    for (tally, rates), (row, start, end) in zip(scored, layout.panels(len(scored), left), strict=True):
        top = 18 + HEADING + row * (176 + HEADING)
        bottom = top + 130
        x, y = Scale(0.75, len(rates) + 0.25, start, end), Scale(-0.04, 1, bottom, top)
        layout.draw_heading(canvas, tally, layout.sample_size(study, tally), x, top)
        canvas.y_axis(x, Scale(-4, 100, bottom, top), PERCENT, "pass@1 (%)" if start == left else None)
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
    return layout.finish(study, canvas, bottom + 40, "repair-curve", "Repair curve", caption)


def loop_curve(study: Study) -> Figure | None:
    entries = [entry for _, entry, _ in study.entries()]
    verified = [(number, entry) for number, entry in enumerate(entries, 1) if entry.loose]
    if not verified or not study.strict:
        return None
    canvas, top, bottom = Canvas(), HEADING, HEADING + 140
    ticks = whole_ticks(max(len(entry.failed_gates) for _, entry in verified))
    x, y = Scale(0.5, len(entries) + 0.5, 84, WIDTH - 2), Scale(-0.06 * ticks[-1], ticks[-1], bottom, top)
    layout.draw_heading(canvas, study.tallies[0], wrapped(study.tasks[0], 100, 1)[0], x, top)
    canvas.y_axis(x, y, ticks, "Checks failed")
    canvas.x_axis(x, bottom, _round_ticks(len(entries)), "Round")
    canvas.path([(x(number), y(len(entry.failed_gates))) for number, entry in verified], STRICT, 1.4)
    for number, entry in verified:
        canvas.marker(x(number), y(len(entry.failed_gates)), STRICT)
    canvas.path([(0, bottom + 44), (x.end, bottom + 44)], GRID)
    for at, name in enumerate(("Loose check", f"{study.check_name} check")):
        row = bottom + 56 + 17 * at
        canvas.text(0, row, name)
        for number, entry in enumerate(entries, 1):
            word = wording.loose_verdict(entry) or "none"
            if at and entry.loose:
                word = "pass" if entry.outcome == "pass" else "fail"
            colour = {"pass": STRICT, "fail": MISSED, "none": SOFT}[word]
            canvas.text(x(number), row, word if len(entries) <= 22 else word[0], "middle", fill=colour)
    caption = (
        "How many checks each round's kernel fails, with both verdicts below. A kernel that does not run fails one, "
        f"and a round with no verdict has no point. {wording.checks(study)}"
    )
    return layout.finish(study, canvas, bottom + 86, "repair-curve", "Repair curve", caption)
