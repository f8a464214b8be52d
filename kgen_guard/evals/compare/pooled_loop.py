"""An attempt is a run of the repair loop that shares its requests and its judges with the others."""

from __future__ import annotations

import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import Report
from kgen_guard.evals.compare.throttle import Throttle
from kgen_guard.loop.engine import Loop
from kgen_guard.pool.judges.pool import JudgePool
from kgen_guard.pool.judges.work import Result, Unjudged, Work
from kgen_guard.providers import Reply, Request

_REMEMBERED = 256


class Verdicts:
    """Models often repeat a kernel to the letter. On the same task and seed, it is verified once."""

    def __init__(self, judges: JudgePool) -> None:
        self._judges = judges
        self._recent: OrderedDict[Work, Future[Result]] = OrderedDict()
        self._lock = threading.Lock()

    def report(self, work: Work) -> Report:
        key = replace(work, kernel_path=None)
        with self._lock:
            future = self._recent[key] = self._recent.get(key) or self._judges.submit(work)
            self._recent.move_to_end(key)
            if len(self._recent) > _REMEMBERED:
                self._recent.popitem(last=False)
        result = future.result()
        if not isinstance(result, Report) or result.verdict == "inconclusive":
            with self._lock:
                self._recent.pop(key, None)
        if isinstance(result, Unjudged):
            raise VerifierError(result.reason)
        assert isinstance(result, Report)
        return result


@dataclass(kw_only=True)
class PooledLoop(Loop):
    sample: int
    temperature: float | None
    throttle: Throttle
    verdicts: Verdicts
    work: Work

    def ask(self, request: Request) -> Reply:
        return self.throttle.ask(self.model, replace(request, sample=self.sample, temperature=self.temperature))

    def verify(self, candidate: Candidate, seed: int) -> Report:
        path = Path(candidate.path or "")
        return self.verdicts.report(replace(self.work, kernel=candidate.source, kernel_path=path, seed=seed))

    def time(self, candidate: Candidate, report: Report) -> Report:
        """Time nothing, since the GPUs are shared for now. Kernels are timed once all attempts have ended."""
        return report
