"""Counts the entries of an audit or a loop. A comparison brings its own figures."""

from collections import Counter
from collections.abc import Sequence

from kgen_guard.evals import statistics
from kgen_guard.evals.statistics import Verdicts, gap, rate
from kgen_guard.reporting.records import Entry, Rates, Tally


def tally(label: str, entries: Sequence[Entry], *, strict: bool, independent: bool, scripted: bool = False) -> Tally:
    """Only `independent` entries get rates and intervals."""
    kernels = [
        Verdicts(entry.loose.passed, entry.outcome == "pass", entry.tolerance_free, entry.failed_gates)
        for entry in entries
        if entry.loose
    ]
    counts = statistics.tally(kernels, zeros=False)
    if not (independent and strict):
        counts |= {"tolerance_free": None, "accepted_tolerance_free": None}
    rates = None
    if kernels and independent:
        loose, passed = [[kernel.loose for kernel in kernels]], [[kernel.strict for kernel in kernels]]
        rates = Rates(
            loose=rate(loose), strict=rate(passed) if strict else None, gap=gap(loose, passed) if strict else None
        )
    outcomes = Counter[str](entry.outcome for entry in entries)
    return Tally(label=label, scripted=scripted, outcomes=outcomes, rates=rates, **counts)
