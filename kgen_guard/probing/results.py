"""Collects one gate's evidence, and turns it into a result."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from kgen_guard.core.records import Finding, GateResult, Probe, Status
from kgen_guard.core.text import one_line

_FINDINGS_PER_KIND = 3
_MAX_NOTES = 200


@dataclass
class GateResultBuilder:
    id: str
    title: str
    skipped: str | None = None
    probes: int = 0
    void: Counter[str] = field(default_factory=Counter)
    worst_score: float | None = None
    findings: list[Finding] = field(default_factory=list)
    failed_probes: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def add(self, found: Finding) -> None:
        self.failed_probes.add(found.probe.model_dump_json() if found.probe else "")
        alike = [other for other in self.findings if other.kind == found.kind]
        is_new = all((other.message, other.line) != (found.message, found.line) for other in alike)
        if len(alike) < _FINDINGS_PER_KIND and (is_new or (found.where and found.probe not in _probes(alike))):
            self.findings.append(found.model_copy(update={"gate": self.id}))

    def restore(self, earlier: GateResultBuilder) -> None:
        vars(self).update(vars(earlier))

    def score(self, score: float) -> None:
        if math.isfinite(score):
            self.worst_score = max(self.worst_score or 0.0, score)

    def note(self, text: str) -> None:
        if (line := one_line(text, 400)) not in self.notes:
            self.notes.append(line)

    def result(self, waived: bool) -> GateResult:
        status: Status = "fail" if self.findings else "skipped" if self.skipped else "pass"
        voids = [
            f"{count} void: {one_line(reason)}" for reason, count in self.void.most_common(3) if reason != self.skipped
        ]
        return GateResult(
            id=self.id,
            title=self.title,
            status="waived" if waived else status,
            reason="waived by the caller" if waived else self.skipped if status == "skipped" else None,
            findings=self.findings,
            probes=self.probes,
            failed_probes=len(self.failed_probes),
            void_probes=self.void.total(),
            worst_score=self.worst_score,
            notes=self.notes[:_MAX_NOTES] + voids,
        )


def _probes(findings: list[Finding]) -> list[Probe | None]:
    return [found.probe for found in findings]
