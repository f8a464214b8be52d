"""Draw the figures of a study, each as a whole SVG document."""

from kgen_guard.reporting.figures.gates import by_gate
from kgen_guard.reporting.figures.layout import Figure
from kgen_guard.reporting.figures.rates import loose_against_strict
from kgen_guard.reporting.figures.repair import loop_curve, repair_curve
from kgen_guard.reporting.records import Study


def figures(study: Study) -> list[Figure]:
    makers = (loop_curve,) if study.kind == "loop" else (loose_against_strict, repair_curve, by_gate)
    return [figure for make in makers if (figure := make(study))]
