"""An attempt is a run of the repair loop that shares its request limits and its pool with the others."""

import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass, replace

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import Report
from kgen_guard.evals.compare.throttle import Throttle
from kgen_guard.loop.engine import Loop
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool.scheduler import Result, Scheduler
from kgen_guard.providers import Reply, Request
from kgen_guard.verifier.evaluate import Task

_REMEMBERED = 256


class ReportCache:
    """Verifies a kernel once for each op and seed, since models often repeat one to the letter."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._recent: OrderedDict[object, Future[Result]] = OrderedDict()
        self._lock = threading.Lock()

    def report(self, task: Task) -> Report:
        key = task.candidate.source, task.op, task.settings.seed
        with self._lock:
            future = self._recent[key] = self._recent.get(key) or self._scheduler.evaluate(task)
            self._recent.move_to_end(key)
            if len(self._recent) > _REMEMBERED:
                self._recent.popitem(last=False)
        result = future.result()
        if not isinstance(result, Report) or result.verdict == "inconclusive":
            with self._lock:
                self._recent.pop(key, None)
        if not isinstance(result, Report):
            raise VerifierError(str(result))
        return result


@dataclass(kw_only=True)
class PooledLoop(Loop):
    sample: int
    temperature: float | None
    throttle: Throttle
    reports: ReportCache
    ref: OpRef

    def ask(self, request: Request) -> Reply:
        return self.throttle.ask(self.model, replace(request, sample=self.sample, temperature=self.temperature))

    def verify(self, candidate: Candidate, seed: int) -> Report:
        return self.reports.report(Task(candidate, self.ref, self.settings.model_copy(update={"seed": seed})))

    def time(self, candidate: Candidate, report: Report) -> Report:
        """Time nothing yet. Kernels are timed once all attempts have ended."""
        return report
