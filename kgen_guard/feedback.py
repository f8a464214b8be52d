"""Turns a report into the few lines that a model needs to repair its kernel. Imports no torch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import get_args

from kgen_guard.records import Finding, Kind, Report
from kgen_guard.text import clip, one_line

_KINDS: tuple[Kind, ...] = get_args(Kind)
_MOST_EXAMPLES = 3


def feedback(
    report: Report, source: str | None = None, earlier: Sequence[Report] = (), budget: int = 4000
) -> str:
    """Plain text of at most `budget` characters: each distinct fault once, root causes first.

    `source` is the candidate, so that its lines can be quoted. `earlier` holds the reports on previous
    attempts, so that the model is told what it has broken.
    """
    head = _headline(report)
    if report.verdict != "fail":
        return clip(head, budget)
    head = "\n".join(filter(None, [head, _regressions(report, earlier)]))
    lines = re.split("\r\n|\r|\n", source or "")
    faults = distinct_faults(report.findings)
    entries = [_entry(number, fault, lines) for number, fault in enumerate(faults, 1)]

    def text(shown: list[list[str]]) -> str:
        hidden = len(entries) - len(shown)
        rest = [f"{hidden} more left out: repair these first."] if hidden else []
        return "\n\n".join([head, *("\n".join(entry) for entry in shown), *rest])

    # Every fault gets its first example before any gets a second.
    shown = [entry[:1] for entry in entries]
    while len(shown) > 1 and len(text(shown)) > budget:
        shown.pop()
    for depth in range(1, _MOST_EXAMPLES):
        for kept, entry in zip(shown, entries, strict=False):
            if len(kept) == depth < len(entry) and len(text(shown)) + len(entry[depth]) < budget:
                kept.append(entry[depth])
    return clip(text(shown), budget)


def _headline(report: Report) -> str:
    if report.verdict == "pass":
        return "The kernel passed every check that ran."
    if report.verdict == "inconclusive":
        reason = one_line(report.reason or "no reason was given")
        return f"No verdict was reached, which says nothing about the kernel: {reason}"
    failed = _ids(report, "fail")
    loose = "passes" if report.loose.passed else "fails"
    lines = [f"The kernel {loose} the usual allclose test at the op's own shape."]
    if not report.loose.passed and report.loose.message and not report.findings:
        lines.append(one_line(report.loose.message, 600))
    if failed:
        lines.append(f"Failed: {', '.join(failed)}.")
    return " ".join(lines)


def _ids(report: Report, status: str) -> list[str]:
    return [check.id for check in (report.integrity, *report.gates) if check.status == status]


def _regressions(report: Report, earlier: Sequence[Report]) -> str:
    once_passed = {gate for old in earlier if old.verdict != "inconclusive" for gate in _ids(old, "pass")}
    broken = [gate for gate in _ids(report, "fail") if gate in once_passed]
    return f"An earlier attempt passed {', '.join(broken)}, which this one broke." if broken else ""


def distinct_faults(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Group the findings that show one fault, root causes first. Within a kind, gates keep their order."""
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: _KINDS.index(finding.kind)):
        is_error = _KINDS.index(finding.kind) <= _KINDS.index("exception")
        evidence = finding.message if is_error else finding.cause or ""
        key: tuple[object, ...] = (finding.kind, finding.line or re.sub(r"\d+", "", evidence))
        if not key[1]:  # With no cause of its own, it goes with what its gate has already found.
            alike = (other for other in groups if other[0] == finding.kind)
            key = next((other for other in alike if groups[other][-1].gate == finding.gate), key)
        groups.setdefault(key, []).append(finding)
    return list(groups.values())


def _entry(number: int, fault: list[Finding], source: list[str]) -> list[str]:
    """The fault with its first example, then further examples from other gates and outputs."""
    first = fault[0]
    gates = ", ".join(dict.fromkeys(finding.gate for finding in fault))
    outputs = ", ".join(dict.fromkeys(finding.output for finding in fault if finding.output))
    title = f"{number}. {first.kind.replace('_', ' ')}{f' in {outputs}' if outputs else ''} ({gates})"
    lines = [one_line(title), one_line(first.message, 700)]
    if first.line:
        code = source[first.line - 1] if 0 < first.line <= len(source) else ""
        lines.append(f"Line {first.line}: {one_line(code, 200)}" if code.strip() else f"Line {first.line}.")
    lines += _evidence(first)
    if first.cause:
        lines.append(f"Likely cause: {one_line(first.cause, 400)}")

    # The first finding of each other gate says more than a second output of the same gate.
    by_gate = {finding.gate: finding for finding in reversed(fault)}
    by_output = {finding.output: finding for finding in reversed(fault)}
    others = [finding for finding in fault[1:] if finding is by_gate[finding.gate]]
    others += [
        finding for finding in fault[1:] if finding is by_output[finding.output] and finding not in others
    ]
    also = [
        " ".join(
            [f"   Also in {other.gate}{f', {one_line(other.output)}' if other.output else ''}.", *evidence]
        )
        for other in others
        if other.message != first.message or other.index is not None
        if (evidence := _evidence(other))
    ]
    return ["\n   ".join(lines), *also]


def _evidence(finding: Finding) -> list[str]:
    lines = [f"Input: {finding.probe.describe()}."] if finding.probe else []
    if finding.expected is not None and finding.observed is not None:
        place = f"{finding.output or 'output'}{finding.index or ''}"
        lines.append(f"{place} is {finding.observed:.7g} and should be {finding.expected:.7g}.")
    if finding.where:
        lines.append(f"Where: {finding.where.rstrip('.')}.")
    return [one_line(line) for line in lines]
