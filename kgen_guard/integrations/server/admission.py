"""Admits requests to the pool while its queue has room, and withdraws those whose clients have gone."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from kgen_guard.core import sources
from kgen_guard.core.errors import UsageError
from kgen_guard.pool.api import Pool
from kgen_guard.verifier.evaluate import Evaluation

_CLIENT_LEFT = 499


def source_text(text: str, what: str) -> str:
    try:
        return sources.checked(text, what)
    except UsageError as error:
        raise HTTPException(413, str(error)) from None


class AdmissionQueue:
    """Counts the tasks in the pool. It is not thread-safe: only the event loop may use it."""

    def __init__(self, pool: Pool, queue: int) -> None:
        self.pool, self.jobs = pool, len(pool.devices)
        self.capacity = self.jobs + queue
        self.admitted = self.finished = 0
        self.opened = time.monotonic()
        self._last_seconds = 1.0

    async def evaluate(self, request: Request, tasks: Sequence[Mapping[str, Any]]) -> list[Evaluation | UsageError]:
        """Admit all tasks or none. Each holds the keywords of `Pool.evaluate`. A bad problem gives a UsageError."""
        if len(tasks) > self.capacity:
            raise HTTPException(413, f"the batch has {len(tasks)} tasks, and the server holds at most {self.capacity}")
        if (excess := self.admitted + len(tasks) - self.capacity) > 0:
            seconds = min(math.ceil(self._last_seconds * math.ceil(excess / self.jobs)), 60)
            raise HTTPException(429, "the queue is full; try again later", {"Retry-After": str(max(seconds, 1))})
        futures = [asyncio.wrap_future(self.pool.evaluate(**task)) for task in tasks]
        self.admitted += len(futures)
        for future in futures:
            future.add_done_callback(self._release)
        everything: asyncio.Future[Any] = asyncio.gather(*futures, return_exceptions=True)
        # With the body read, only a disconnect can follow.
        departure: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([everything, departure], return_when=asyncio.FIRST_COMPLETED)
            if not everything.done():
                raise HTTPException(_CLIENT_LEFT, "the client has gone")
        except asyncio.CancelledError:
            raise HTTPException(503, "the server is shutting down") from None
        finally:
            for unfinished in (departure, *futures):
                unfinished.cancel()
        return [error if isinstance(error := future.exception(), UsageError) else future.result() for future in futures]

    def _release(self, future: asyncio.Future[Evaluation]) -> None:
        self.admitted -= 1
        if not future.cancelled():
            self.finished += 1
            if future.exception() is None:
                self._last_seconds = future.result().report.seconds
