"""Decides when a request may be sent: how many at once, how often, and until which budget."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from kgen_guard.providers import Model, ProviderError, Reply, Request, ask

FAILURES_IN_A_ROW = 5


class Withheld(Exception):
    """The request was not sent. Its attempt stays unfinished."""


class Budget:
    """Shared by all models."""

    def __init__(self, concurrency: int, token_limit: int | None, spent: int) -> None:
        self.places = threading.Semaphore(concurrency)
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
    """One model's requests. A model whose provider keeps failing is asked no more."""

    def __init__(self, budget: Budget, requests_per_minute: float | None, note: Callable[[str], None]) -> None:
        self._budget, self._note = budget, note
        self._interval = 60 / (requests_per_minute or math.inf)
        self._next = -math.inf
        self._failures = 0
        self._lock = threading.Lock()

    def ask(self, model: Model, request: Request) -> Reply:
        with self._budget.places:
            try:
                reply = ask(model, request, self._note, self._await_turn)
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
    def shut(self) -> bool:
        return self._budget.closed.is_set() or self._failures >= FAILURES_IN_A_ROW

    def _await_turn(self) -> None:
        """Requests are evenly spaced, retries included."""
        with self._lock:
            now = time.monotonic()
            turn = max(now, self._next)
            self._next = turn + self._interval
        if not self.shut:
            self._budget.closed.wait(turn - now)
        if self.shut:
            raise Withheld
