"""Records that a release has written must open whole in every later one. Never edit the files; add folders."""

import json
from pathlib import Path

import pytest

from kgen_guard.core.records import Report
from kgen_guard.evals.audit.records import AuditJob, AuditRow, AuditSummary
from kgen_guard.evals.compare.records import CompareJob, ComparePlan, CompareSummary
from kgen_guard.loop.records import Job, Round
from kgen_guard.providers.base import Reply

KINDS = {
    "loop/job.json": Job,
    "loop/reply.json": Reply,
    "loop/report.json": Report,
    "loop/round.json": Round,
    "audit/job.json": AuditJob,
    "audit/rows.jsonl": AuditRow,
    "audit/summary.json": AuditSummary,
    "compare/job.json": CompareJob,
    "compare/plan.json": ComparePlan,
    "compare/summary.json": CompareSummary,
}


def assert_contains(whole, part):
    if isinstance(part, dict):
        for key, value in part.items():
            assert_contains(whole[key], value)
    elif isinstance(part, list):
        for mine, theirs in zip(whole, part, strict=True):
            assert_contains(mine, theirs)
    else:
        assert whole == part


@pytest.mark.parametrize("name", KINDS)
def test_version_1_opens_whole(name):
    text = (Path(__file__).parent / "stored/v1" / name).read_text(encoding="utf-8")
    for document in text.splitlines() if name.endswith(".jsonl") else [text]:
        stored = json.loads(document)
        assert stored["schema_version"] == 1
        assert_contains(json.loads(KINDS[name].model_validate_json(document).model_dump_json()), stored)
