"""Deals work out to judges, wherever they run. Each piece gets exactly one result."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from kgen_guard.core.errors import VerifierError
from kgen_guard.pool.judges.site import Seat, Site
from kgen_guard.pool.judges.work import Judge, JudgeLost, Result, Unjudged, Work

_Key = TypeVar("_Key")
_FALSE_STARTS = 5


@dataclass
class _Order:
    work: Work
    result: Future[Result] = field(default_factory=Future)
    losses: int = 0


class JudgePool:
    """One thread for each seat. On leaving it, no judge is left, and unfinished work is cancelled."""

    def __init__(self, site: Site, alone: bool = False) -> None:
        self._tries = site.tries
        self._waiting: deque[_Order] = deque()
        self._busy: set[Judge] = set()
        self._changed = threading.Condition()
        self._closed = False
        seats = site.alone if alone else site.shared
        self._threads = [threading.Thread(target=self._keep, args=(seat,), daemon=True) for seat in seats]

    def __enter__(self) -> JudgePool:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            for judge in self._busy:
                judge.stop()
        for thread in self._threads:
            thread.join()
        for order in self._waiting:
            order.result.cancel()

    def submit(self, work: Work) -> Future[Result]:
        order = _Order(work)
        with self._changed:
            if self._closed:
                order.result.cancel()
            else:
                self._waiting.append(order)
                self._changed.notify_all()
        return order.result

    def results(self, works: Iterable[tuple[_Key, Work]]) -> Iterator[tuple[_Key, Result]]:
        """As they finish. `works` is read only a little ahead of the judges."""
        rest, pending = iter(works), dict[Future[Result], _Key]()
        while True:
            pending |= {self.submit(work): key for key, work in islice(rest, 2 * len(self._threads) - len(pending))}
            if not pending:
                return
            done = wait(pending, return_when=FIRST_COMPLETED).done
            for future in [future for future in pending if future in done]:
                yield pending.pop(future), future.result()

    def _keep(self, seat: Seat) -> None:
        """A judge takes work only once it has a place, so none waits on a machine that is gone."""
        judge, false_starts = None, 0
        while self._await_work():
            try:
                judge = judge or seat()
                if judge.ready() and (order := self._take(judge)):
                    false_starts = 0
                    judge = self._fill(order, judge)
            except Exception as error:
                if judge:
                    judge.stop()
                judge, false_starts = None, false_starts + 1
                if not isinstance(error, JudgeLost):
                    self._fail_next(error)
                elif false_starts >= _FALSE_STARTS:
                    self._fail_next(VerifierError(f"no judge can be started: {error}"))
        if judge:
            judge.dismiss()

    def _await_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            return not self._closed

    def _take(self, judge: Judge) -> _Order | None:
        with self._changed:
            if self._closed or not self._waiting:
                return None
            self._busy.add(judge)
            return self._waiting.popleft()

    def _fail_next(self, error: Exception) -> None:
        with self._changed:
            if self._waiting:
                self._waiting.popleft().result.set_exception(error)

    def _fill(self, order: _Order, judge: Judge) -> Judge | None:
        """The judge, unless it was lost."""
        try:
            order.result.set_result(judge.do(order.work))
        except JudgeLost as lost:
            judge.stop()
            order.losses += 1
            with self._changed:
                if order.losses < self._tries or self._closed:
                    self._waiting.appendleft(order)
                    self._changed.notify_all()
                else:
                    order.result.set_result(Unjudged(str(lost)))
            return None
        except Exception as error:
            order.result.set_exception(error)
        finally:
            with self._changed:
                self._busy.discard(judge)
        return judge
