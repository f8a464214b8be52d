"""A queue of jobs, and the threads that take them. Each thread looks after one verifier process."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, InvalidStateError, wait
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from kgen_guard.core.errors import UsageError, VerifierError
from kgen_guard.core.records import Progress, Report
from kgen_guard.core.settings import Settings
from kgen_guard.pool.device_lock import DeviceLock
from kgen_guard.pool.process import Call, ProcessLost, VerifierProcess
from kgen_guard.verifier.evaluate import Task, evaluate

if TYPE_CHECKING:
    from kgen_guard.pool.ray_process import RayProcess

T = TypeVar("T")
Result = Report | UsageError | VerifierError
"""A task's report, or why it has none: its op is unusable, or its process was lost."""


class _Requeue(Exception):
    """Hands a job back, for any slot to take."""


@dataclass(eq=False)
class Job:
    work: Callable[[Slot], Any]
    progress: Progress | None = None
    deadline: float = math.inf
    """Seconds for a verification, once it has begun. Timing does not count."""
    losses: int = 0
    folder: str = field(default_factory=os.getcwd)
    future: Future[Any] = field(default_factory=Future)
    """It stays pending while the job runs, so that it can be cancelled at any time."""

    def check(self) -> None:
        if self.future.cancelled():
            raise CancelledError


@dataclass(eq=False)
class Slot:
    """A place for one job at a time. It is the `Runner` that `evaluate` is given."""

    process: VerifierProcess | RayProcess
    device: str
    lock: DeviceLock
    shares_device: bool
    retries: int = 0
    """How often a job may start again after it has lost its process."""
    ready: bool = True
    """False while the process waits for a Ray node."""
    job: Job | None = None

    def run(self, step: Callable[[Task, Progress], T], task: Task, alone: bool) -> T:
        """Return `step(task, progress)` from the process. With `alone`, nothing else uses the device meanwhile."""
        job, settings = self.job, task.settings.model_copy(update={"device": self.device})
        assert job is not None
        job.check()
        self.lock.used_for_timing |= settings.timed
        # A process that opens contexts ahead is stopped for a timing, which would cost more than it has saved.
        open_ahead = not (alone or settings.emulated or self.lock.used_for_timing)
        deadline = job.deadline if task.report is None else math.inf
        call = Call(step, replace(task, settings=settings), job.folder, deadline, open_ahead)
        with self.lock.take(alone, job.check):
            if open_ahead:
                self.lock.opening_ahead.add(self.process)
            try:
                value: T = self.process.run(call, job.check, job.progress)
            except ProcessLost:
                job.losses += 1
                if job.losses <= self.retries:
                    raise _Requeue from None
                raise
        return value


class Scheduler:
    """Runs jobs in its slots. Unless it is `warm`, a slot's process starts only once those before it are all busy."""

    def __init__(self, settings: Settings, slots: Sequence[Slot], warm: bool = False) -> None:
        self.settings, self.slots, self.pid = settings, slots, os.getpid()
        self._queue: deque[Job] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, args=(slot, warm), name="kgen-guard-pool", daemon=True)
            for slot in slots
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job) -> Future[Any]:
        """Queue a job. Cancelling the future stops it, even once it has begun."""
        job.future.add_done_callback(lambda _: self._withdraw(job))
        with self._changed:
            if self._closed:
                raise UsageError("the pool is closed")
            self._queue.append(job)
            self._changed.notify_all()
        return job.future

    def evaluate(self, task: Task) -> Future[Result]:
        """Queue a task. The future raises only if the scheduler itself cannot go on."""

        def work(slot: Slot) -> Result:
            try:
                return evaluate(task, slot).report
            except (UsageError, VerifierError) as error:
                return error

        return self.submit(Job(work))

    def results(self, tasks: Iterable[tuple[T, Task]]) -> Iterator[tuple[T, Result]]:
        """Yield each task's key and result as it finishes. `tasks` is read only a little ahead of the slots."""
        rest, pending = iter(tasks), dict[Future[Result], T]()
        while True:
            for key, task in islice(rest, 2 * len(self.slots) - len(pending)):
                pending[self.evaluate(task)] = key
            if not pending:
                return
            done = wait(pending, return_when=FIRST_COMPLETED).done
            for future in [future for future in pending if future in done]:
                yield pending.pop(future), future.result()

    def close(self) -> None:
        """Cancel what is unfinished, and end the processes."""
        with self._changed:
            self._closed = True
            unfinished = [*self._queue, *(slot.job for slot in self.slots if slot.job)]
            self._changed.notify_all()
        for job in unfinished:
            job.future.cancel()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _withdraw(self, job: Job) -> None:
        if job.future.cancelled():
            job.future.set_running_or_notify_cancel()  # Only this wakes `concurrent.futures.wait`.
            with self._changed, contextlib.suppress(ValueError):
                self._queue.remove(job)

    def _work(self, slot: Slot, warm: bool) -> None:
        while not self._closed:
            try:
                slot.ready = slot.process.start() if warm else True
            except (UsageError, VerifierError):  # The next job meets the same error, and reports it.
                slot.ready = True
            if job := self._take(slot):
                warm = True
                self._run(job, slot)
        slot.process.close()

    def _take(self, slot: Slot) -> Job | None:
        """Wait until there is a job and this is the first free slot. Return None if the slot is not ready."""

        def is_next() -> bool:
            return bool(self._queue) and slot is next(s for s in self.slots if s.ready and s.job is None)

        with self._changed:
            if slot.ready and self._changed.wait_for(lambda: self._closed or is_next()) and not self._closed:
                slot.job = self._queue.popleft()
            self._changed.notify_all()
            return slot.job

    def _run(self, job: Job, slot: Slot) -> None:
        settle: Callable[[], None] | None = None
        try:
            if slot.process.start():  # Its node may have died while it was idle.
                settle = partial(job.future.set_result, job.work(slot))
        except _Requeue:
            pass
        except BaseException as error:
            settle = partial(job.future.set_exception, error)
        with self._changed:
            slot.job = None
            if settle is None:
                self._queue.appendleft(job)
                self._changed.notify_all()
                return
        with contextlib.suppress(InvalidStateError):
            settle()
