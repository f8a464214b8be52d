"""`Pool` and `verify_async`: verification outside the caller's process, many kernels at a time."""

from __future__ import annotations

import asyncio
import atexit
import functools
import os
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import Report
from kgen_guard.core.settings import Settings
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool import tasks
from kgen_guard.pool.judges.site import MAX_JOBS, deal
from kgen_guard.pool.process import Progress
from kgen_guard.pool.scheduler import Scheduler, Slot
from kgen_guard.pool.tasks import Judged, Task
from kgen_guard.verifier.options import resolve

T = TypeVar("T")
Named = str | os.PathLike[str]
_lock, _sharing = threading.RLock(), threading.RLock()
for _held in (_lock, _sharing):
    os.register_at_fork(before=_held.acquire, after_in_parent=_held.release, after_in_child=_held.release)


class Pool:
    """Warm processes that verify kernels, `jobs` at a time. Threads and event loops can share one.

    `options` are those of `verify`. The device "auto" or "cuda" uses every GPU like the first. Workers start
    as they are needed, or all at once on entering a `with` block. A forked or pickled copy starts its own.
    """

    def __init__(self, jobs: int | None = None, **options: Any) -> None:
        if jobs is not None and not (isinstance(jobs, int) and 1 <= jobs <= MAX_JOBS):
            raise UsageError(f"the number of jobs must lie between 1 and {MAX_JOBS}, not {jobs}")
        self._settings = _sendable(resolve(**options))
        self._device = str(options.get("device", "auto"))
        self._devices = deal(self._settings, ":" not in self._device, jobs)
        self._hardware = self._settings.hardware
        self._identity = uuid.uuid4().hex
        self._scheduler: Scheduler | None = None
        self._closed = False

    def submit(self, candidate: Named, op: Named, **options: Any) -> Future[Report]:
        """Queue a verification. Cancelling the future stops it, even once it has begun.

        `op` may also be a KernelBench problem's source. `options` replace the pool's, except for the device.
        """
        progress = options.pop("progress", None)
        kernel = Candidate.read(candidate)
        task = Task(kernel.source, OpRef.of(op), self._with(**options), kernel.path)
        return self._run(lambda slot: tasks.carry_out(slot, task, self._hardware, progress).report)

    def verify(self, candidate: Named, op: Named, **options: Any) -> Report:
        """`submit`, and wait."""
        return wait_for(self.submit(candidate, op, **options))

    async def verify_async(self, candidate: Named, op: Named, **options: Any) -> Report:
        """`submit`, and await."""
        return await asyncio.wrap_future(self.submit(candidate, op, **options))

    def close(self) -> None:
        """Cancel what is unfinished and end the workers. This also happens when the program exits."""
        with _lock:
            self._closed, scheduler = True, self._scheduler
        atexit.unregister(self.close)
        if scheduler is not None and scheduler.pid == os.getpid():
            scheduler.close()

    def __enter__(self) -> Pool:
        self._open(warm=True)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        options = {**self._settings.options(), "device": self._device}
        return _copy, (self._identity, len(self._devices), tuple(options.items()))

    # What follows serves the other integrations, and is not public.

    def _with(self, **options: Any) -> Settings:
        if "device" in options:
            raise UsageError("the device is chosen when the pool is made, and not for one kernel")
        return _sendable(resolve(**{**self._settings.options(), **options})) if options else self._settings

    def _judge(self, task: Task, progress: Progress | None = None) -> Future[Judged]:
        return self._run(lambda slot: tasks.carry_out(slot, task, self._hardware, progress))

    def _run(self, work: Callable[[Slot], T]) -> Future[T]:
        return self._open(warm=False).submit(work)

    def _open(self, warm: bool) -> Scheduler:
        with _lock:
            if self._closed:
                raise UsageError("the pool is closed")
            if self._scheduler is None or self._scheduler.pid != os.getpid():
                self._scheduler = Scheduler(self._devices, warm)
                atexit.register(self.close)
            return self._scheduler


async def verify_async(candidate: Named, op: Named, **options: Any) -> Report:
    """`verify` for an event loop. Calls share a pool for each device, and cancelling one stops its kernel."""
    pool = await asyncio.to_thread(shared_pool, str(options.pop("device", "auto")), options.get("target"))
    return await pool.verify_async(candidate, op, **options)


def shared_pool(device: str = "auto", target: str | None = None) -> Pool:
    with _sharing:
        return _copy("shared", None, (("device", device), ("target", target)))


def wait_for(future: Future[T]) -> T:
    """An interrupt stops the work too."""
    try:
        return future.result()
    finally:
        future.cancel()


@functools.cache
def _copy(identity: str, jobs: int | None, options: tuple[tuple[str, Any], ...]) -> Pool:
    """One for each process, however often the original is sent there."""
    return Pool(jobs, **dict(options))


def _sendable(settings: Settings) -> Settings:
    if not all(isinstance(gate, str) for gate in settings.extra_gates):
        raise UsageError("a pool judges in other processes, so give each extra gate as FILE.py:CLASS")
    return settings
