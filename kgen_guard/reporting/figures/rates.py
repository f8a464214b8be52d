"""Draw the loose, task and strict pass rates, with intervals."""

from kgen_guard.reporting import wording
from kgen_guard.reporting.figures import layout
from kgen_guard.reporting.figures.drawing import GRID, LOOSE, SOFT, STRICT, TASK, WIDTH, Canvas, Scale
from kgen_guard.reporting.figures.layout import PERCENT, Figure
from kgen_guard.reporting.records import Study


def loose_against_strict(study: Study) -> Figure | None:
    if not any(tally.rates for tally in study.tallies):
        return None
    colours = [LOOSE]
    if any(tally.rates and tally.rates.task for tally in study.tallies):
        colours.append(TASK)
    if study.conditions.checks == "strict":
        colours.append(STRICT)
    canvas, x, top, pitch = Canvas(), Scale(0, 100, 196, 566), 24, max(46, 16 * len(colours) + 12)
    bottom = top + pitch * len(study.tallies)
    measure = f"pass@{study.k}" if study.plan else "Pass rate"
    layout.draw_legend(canvas, x.start, colours)
    canvas.x_axis(x, bottom, PERCENT, f"{measure} (%)", grid_to=top)
    canvas.text(642, 9, "% [95% interval]", "middle", fill=SOFT)
    if study.strict:
        canvas.text(744, 9, "Gap (points)", "middle", fill=SOFT)
    for at, tally in enumerate(study.tallies):
        middle = top + pitch * (at + 0.5)
        canvas.path([(0, middle - pitch / 2), (WIDTH, middle - pitch / 2)], GRID)
        layout.draw_name(canvas, tally, layout.sample_size(study, tally), 0, middle, 28, centre=True)
        if (rates := tally.rates) is None:
            canvas.text(x(50), middle, "too few attempts were counted", "middle", fill=SOFT, font_style="italic")
            continue
        for row, colour in enumerate(colours):
            estimate = {LOOSE: rates.loose, TASK: rates.task, STRICT: rates.strict}[colour]
            y = middle + 16 * row - 8 * (len(colours) - 1)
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
    what = "The share of kernels with a verdict that pass, taken as independent trials."
    if study.plan:
        what = (
            f"{measure} of each attempt's final kernel after up to {wording.count(study.plan.rounds, 'round')}, "
            f"over {wording.count(len(study.tasks), 'task')} with {wording.count(study.plan.samples, 'sample')} each."
        )
    caption = f"{what} {wording.checks(study)} Bars are 95% Wilson intervals."
    if study.strict:
        check = study.conditions.checks
        caption += f" The gap is loose minus {check} on the same kernels, with Bonett and Price's paired interval."
    title = f"Loose against {study.conditions.checks}" if study.strict else "The loose check"
    return layout.finish(study, canvas, bottom + 40, "loose-against-strict", title, caption)
