"""A queue of jobs, and the threads that take them. Each thread looks after one judge process."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kgen_guard.core.errors import UsageError, VerifierError
from kgen_guard.pool.device_lock import lock_for
from kgen_guard.pool.process import Judge, Progress

T = TypeVar("T")


@dataclass(eq=False)
class Job:
    work: Callable[[Slot], Any]
    folder: str = field(default_factory=os.getcwd)
    future: Future[Any] = field(default_factory=Future)
    """It stays pending while the job runs, so that it can be cancelled at any time."""


@dataclass(eq=False)
class Slot:
    device: str
    shares_device: bool
    judge: Judge | None = None
    job: Job | None = None

    def ask(
        self,
        function: Callable[..., T],
        *arguments: object,
        silence: float,
        limit: float = math.inf,
        alone: bool = False,
        progress: Progress | None = None,
    ) -> T:
        """Call `function(*arguments, progress)` in the judge. With `alone`, nothing else runs on the device."""
        assert self.job is not None
        call = (self.job.folder, function, arguments)
        judge = self.started()
        with lock_for(self.device).take(alone, self._check):
            value: T = judge.run(call, check=self._check, progress=progress, silence=silence, limit=limit)
        return value

    def started(self) -> Judge:
        if self.judge is None or not self.judge.alive:
            if self.judge is not None:
                self.judge.stop()
            try:
                self.judge = Judge()
            except OSError as error:
                raise VerifierError(f"the judging process could not be started: {error}") from None
        return self.judge

    def _check(self) -> None:
        if self.job is not None and self.job.future.cancelled():
            raise CancelledError


class Scheduler:
    def __init__(self, devices: Sequence[str], warm: bool) -> None:
        """Unless `warm`, a judge starts only once those before it are all busy."""
        self.pid = os.getpid()
        self._slots = [Slot(device, devices.count(device) > 1) for device in devices]
        self._queue: deque[Job] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, args=(slot, warm), name="kgen-guard-pool", daemon=True)
            for slot in self._slots
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, work: Callable[[Slot], T]) -> Future[T]:
        job = Job(work)
        # Only this wakes `concurrent.futures.wait` on a cancelled future.
        job.future.add_done_callback(lambda done: done.cancelled() and done.set_running_or_notify_cancel())
        with self._changed:
            if self._closed:
                raise UsageError("the pool is closed")
            self._queue.append(job)
            self._changed.notify_all()
        job.future.add_done_callback(lambda _: self._withdraw(job))
        return job.future

    def close(self) -> None:
        """Cancel what is unfinished, and end the judges."""
        with self._changed:
            self._closed = True
            unfinished = [*self._queue, *(slot.job for slot in self._slots if slot.job)]
            self._changed.notify_all()
        for job in unfinished:
            job.future.cancel()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _withdraw(self, job: Job) -> None:
        with self._changed, contextlib.suppress(ValueError):
            self._queue.remove(job)

    def _work(self, slot: Slot, warm: bool) -> None:
        while not self._closed:
            if warm or slot.judge is not None:
                with contextlib.suppress(VerifierError):  # The next job tries again, and reports it.
                    slot.started()
            if (job := self._next(slot)) is None:
                break
            settle: Callable[[Any], None]
            try:
                settle, outcome = job.future.set_result, job.work(slot)
            except BaseException as error:
                settle, outcome = job.future.set_exception, error
            with self._changed:
                slot.job = None
            with contextlib.suppress(InvalidStateError):
                settle(outcome)
        if slot.judge is not None:
            slot.judge.stop()

    def _next(self, slot: Slot) -> Job | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or (self._queue and slot is next(s for s in self._slots if s.job is None))
            )
            slot.job = None if self._closed else self._queue.popleft()
            self._changed.notify_all()
            return slot.job
