"""What one probe showed, and how a gate's probes add up to its result."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field

from kgen_guard.core.records import Finding, GateResult, Status
from kgen_guard.core.text import one_line
from kgen_guard.probing.evidence import NotRun, OwnWork

_FINDINGS_PER_KIND = 3
_MAX_NOTES = 200


@dataclass
class ProbeResult:
    """Everything that came of one gate judging one probe."""

    findings: list[Finding] = field(default_factory=list)
    """The gate's own findings."""
    routed: list[Finding] = field(default_factory=list)
    """Findings that name their gate, such as a stray store, which RES-01 reports whichever gate saw it."""
    notes: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    own_work: OwnWork | None = None
    void: str | None = None
    """Why the probe says nothing about the candidate."""
    not_run: NotRun | None = None
    refused: bool = False
    """Whether it is void because the candidate refused its sizes."""


@dataclass
class GateResultBuilder:
    id: str
    title: str
    skipped: str | None = None
    stopped: str | None = None
    """A note that not every probe was run."""
    probes: int = 0
    void: Counter[str] = field(default_factory=Counter)
    not_run: set[str] = field(default_factory=set)
    """The reasons why probes could not run."""
    worst_score: float | None = None
    own_work: OwnWork | None = None
    findings: list[Finding] = field(default_factory=list)
    allowed: list[Finding] = field(default_factory=list)
    failed_probes: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def add(self, found: Finding, is_allowed: bool = False) -> None:
        """Keep a finding if it is among the first of its kind and grade that add something."""
        kept = self.allowed if is_allowed else self.findings
        if not is_allowed:
            self.failed_probes.add(found.probe.model_dump_json() if found.probe else "")
        alike = [other for other in kept if (other.kind, other.beyond) == (found.kind, found.beyond)]
        new_message = all((other.message, other.line) != (found.message, found.line) for other in alike)
        new_place = found.where and all(other.probe != found.probe for other in alike)
        if len(alike) < _FINDINGS_PER_KIND and (new_message or new_place):
            kept.append(found.model_copy(update={"gate": self.id}))

    def score(self, score: float) -> None:
        if math.isfinite(score):
            self.worst_score = max(self.worst_score or 0.0, score)

    def note(self, text: str) -> None:
        if (line := one_line(text, 400)) not in self.notes:
            self.notes.append(line)

    def note_not_run(self, probe: str, reason: str) -> None:
        """Note the first probe that could not run for a reason."""
        if reason not in self.not_run:
            self.not_run.add(reason)
            self.note(f"not run ({probe}): {reason}")

    def build(self, waived: bool) -> GateResult:
        status: Status = "pass"
        reason = None
        if waived:
            status, reason = "waived", "waived by the caller"
        elif self.findings:
            status = "fail"
        elif self.skipped:
            status, reason = "skipped", self.skipped
        voids = [f"{count} void: {one_line(why)}" for why, count in self.void.most_common(3) if why != self.skipped]
        if self.stopped:
            self.note(self.stopped)
        return GateResult(
            id=self.id,
            title=self.title,
            status=status,
            reason=reason,
            findings=sorted(self.findings, key=lambda found: bool(found.beyond)),
            allowed=self.allowed,
            probes=self.probes,
            failed_probes=len(self.failed_probes),
            void_probes=self.void.total(),
            worst_score=self.worst_score,
            notes=self.notes[:_MAX_NOTES] + voids,
            **(asdict(self.own_work) if self.own_work else {}),
        )
