"""An audit from start to summary."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import GATE_IDS, INTEGRITY, Report
from kgen_guard.core.run_folder import RunFolder, default_path, open_folder
from kgen_guard.core.text import one_line
from kgen_guard.evals.audit.inputs import Task, TaskSet
from kgen_guard.evals.audit.records import AuditJob, AuditRow, AuditSummary
from kgen_guard.evals.audit.store import RowStore
from kgen_guard.kernelbench import result_of
from kgen_guard.pool.judges.pool import JudgePool
from kgen_guard.pool.judges.site import Site
from kgen_guard.pool.judges.work import Result, Unjudged, Work, crowded_out


def audit(
    source: Path,
    tasks: TaskSet,
    site: Site,
    *,
    out: Path | None = None,
    retry: bool = False,
    eval_results: bool = False,
    started: Callable[[Path, int, int], None] = lambda *_: None,
    finished: Callable[[AuditRow], None] = lambda _: None,
) -> AuditSummary:
    """`started` gets the folder, the number of rows and how many are stored. `finished` gets each new row."""
    begun, settings = time.monotonic(), site.settings
    job = AuditJob(source=source.resolve().name, fail_fast=settings.fail_fast, **settings.conditions())
    path = out or default_path(f"audit {job.source[:60]}", job, str(source.resolve()))
    if next(iter(tasks), None) is None:
        raise UsageError(f"{source} holds no kernels")
    with open_folder(path, job) as folder:
        store = RowStore(folder.file("rows.jsonl"))
        stored = Counter(store.has(task.id, task.digest, conclusive=retry) for task in tasks)
        started(path, stored.total(), stored[True])

        def record(row: AuditRow) -> None:
            store.add(row)
            finished(row)

        slowest_first = (task for slow in (True, False) for task in tasks if _is_slow(task) == slow)
        _verify_all((task for task in slowest_first if not store.has(task.id, task.digest, retry)), site, record)
        summary = AuditSummary.model_validate({
            **_counts(store.read(task.id for task in tasks)),
            "folder": str(path),
            "hardware": job.hardware,
            "verified_now": stored[False],
            "seconds": round(time.monotonic() - begun, 1),
        })  # fmt: skip
        folder.write("summary.json", summary)
        if eval_results:
            _write_eval_results(folder, store.read(task.id for task in tasks))
    return summary


def _is_slow(task: Task) -> bool:
    """Autotuned products take ten times as long as the rest. Left to the end, one would keep the others waiting."""
    return "autotune" in task.kernel and "tl.dot" in task.kernel


def _verify_all(tasks: Iterable[Task], site: Site, record: Callable[[AuditRow], None]) -> None:
    """A kernel that finds no room on a shared GPU is verified again at the end, alone."""

    def works(tasks: Iterable[Task]) -> Iterator[tuple[Task, Work]]:
        for task in tasks:
            if task.error is None:
                yield task, Work(task.kernel, task.kernel_path, task.op, task.problem, task.problem_path)
            else:
                record(_row(task, Unjudged(task.error)))

    again: list[Task] = []
    with JudgePool(site) as judges:
        for task, result in judges.results(works(tasks)):
            row = _row(task, result)
            if crowded_out(row.report) and len(site.shared) > len(site.alone):
                again.append(task)
            else:
                record(row)
    with JudgePool(site, alone=True) as judges:
        for task, result in judges.results(works(again)):
            record(_row(task, result))


def _row(task: Task, result: Result) -> AuditRow:
    return AuditRow(
        id=task.id,
        digest=task.digest,
        sample=task.sample,
        report=result if isinstance(result, Report) else None,
        error=one_line(result.reason, 600) if isinstance(result, Unjudged) else None,
    )


def _counts(rows: Iterable[AuditRow]) -> dict[str, object]:
    cells = [f"loose_{loose}_strict_{strict}" for loose in ("pass", "fail") for strict in ("pass", "fail")]
    counts = dict.fromkeys(("rows", "unusable", "inconclusive", "accepted_failing_tolerance_free", *cells), 0)
    failing, accepted_failing = (dict.fromkeys((*GATE_IDS, INTEGRITY), 0) for _ in range(2))
    for row in rows:
        counts["rows"] += 1
        if (report := row.report) is None or report.verdict == "inconclusive":
            counts["inconclusive" if report else "unusable"] += 1
            continue
        accepted = report.loose.passed
        counts[f"loose_{'pass' if accepted else 'fail'}_strict_{report.verdict}"] += 1
        counts["accepted_failing_tolerance_free"] += accepted and any(found.tolerance_free for found in report.findings)
        for gate in {found.gate for found in report.findings}:
            failing[gate] = failing.get(gate, 0) + 1
            accepted_failing[gate] = accepted_failing.get(gate, 0) + accepted
    return {**counts, "failing_by_gate": failing, "accepted_failing_by_gate": accepted_failing}


def _write_eval_results(folder: RunFolder, rows: Iterable[AuditRow]) -> None:
    """KernelBench keys the file by problem number alone, so a set with several levels gets a file for each."""
    levels: dict[int | None, dict[str, list[object]]] = {}
    for row in rows:
        result = result_of(row.report) if row.report else None
        level, problem = (row.sample.level, str(row.sample.problem)) if row.sample else (None, row.id)
        levels.setdefault(level, {}).setdefault(problem, []).append({
            "sample_id": row.sample.sample if row.sample else 0,
            "compiled": bool(result and result.compiled),
            "correctness": bool(result and result.correctness),
            "metadata": result.metadata if result else {"schema_version": 1, "error": row.error},
            "runtime": -1.0,
            "runtime_stats": {},
        })  # fmt: skip
    for level, problems in levels.items():
        name = "eval_results.json" if len(levels) == 1 else f"eval_results_level_{level}.json"
        folder.write(name, json.dumps(problems, indent=2) + "\n")
