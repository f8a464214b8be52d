"""A reward for reinforcement learning, in the forms that TRL and verl call."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from kgen_guard.core import sources
from kgen_guard.core.errors import UsageError
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool.api import Named, Pool, shared_pool
from kgen_guard.pool.tasks import Judged, Task

Completion = str | Sequence[Mapping[str, Any]]
_log = logging.getLogger("kgen_guard")


class Reward:
    """0 for a kernel that fails, and `1 + speed_weight * min(speedup, max_speedup)` for one that passes.

    Args:
        op: The op of every sample. By default TRL's dataset has a column `op`, and verl's gives it as the
            ground truth: an op's name, a path, "FILE.py:NAME" or a KernelBench problem's source.
        pool: Where, and under which options, kernels are verified. By default a shared pool with the defaults.
        speed_weight: At 0 nothing is timed. Speed pays only after a strict pass on a GPU.
        inconclusive_score: What verl gets where there is no verdict, since it cannot leave a sample out.
    """

    def __init__(
        self,
        op: Named | None = None,
        *,
        pool: Pool | None = None,
        speed_weight: float = 0.5,
        max_speedup: float = 4.0,
        inconclusive_score: float = 0.1,
    ) -> None:
        if not (0 <= speed_weight < math.inf and 0 < max_speedup < math.inf and math.isfinite(inconclusive_score)):
            raise UsageError("speed_weight must be 0 or more, max_speedup above 0, and all three numbers finite")
        self.__name__ = "kgen_guard"  # TRL's label for it in the logs.
        self._op = None if op is None else OpRef.of(op)
        self._pool, self._speed_weight, self._max_speedup = pool, speed_weight, max_speedup
        self._inconclusive_score = inconclusive_score

    def __call__(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        """TRL's form. The completions are verified side by side, and one without a verdict gets None."""
        ops = [None] * len(completions) if self._op else columns.get("op")
        if isinstance(completions, str) or ops is None or isinstance(ops, str) or len(ops) != len(completions):
            raise UsageError("give a list of completions, and either Reward(op) or a column `op` of the same length")
        return [self._score(judged) for judged in self._judge([*map(_text, completions)], ops)]

    def compute_score(
        self, data_source: object, solution_str: str, ground_truth: object, extra_info: object = None, **_: Any
    ) -> dict[str, float]:
        """verl's form. The keys beside `score` become its metrics."""
        (judged,) = self._judge([solution_str], [ground_truth])
        score = self._score(judged)
        return {
            "score": self._inconclusive_score if score is None else score,
            "acc": float(judged is not None and judged.report.passed),
            "inconclusive": float(score is None),
            "speedup": judged.speedup if judged else 0.0,
        }

    def _score(self, judged: Judged | None) -> float | None:
        if judged is None or judged.report.verdict == "inconclusive":
            return None
        return 1 + self._speed_weight * min(judged.speedup, self._max_speedup) if judged.report.passed else 0.0

    def _judge(self, replies: Sequence[str], ops: Sequence[object]) -> list[Judged | None]:
        pool = self._pool or shared_pool()
        settings, timed = pool._with(fail_fast=True, explain=False), self._speed_weight > 0
        wanted = [
            Task(_source(reply), self._op or OpRef.of(op), settings, is_reply=True, timed=timed)
            for reply, op in zip(replies, ops, strict=True)
        ]
        futures = {task: pool._judge(task) for task in dict.fromkeys(wanted)}
        try:
            results = {task: _result(future) for task, future in futures.items()}
        finally:
            for future in futures.values():
                future.cancel()
        return [results[task] for task in wanted]


def _result(future: Future[Judged]) -> Judged | None:
    """One unusable problem in a dataset must not end the training run."""
    try:
        judged = future.result()
    except UsageError as error:
        _log.warning("A kernel got no verdict: %s", error)
        return None
    if judged.report.verdict == "inconclusive":
        _log.warning("A kernel got no verdict: %s", judged.report.reason)
    return judged


def _source(reply: str) -> str:
    """A reply over the limit is judged as an empty one, which fails."""
    return sources.checked(reply, "reply") if len(reply) <= sources.MAX_SOURCE_BYTES else ""


def _text(completion: object) -> str:
    """Of a conversation, only the model's last words count."""
    if isinstance(completion, str):
        return completion
    if not isinstance(completion, Sequence) or not all(isinstance(message, Mapping) for message in completion):
        raise UsageError(f"a completion is a string or a list of messages, not this {type(completion).__name__}")
    said = [message.get("content") for message in completion if message.get("role", "assistant") == "assistant"]
    content = (said[-1] if said else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
