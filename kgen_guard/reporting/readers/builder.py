"""Build a study from stored reports and rounds. The readers of all three kinds of run share this."""

import difflib
import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kgen_guard.core.records import Environment, Finding, Report
from kgen_guard.core.run_folder import RunFolder
from kgen_guard.core.settings import Conditions
from kgen_guard.evals import statistics
from kgen_guard.evals.statistics import Verdicts, gap, rate, task_rate
from kgen_guard.loop.records import Round
from kgen_guard.reporting.records import Entry, Rates, Study, Tally

_MOST_LINES_MATCHED = 3000
"""Matching lines takes quadratic time or worse, so a longer kernel is shown as replaced whole."""
_REPLAY = re.compile(r"""(?P<command>kgen-guard \w+) (?:'[^']*'|"'"|[^\s'"])+(?P<rest>(?: .*)?)""", re.DOTALL)
"""A command as `shlex.join` writes it, with its third word apart. `shlex.split` is too slow for a large page."""


class StudyBuilder:
    """Makes a study's entries, and collects the checks and environments that their reports name."""

    def __init__(self) -> None:
        self.gates: dict[str, str] = {}
        self.environments: list[Environment] = []

    def study(self, folder: RunFolder, job: Conditions, **fields: Any) -> Study:
        return Study(
            run=os.fsencode(folder.path.resolve().name).decode(errors="backslashreplace"),
            conditions=Conditions(**job.model_dump(include=set(Conditions.model_fields))),
            environments=self.environments,
            gates=self.gates,
            **fields,
        )

    def entry(self, report: Report | None, **fields: Any) -> Entry:
        if report is None:
            return Entry(**fields)
        checks = [report.integrity, *report.gates] if report.checks != "loose" else []
        self.gates |= {check.id: check.title for check in checks}
        if report.environment not in self.environments:
            self.environments.append(report.environment)
        reasons = [f"{check.id} {check.status}: {check.reason}" for check in checks if check.reason]
        return Entry(
            op=report.op,
            seed=report.seed,
            candidate_sha256=report.candidate_sha256,
            loose=None if report.verdict == "inconclusive" else report.loose,
            task=report.task,
            beyond=report.beyond,
            gates={check.id: check.status for check in checks},
            findings=report.findings,
            notes=[*reasons, *(f"{check.id}: {note}" for check in checks for note in check.notes), *report.notes],
            **fields,
        )

    def entries(self, folder: RunFolder, rounds: Sequence[Round], unfinished: bool) -> list[Entry]:
        """Return an entry for each round. An `unfinished` attempt also gets one for the round under way."""
        entries: list[Entry] = []
        before: Round | None = None
        for round in rounds:
            fields = round.model_dump(include={"outcome", "reason", "source", "input_tokens", "output_tokens"})
            if before is not None and before.source is not None and round.source is not None:
                fields |= {"diff": diff(before.source, round.source), "diff_from": before.number}
            entry = self.entry(round.report, timing=round.timing, **fields, **_texts(folder, round.number))
            findings = [_replaying(found, folder.file("kernel.py", round.number)) for found in entry.findings]
            entries.append(entry.model_copy(update={"findings": findings}))
            if round.source is not None:
                before = round
        if unfinished:
            texts = _texts(folder, len(rounds) + 1)
            if texts["prompt"] is not None or not rounds:
                entries.append(Entry(outcome="unfinished", **texts))
        return entries


def _replaying(found: Finding, kernel: Path) -> Finding:
    """Point a replay command at `kernel`. Attempts that gave the same code share a report, which names the first."""
    if not (parts := _REPLAY.fullmatch(found.replay or "")):
        return found
    path = shlex.quote(os.fsencode(kernel).decode(errors="backslashreplace"))
    return found.model_copy(update={"replay": f"{parts['command']} {path}{parts['rest']}"})


def tally(
    label: str, entries: Sequence[Entry], *, strict: bool, independent: bool, scripted: bool = False, no_kernel: int = 0
) -> Tally:
    """Count entries. Only `independent` ones get rates, in which `no_kernel` further attempts count as not passed."""
    kernels = [
        Verdicts(e.loose.passed, e.outcome == "pass", e.tolerance_free, e.failed_gates, e.task, e.beyond)
        for e in entries
        if e.loose
    ]
    counts = statistics.tally(kernels, zeros=False)
    if not (independent and strict):
        counts |= {"tolerance_free": None, "accepted_tolerance_free": None}
    rates = None
    tries: list[Verdicts | None] = [*kernels, *[None] * no_kernel]
    if tries and independent:
        loose, passed = [[bool(k and k.loose) for k in tries]], [[bool(k and k.strict) for k in tries]]
        rates = Rates(loose=rate(loose), strict=None, gap=None)
        if strict:
            rates = Rates(loose=rates.loose, task=task_rate([tries]), strict=rate(passed), gap=gap(loose, passed))
    outcomes = Counter[str](entry.outcome for entry in entries)
    return Tally(label=label, scripted=scripted, outcomes=outcomes, rates=rates, **counts)


def diff(before: str, after: str) -> str:
    old, new = (re.split("\r\n|\r|\n", text.rstrip("\r\n")) for text in (before, after))
    if max(len(old), len(new)) <= _MOST_LINES_MATCHED:
        return "\n".join(list(difflib.unified_diff(old, new, lineterm=""))[2:])
    whole = [f"@@ -1,{len(old)} +1,{len(new)} @@", *(f"-{line}" for line in old), *(f"+{line}" for line in new)]
    return "" if old == new else "\n".join(whole)


def _texts(folder: RunFolder, number: int) -> dict[str, Any]:
    return {"round": number, **{name: folder.text(f"{name}.md", number) for name in ("prompt", "reply")}}
