"""`Pool` and `verify_async`: verification outside the caller's process, many kernels at a time."""

from __future__ import annotations

import asyncio
import atexit
import functools
import math
import os
import secrets
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from kgen_guard.core.candidate import Candidate, CandidateLike
from kgen_guard.core.errors import UsageError, VerifierError
from kgen_guard.core.records import INTEGRITY, Environment, GateResult, LooseResult, Progress, Report, TaskResult
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.gates import GATE_IDS
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool.placement import check_jobs, local_devices, local_slots
from kgen_guard.pool.scheduler import Job, Scheduler, Slot
from kgen_guard.verifier.evaluate import Evaluation, Task, evaluate
from kgen_guard.verifier.options import resolve

T = TypeVar("T")
Named = str | os.PathLike[str]
_lock, _sharing = threading.RLock(), threading.RLock()
for _held in (_lock, _sharing):
    os.register_at_fork(before=_held.acquire, after_in_parent=_held.release, after_in_child=_held.release)


class Pool:
    """Warm processes that verify kernels, `jobs` at a time. Threads and event loops can share one.

    `options` are those of `verify`. The device "auto" or "cuda" uses every GPU like the first. Processes start
    as they are needed, or all at once on entering a `with` block. A forked or pickled copy starts its own.
    """

    def __init__(self, jobs: int | None = None, **options: Any) -> None:
        check_jobs(jobs, "the number of jobs")
        self.settings = _resolve(**options)
        self._device = str(options.get("device", "auto"))
        self.devices = local_devices(self.settings, self._device, jobs)
        """The device of each job."""
        self._is_seeded = "seed" in options or self.settings.fuzz_seed is not None
        self._identity = uuid.uuid4().hex
        self._scheduler: Scheduler | None = None
        self._closed = False

    def submit(self, candidate: CandidateLike, op: Named, **options: Any) -> Future[Report]:
        """Queue a verification. Cancelling the future stops it, even once it has begun.

        `op` may also be a KernelBench problem's source. `options` replace the pool's, except for the device.
        """
        progress = options.pop("progress", None)
        task = self._task(Candidate.read(candidate), OpRef.of(op), options)
        return self._open().submit(Job(lambda slot: _evaluate(task, slot).report, progress))

    def verify(self, candidate: CandidateLike, op: Named, **options: Any) -> Report:
        """Submit a kernel, and wait for its report."""
        return wait_for(self.submit(candidate, op, **options))

    async def verify_async(self, candidate: CandidateLike, op: Named, **options: Any) -> Report:
        """Submit a kernel, and await its report."""
        return await asyncio.wrap_future(self.submit(candidate, op, **options))

    def evaluate(
        self,
        candidate: Candidate,
        op: OpRef,
        *,
        progress: Progress | None = None,
        deadline: float = math.inf,
        small_first: bool = False,
        compiled_baseline: bool = False,
        profiled: bool = False,
        against: Candidate | None = None,
        **options: Any,
    ) -> Future[Evaluation]:
        """Like `submit`, but no text is taken for a path, and the result holds the code that was verified.

        This is for kernels from a model that may learn the probes. So unless the pool or the call was given a seed,
        each gets a fresh `fuzz_seed`. A verification that takes longer than `deadline` seconds is inconclusive.
        `small_first`, `compiled_baseline`, `profiled` and `against` are those of `Task`.
        """
        if not self._is_seeded and "seed" not in options:
            options.setdefault("fuzz_seed", secrets.randbits(53))  # Any JSON reader keeps this many bits.
        task = self._task(candidate, op, options)
        task = replace(
            task, small_first=small_first, compiled_baseline=compiled_baseline, profiled=profiled, against=against
        )
        return self._open().submit(Job(functools.partial(_evaluate, task), progress, deadline))

    def run(self, step: Callable[[Task, Progress], T], op: OpRef) -> Future[T]:
        """Queue a module-level function that needs to load `op`, whose code must not run in this process."""
        task = Task(Candidate(""), op, self.settings)
        return self._open().submit(Job(lambda slot: slot.run(step, task, alone=False)))

    def close(self) -> None:
        """Cancel what is unfinished and end the processes. This also happens when the program exits."""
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
        options = {**self.settings.options(), "device": self._device}
        if not self._is_seeded:
            del options["seed"]
        return _copy, (self._identity, len(self.devices), tuple(options.items()))

    def _task(self, candidate: Candidate, op: OpRef, options: dict[str, Any]) -> Task:
        if "device" in options:
            raise UsageError("the device is chosen when the pool is made, and not for one kernel")
        settings = _resolve(**self.settings.options() | options) if options else self.settings
        return Task(candidate.owning(settings.own_packages), op, settings)

    def _open(self, warm: bool = False) -> Scheduler:
        with _lock:
            if self._closed:
                raise UsageError("the pool is closed")
            if self._scheduler is None or self._scheduler.pid != os.getpid():
                self._scheduler = Scheduler(self.settings, local_slots(self.devices), warm)
                atexit.register(self.close)
            return self._scheduler


async def verify_async(candidate: CandidateLike, op: Named, **options: Any) -> Report:
    """Verify a kernel from an event loop. Calls share a pool for each device, and cancelling one stops it."""
    pool = await asyncio.to_thread(shared_pool, str(options.pop("device", "auto")), options.get("target"))
    return await pool.verify_async(candidate, op, **options)


def shared_pool(device: str = "auto", target: str | None = None) -> Pool:
    with _sharing:
        return _copy("shared", None, (("device", device), ("target", target)))


def wait_for(future: Future[T]) -> T:
    """Return the future's result. If the wait is interrupted, cancel the work."""
    try:
        return future.result()
    finally:
        future.cancel()


@functools.cache
def _copy(identity: str, jobs: int | None, options: tuple[tuple[str, Any], ...]) -> Pool:
    """Return this process's one copy of a pool, however often the original is sent here."""
    return Pool(jobs, **dict(options))


def _resolve(**options: Any) -> Settings:
    settings = resolve(**options)
    if not all(isinstance(gate, str) for gate in settings.extra_gates):
        raise UsageError("a pool verifies in other processes, so give each extra gate as FILE.py:CLASS")
    return settings


def _evaluate(task: Task, slot: Slot) -> Evaluation:
    """Evaluate the task. If its process is lost, the report is inconclusive."""
    try:
        return evaluate(task, slot)
    except VerifierError as error:
        settings, reason, code = task.settings, one_line(str(error), 600), error.code
    integrity, *gates = (GateResult(id=id, title=id, status="skipped", reason=reason) for id in (INTEGRITY, *GATE_IDS))
    report = Report(
        **settings.model_dump(include={"checks", "seed", "fuzz_seed", "timeout"}),
        verdict="inconclusive",
        reason=reason,
        reason_code=code,
        op=task.op.name,
        candidate_sha256=task.candidate.sha256,
        environment=Environment(device=settings.hardware, target=settings.target),
        allowed=list(settings.allow),
        loose=LooseResult(passed=False, tolerance=settings.tolerance, message="the loose check did not finish"),
        task=TaskResult(verdict="inconclusive", reason=reason),
        integrity=integrity,
        gates=gates,
    )
    return Evaluation(task.candidate, report)
