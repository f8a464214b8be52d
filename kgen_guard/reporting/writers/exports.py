"""Write a study as JSON, CSV, Markdown and JUnit XML."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from kgen_guard.core.feedback import distinct_faults
from kgen_guard.reporting import wording
from kgen_guard.reporting.escaping import cell, line, markdown
from kgen_guard.reporting.records import Attempt, Entry, Study
from kgen_guard.reporting.writers.tables import Table, figure_tables, tables

_COLUMNS = (
    "schema_version", "kernel", "model", "scripted", "round", "deciding", "attempt_outcome", "outcome", "checks",
    "loose", "tolerance_free", "faults", "message", "speedup", "suspect_time", "input_tokens", "output_tokens",
    "seed", "sha256", "hardware",
)  # fmt: skip
_MOST_LISTED = 50
_JUNIT = {"pass": None, "fail": "failure", "no_kernel": "failure", "unfinished": "skipped"}
"""Any other outcome is an error: it says nothing about the kernel."""


def as_json(study: Study) -> str:
    """Return JSON that keeps every text exact, in ASCII with escapes so that no terminal or page acts on it."""
    text = json.dumps(json.loads(study.model_dump_json()), indent=1)
    return text.replace("<", "\\u003c").replace(">", "\\u003e") + "\n"


def _message(entry: Entry) -> str:
    if faults := distinct_faults(entry.findings):
        first = faults[0][0]
        return f"Beyond the task ({', '.join(first.beyond)}): {first.message}" if first.beyond else first.message
    if entry.loose and entry.outcome == "fail":
        return entry.reason or entry.loose.message or ""
    return entry.reason or ""


def as_csv(study: Study) -> str:
    def written(value: object) -> object:
        if isinstance(value, bool):
            return str(value).lower()
        return cell(value) if isinstance(value, str) else value

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(written, (*_COLUMNS, *study.gates, "task", "beyond", "reduced")))
    for attempt, entry, deciding in study.entries():
        row = (
            study.schema_version, attempt.name, attempt.model, attempt.scripted if attempt.model else None,
            entry.round, deciding, attempt.outcome, entry.outcome, study.conditions.checks,
            wording.loose_verdict(entry), entry.tolerance_free if entry.loose and study.strict else None,
            " ".join(dict.fromkeys(found.kind for found in entry.findings)), _message(entry),
            entry.speedup, entry.timing and entry.timing.suspect, entry.input_tokens, entry.output_tokens,
            entry.seed, entry.candidate_sha256, study.conditions.hardware,
        )  # fmt: skip
        task = (wording.task_verdict(entry), " ".join(entry.beyond), entry.task and entry.task.reduced)
        writer.writerow(map(written, (*row, *map(entry.gates.get, study.gates), *task)))
    return text.getvalue()


def as_markdown(study: Study) -> str:
    def row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    parts = [f"# {markdown(wording.title(study))}"]
    parts += [f"> **Note.** {markdown(notice)}" for notice in wording.notices(study)]
    parts.append(markdown(wording.lead(study)))
    for table in filter(None, [*tables(study), *figure_tables(study), _not_passed(study)]):
        rule = ("---" if at < table.text_columns else "---:" for at in range(len(table.header)))
        head, *body = (row(map(markdown, cells)) for cells in (table.header, *table.rows))
        parts += [f"## {table.title}", markdown(table.caption), "\n".join([head, row(rule), *body])]
    method = "\n".join(f"- **{term}:** {markdown(text)}" for term, text in wording.method(study).items())
    return "\n\n".join([*parts, "## Method", method]) + "\n"


def _not_passed(study: Study) -> Table | None:
    attempts = [attempt for attempt in study.attempts if attempt.outcome not in ("pass", "unfinished")]
    attempts.sort(key=lambda attempt: wording.task_verdict(attempt.entries[attempt.deciding]) == "pass")
    rows = []
    for attempt in attempts[:_MOST_LISTED]:
        entry = attempt.entries[attempt.deciding]
        name = f"{attempt.model}: {attempt.name}" if attempt.model else attempt.name
        rows.append([name, wording.outcome(attempt.outcome), ", ".join(entry.failed_gates), line(_message(entry), 200)])
    caption = f"The first {len(rows)} of {len(attempts):,}." if len(rows) < len(attempts) else f"{len(rows)} in all."
    return Table("Not passed", caption, ["Kernel", "Outcome", "Failed", "Why"], rows, 4) if rows else None


def as_junit(study: Study) -> str:
    """Return JUnit XML with a suite for each model, and a case for each attempt."""
    root = Element("testsuites", name=line(wording.title(study)))
    by_suite: dict[str, list[Attempt]] = {tally.label: [] for tally in study.tallies}
    for attempt in study.attempts:
        by_suite[study.tallies[0].label if attempt.model is None else attempt.model].append(attempt)
    facts = {"schema_version": "1", "checks": study.conditions.checks, "hardware": wording.hardware(study)}
    if any(tally.reduced for tally in study.tallies):
        facts["sizes"] = "reduced"
    for name, attempts in by_suite.items():
        suite = SubElement(root, "testsuite", name=line(name))
        properties = SubElement(suite, "properties")
        for key, value in facts.items():
            SubElement(properties, "property", name=key, value=line(value))
        suite.extend(_case(name, attempt) for attempt in attempts)
    if not study.finished:
        # Without this, a run that died after a few passes would look green.
        suite = SubElement(root, "testsuite", name="kgen-guard")
        case = SubElement(suite, "testcase", classname="kgen-guard", name="the run is complete")
        SubElement(case, "error", type="unfinished", message=line(" ".join(study.notices)))
    for element in (root, *root):
        tags = Counter(inner.tag for inner in element.iter())
        names = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
        element.attrib |= {name: str(tags[tag]) for name, tag in names.items()}
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _case(suite: str, attempt: Attempt) -> Element:
    case, entry = Element("testcase", classname=line(suite), name=line(attempt.name)), attempt.entries[attempt.deciding]
    if tag := _JUNIT.get(attempt.outcome, "error"):
        result = SubElement(case, tag, message=line(_message(entry) or wording.outcome(attempt.outcome)))
        if tag != "skipped":
            result.set("type", attempt.outcome)
            result.text = "\n".join(
                line(f"{found.gate}: {found.message}" + (f" ({found.probe.describe()})" if found.probe else ""))
                for found in entry.findings
            )
    return case
