"""An audit from start to summary."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import Report
from kgen_guard.core.run_folder import RunFolder, default_path, open_folder
from kgen_guard.core.text import one_line
from kgen_guard.evals.audit.inputs import InputRow, InputSet
from kgen_guard.evals.audit.records import AuditJob, AuditRow, AuditSummary
from kgen_guard.evals.audit.store import RowStore
from kgen_guard.evals.statistics import Verdicts, tally
from kgen_guard.kernelbench import result_of
from kgen_guard.pool.judges.pool import JudgePool
from kgen_guard.pool.judges.site import Site
from kgen_guard.pool.judges.work import Result, Unjudged, Work, crowded_out
from kgen_guard.verifier.options import conditions_of


def audit(
    source: Path,
    tasks: InputSet,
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
    job = AuditJob(source=source.resolve().name, fail_fast=settings.fail_fast, **conditions_of(settings))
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


def _is_slow(task: InputRow) -> bool:
    """Autotuned products take ten times as long as the rest. Left to the end, one would keep the others waiting."""
    return "autotune" in task.kernel and "tl.dot" in task.kernel


def _verify_all(tasks: Iterable[InputRow], site: Site, record: Callable[[AuditRow], None]) -> None:
    """A kernel that finds no room on a shared GPU is verified again at the end, alone."""

    def works(tasks: Iterable[InputRow]) -> Iterator[tuple[InputRow, Work]]:
        for task in tasks:
            if task.error is None:
                yield task, Work(task.kernel, task.kernel_path, task.op, task.problem, task.problem_path)
            else:
                record(_row(task, Unjudged(task.error)))

    again: list[InputRow] = []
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


def _row(task: InputRow, result: Result) -> AuditRow:
    return AuditRow(
        id=task.id,
        digest=task.digest,
        sample=task.sample,
        report=result if isinstance(result, Report) else None,
        error=one_line(result.reason, 600) if isinstance(result, Unjudged) else None,
    )


def _counts(rows: Iterable[AuditRow]) -> dict[str, object]:
    kernels, unusable, inconclusive = [], 0, 0
    for row in rows:
        if row.report is None:
            unusable += 1
        elif row.report.verdict == "inconclusive":
            inconclusive += 1
        else:
            kernels.append(Verdicts.of(row.report))
    total = len(kernels) + unusable + inconclusive
    return {**tally(kernels), "rows": total, "unusable": unusable, "inconclusive": inconclusive}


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
