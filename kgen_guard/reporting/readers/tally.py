"""Counts the entries of an audit or a loop. A comparison brings its own figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from kgen_guard.evals.compare.records import Estimate
from kgen_guard.evals.statistics import gap, rate
from kgen_guard.reporting.records import Entry, Rates, Tally


def tally(label: str, entries: Sequence[Entry], *, strict: bool, independent: bool, scripted: bool = False) -> Tally:
    """Only `independent` entries get rates and intervals."""
    judged = [entry for entry in entries if entry.loose]
    accepted = [entry for entry in entries if entry.loose and entry.loose.passed]
    loose = [entry.loose.passed for entry in entries if entry.loose]
    passed = [entry.outcome == "pass" for entry in judged]
    cells = Counter(zip(loose, passed, strict=True))
    rates = None
    if judged and independent:
        rates = Rates(
            loose=rate([loose]),
            strict=rate([passed]) if strict else None,
            gap=gap([loose], [passed]) if strict else None,
        )

    def tolerance_free(kernels: Sequence[Entry]) -> Estimate | None:
        return rate([[entry.tolerance_free for entry in kernels]]) if kernels and independent and strict else None

    return Tally(
        label=label,
        scripted=scripted,
        outcomes=Counter(entry.outcome for entry in entries),
        rates=rates,
        loose_pass_strict_pass=cells[True, True],
        loose_pass_strict_fail=cells[True, False],
        loose_fail_strict_pass=cells[False, True],
        loose_fail_strict_fail=cells[False, False],
        tolerance_free=tolerance_free(judged),
        accepted_tolerance_free=tolerance_free(accepted),
        failing_by_gate=Counter(gate for entry in judged for gate in entry.failed_gates),
        accepted_failing_by_gate=Counter(gate for entry in accepted for gate in entry.failed_gates),
    )
