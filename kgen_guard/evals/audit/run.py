"""Runs an audit from start to summary."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import Report
from kgen_guard.core.run_folder import RunFolder, default_path, open_folder
from kgen_guard.core.text import one_line
from kgen_guard.evals.audit.inputs import InputRow, InputSet
from kgen_guard.evals.audit.records import AuditJob, AuditRow, AuditSummary
from kgen_guard.evals.audit.store import RowStore
from kgen_guard.evals.observer import Observer
from kgen_guard.evals.statistics import Verdicts, tally
from kgen_guard.kernelbench import result_of
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool.scheduler import Result, Scheduler
from kgen_guard.verifier.evaluate import Task
from kgen_guard.verifier.options import conditions_of


def audit(
    inputs: InputSet,
    scheduler: Scheduler,
    observer: Observer[AuditRow],
    *,
    out: Path | None = None,
    retry: bool = False,
    eval_results: bool = False,
) -> AuditSummary:
    """Verify the rows that are not yet stored, and summarise all of them."""
    begun, settings, source = time.monotonic(), scheduler.settings, inputs.source.resolve()
    job = AuditJob(source=source.name, fail_fast=settings.fail_fast, **conditions_of(settings))
    path = out or default_path(f"audit {job.source[:60]}", job, str(source))
    if next(iter(inputs), None) is None:
        raise UsageError(f"{inputs.source} holds no kernels")
    with open_folder(path, job) as folder:
        store = RowStore(folder.file("rows.jsonl"))
        stored = Counter(store.has(row.id, row.digest, retry, settings.timeout) for row in inputs)
        observer.started(stored.total(), stored[True], path)

        def record(row: InputRow, result: Result | str) -> None:
            outcome = {"report": result} if isinstance(result, Report) else {"error": one_line(str(result), 600)}
            done = AuditRow.model_validate({"id": row.id, "digest": row.digest, "sample": row.sample, **outcome})
            store.add(done)
            observer.finished(done)

        def tasks() -> Iterator[tuple[InputRow, Task]]:
            slowest_first = (row for slow in (True, False) for row in inputs if _is_slow(row) == slow)
            for row in slowest_first:
                if store.has(row.id, row.digest, retry, settings.timeout):
                    continue
                if row.error is None:
                    op = OpRef(row.id, row.op, row.problem, row.problem_path, row.shapes)
                    yield row, Task(Candidate(row.kernel, row.kernel_path), op, settings)
                else:
                    record(row, row.error)

        for row, result in scheduler.results(tasks()):
            record(row, result)
        summary = AuditSummary(
            **_counts(store.read(row.id for row in inputs)),
            folder=str(path),
            hardware=job.hardware,
            verified_now=stored[False],
            seconds=round(time.monotonic() - begun, 1),
        )
        folder.write("summary.json", summary)
        if eval_results:
            _write_eval_results(folder, store.read(row.id for row in inputs))
    return summary


def _is_slow(row: InputRow) -> bool:
    """Guess whether this is an autotuned product. One takes ten times as long as the rest, so it should go first."""
    return "autotune" in row.kernel and "tl.dot" in row.kernel


def _counts(rows: Iterable[AuditRow]) -> dict[str, Any]:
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
    """Write KernelBench's results file. It is keyed by problem number alone, so each level gets its own."""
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
