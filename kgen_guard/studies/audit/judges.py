"""A pool of judge processes. A problem's code runs in its judge, so a judge can be lost too."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from kgen_guard.errors import OUT_OF_MEMORY, UsageError
from kgen_guard.ops import resolve_op
from kgen_guard.runner import pool
from kgen_guard.settings import Settings
from kgen_guard.studies.audit.inputs import Task
from kgen_guard.studies.audit.records import AuditRow
from kgen_guard.text import one_line
from kgen_guard.verifier import examine

_DISMISSAL_SECONDS = 5.0
_SILENT_TIMEOUTS = 20
"""A judge that finishes no probe within this many timeouts is stuck in the problem's own code."""


def unusable(task: Task, error: str) -> AuditRow:
    return AuditRow(id=task.id, digest=task.digest, sample=task.sample, error=one_line(error, 600))


def _verify(task: Task, settings: Settings, pipe: Connection) -> AuditRow:
    from kgen_guard.problems import load_problem

    try:
        op = resolve_op(task.op) if task.op else load_problem(task.problem, task.problem_path)
        label = str(task.kernel_path) if task.kernel_path else None
        report = examine(task.kernel, op, settings, label=label, progress=lambda *_: pipe.send(None))
    except UsageError as error:
        return unusable(task, str(error))
    return AuditRow(id=task.id, digest=task.digest, sample=task.sample, report=report)


def _serve(pipe: Connection, settings: Settings) -> None:
    def die_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=die_with_parent, daemon=True).start()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    pool.warm(stand_by_on=None if settings.emulated else settings.device)
    while (task := pipe.recv()) is not None:
        pipe.send(_verify(task, settings, pipe))
    pool.close_idle()
    os._exit(0)


class _Judge:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, settings))
        self.process.start()
        theirs.close()

    def begin(self, task: Task) -> None:
        self.task, self.heard = task, time.monotonic()
        self.pipe.send(task)

    def listen(self) -> AuditRow | None:
        """The finished row, or None if there is none yet. A judge that is lost is stopped."""
        try:
            while self.pipe.poll():
                row: AuditRow | None = self.pipe.recv()
                self.heard = time.monotonic()
                if row is not None:
                    return row
        except (EOFError, OSError):
            self.stop()
            return unusable(self.task, f"the process that judges it died with status {self.process.exitcode}")
        if time.monotonic() - self.heard > _SILENT_TIMEOUTS * self.settings.timeout:
            self.stop()
            return unusable(self.task, "the problem's own code did not finish")
        return None

    def dismiss(self) -> None:
        """Let an idle judge clear up, before it is stopped."""
        with suppress(OSError):
            self.pipe.send(None)

    def stop(self) -> None:
        """Its warm parent sees the connection close, and clears up."""
        self.process.kill()
        self.process.join()
        self.pipe.close()


def verify_all(tasks: Iterable[Task], slots: Sequence[Settings]) -> Iterator[AuditRow]:
    """Rows as they finish. One that finds no room on a shared GPU is verified again at the end, alone."""
    crowded_out: list[Task] = []
    alone = list({settings.device: settings for settings in slots}.values())
    for task, row in _verify_together(tasks, slots):
        if len(slots) > len(alone) and row.report and OUT_OF_MEMORY in (row.report.reason or ""):
            crowded_out.append(task)
        else:
            yield row
    yield from (row for _, row in _verify_together(crowded_out, alone))


def _verify_together(tasks: Iterable[Task], slots: Sequence[Settings]) -> Iterator[tuple[Task, AuditRow]]:
    """There is one judge for each of `slots`, started when first needed."""
    vacant, busy, waiting = list(slots), dict[Connection, _Judge](), iter(tasks)
    idle: list[_Judge] = []
    try:
        while True:
            while (idle or vacant) and (task := next(waiting, None)) is not None:
                if task.error is not None:
                    yield task, unusable(task, task.error)
                    continue
                judge = idle.pop() if idle else _Judge(vacant.pop(0))
                busy[judge.pipe] = judge
                judge.begin(task)
            if not busy:
                return
            wait(list(busy), timeout=1.0)
            for judge in list(busy.values()):
                if (row := judge.listen()) is not None:
                    del busy[judge.pipe]
                    idle += [] if judge.pipe.closed else [judge]
                    vacant += [judge.settings] if judge.pipe.closed else []
                    yield judge.task, row
    finally:
        for judge in idle:
            judge.dismiss()
        for judge in idle:
            judge.process.join(_DISMISSAL_SECONDS)
        for judge in (*idle, *busy.values()):
            judge.stop()
