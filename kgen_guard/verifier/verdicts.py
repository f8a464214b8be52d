"""Collects the results of all checks on one candidate, and derives the strict and the task verdict from them."""

from __future__ import annotations

from collections.abc import Iterable

from kgen_guard.core.records import Finding, GateResult, ReasonCode, Verdict
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.gates.base import Gate
from kgen_guard.probing.results import GateResultBuilder

NOT_REACHED = "not reached"


class Verdicts:
    def __init__(self, gates: Iterable[Gate], settings: Settings) -> None:
        self._allowed, self.waived = settings.allowed, set(settings.waive)
        self.builders = {gate.id: GateResultBuilder(gate.id, gate.title, NOT_REACHED) for gate in gates}
        self.inconclusive_reason: tuple[str, ReasonCode] | None = None
        """Why the candidate cannot pass, even if nothing is found against it."""
        self.task_inconclusive_reason: tuple[str, ReasonCode] | None = None
        self.task_is_done = False
        """Whether every probe on the task has run, so that what stops the rest leaves the task verdict standing."""

    def add(self, gate_id: str, found: Finding) -> None:
        self.builders[gate_id].add(found, is_allowed=not self._allowed.isdisjoint(found.beyond))

    def findings(self) -> list[Finding]:
        """Return the findings that count, in the order of a report."""
        counted = (builder for builder in self.builders.values() if builder.id not in self.waived)
        return [found for builder in counted for found in builder.findings]

    @property
    def wrong_on_task(self) -> bool:
        return any(not found.beyond for found in self.findings())

    @property
    def strict(self) -> Verdict:
        if self.findings():
            return "fail"
        return "inconclusive" if self.inconclusive_reason else "pass"

    @property
    def task(self) -> Verdict:
        if self.wrong_on_task:
            return "fail"
        return "inconclusive" if self.task_inconclusive_reason else "pass"

    def results(self) -> list[GateResult]:
        return [builder.build(builder.id in self.waived) for builder in self.builders.values()]

    def rule_out_a_pass(self, reason: str, code: ReasonCode, on_task: bool = False) -> None:
        """Note that something could not run. The first reason is kept."""
        self.inconclusive_reason = self.inconclusive_reason or (reason, code)
        if on_task or not self.task_is_done:
            self.task_inconclusive_reason = self.task_inconclusive_reason or (reason, code)

    def give_up(self, reason: str, code: ReasonCode) -> None:
        self.rule_out_a_pass(one_line(reason, 600), code)
        self.skip_the_rest(one_line(reason, 600))

    def skip_the_rest(self, reason: str) -> None:
        for builder in self.builders.values():
            if builder.skipped == NOT_REACHED:
                builder.skipped = reason
