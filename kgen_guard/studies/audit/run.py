"""An audit from start to summary."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from kgen_guard.errors import UsageError
from kgen_guard.kernelbench import result_of
from kgen_guard.records import GATE_IDS, INTEGRITY
from kgen_guard.run_folder import RunFolder, default_path, open_folder
from kgen_guard.settings import Settings
from kgen_guard.studies.audit.inputs import TaskSet
from kgen_guard.studies.audit.judges import verify_all
from kgen_guard.studies.audit.records import AuditJob, AuditRow, AuditSummary
from kgen_guard.studies.audit.store import RowStore

_JOBS_PER_GPU = 8
MAX_JOBS = 256


def slots(settings: Settings, every_gpu: bool, jobs: int | None) -> list[Settings]:
    """One entry for each kernel that is verified at a time, dealt out over the GPUs."""
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        raise UsageError(f"--jobs must lie between 1 and {MAX_JOBS}, not {jobs}")
    cores, devices = len(os.sched_getaffinity(0)), [settings.device]
    if every_gpu and not settings.emulated:
        import torch

        names = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
        devices = [device for device, name in names.items() if name == settings.hardware]
    jobs = jobs or min(cores, 16 if settings.emulated else _JOBS_PER_GPU * len(devices))
    return [settings.model_copy(update={"device": devices[at % len(devices)]}) for at in range(jobs)]


def audit(
    source: Path,
    tasks: TaskSet,
    judges: list[Settings],
    *,
    out: Path | None = None,
    retry: bool = False,
    eval_results: bool = False,
    started: Callable[[Path, int, int], None] = lambda *_: None,
    finished: Callable[[AuditRow], None] = lambda _: None,
) -> AuditSummary:
    """`started` gets the folder, the number of rows and how many are stored. `finished` gets each new row."""
    begun, settings = time.monotonic(), judges[0]
    job = AuditJob(source=source.resolve().name, fail_fast=settings.fail_fast, **settings.conditions())
    path = out or default_path(f"audit {job.source[:60]}", job, str(source.resolve()))
    if next(iter(tasks), None) is None:
        raise UsageError(f"{source} holds no kernels")
    with open_folder(path, job) as folder:
        store = RowStore(folder.file("rows.jsonl"))
        stored = Counter(store.has(task.id, task.digest, conclusive=retry) for task in tasks)
        started(path, stored.total(), stored[True])
        for row in verify_all((task for task in tasks if not store.has(task.id, task.digest, retry)), judges):
            store.add(row)
            finished(row)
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
            failing[gate] += 1
            accepted_failing[gate] += accepted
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
