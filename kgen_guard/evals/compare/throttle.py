"""Decides when a request may be sent: how many at once, how often, and until which budget."""

import math
import threading
import time
from collections.abc import Callable

from kgen_guard.providers import Model, ProviderError, Reply, Request, ask

FAILURES_IN_A_ROW = 5


class Withheld(Exception):
    """The request was not sent. Its attempt stays unfinished."""


class Budget:
    """The limits that all models share: requests at a time, and tokens."""

    def __init__(self, concurrency: int, token_limit: int | None, spent: int) -> None:
        self.semaphore = threading.Semaphore(concurrency)
        self.closed = threading.Event()
        self._left = (token_limit or math.inf) - spent
        self._lock = threading.Lock()
        self.charge(0)

    @property
    def exhausted(self) -> bool:
        return self._left <= 0

    def charge(self, tokens: int) -> None:
        with self._lock:
            self._left -= tokens
            if self.exhausted:
                self.closed.set()


class Throttle:
    """Paces one model's requests, and stops them if its provider keeps failing."""

    def __init__(self, budget: Budget, requests_per_minute: float | None, note: Callable[[str], None]) -> None:
        self._budget, self._note = budget, note
        self._interval = 60 / (requests_per_minute or math.inf)
        self._next = -math.inf
        self._failures = 0
        self._lock = threading.Lock()

    def ask(self, model: Model, request: Request) -> Reply:
        with self._budget.semaphore:
            try:
                reply = ask(model, request, self._note, self._pace)
            except ProviderError:
                with self._lock:
                    self._failures += 1
                    if self._failures == FAILURES_IN_A_ROW:
                        self._note(f"{model.name} failed {FAILURES_IN_A_ROW} times in a row, and is asked no more.")
                raise
            self._failures = 0
            self._budget.charge(reply.input_tokens + reply.output_tokens)
            return reply

    @property
    def stopped(self) -> bool:
        return self._budget.closed.is_set() or self._failures >= FAILURES_IN_A_ROW

    def _pace(self) -> None:
        """Wait until the next request is due, so that requests and retries are evenly spaced."""
        with self._lock:
            now = time.monotonic()
            due = max(now, self._next)
            self._next = due + self._interval
        if not self.stopped:
            self._budget.closed.wait(due - now)
        if self.stopped:
            raise Withheld
