"""A reward for reinforcement learning, in the forms that TRL and verl call."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from kgen_guard.core import sources
from kgen_guard.core.candidate import Candidate
from kgen_guard.core.debug import log
from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import Report
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool.api import Named, Pool, shared_pool
from kgen_guard.verifier.evaluate import Evaluation

Completion = str | Sequence[Mapping[str, Any]]


class Reward:
    """Gives 0 for a kernel that fails, and `1 + speed_weight * min(speedup, max_speedup)` for one that passes.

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
        """Score completions, as TRL asks. They are verified side by side, and one without a verdict gets None."""
        ops = [None] * len(completions) if self._op else columns.get("op")
        if isinstance(completions, str) or ops is None or isinstance(ops, str) or len(ops) != len(completions):
            raise UsageError("give a list of completions, and either Reward(op) or a column `op` of the same length")
        return [self._score(report) for report in self._reports([*map(_text, completions)], ops)]

    def compute_score(
        self, data_source: object, solution_str: str, ground_truth: object, extra_info: object = None, **_: Any
    ) -> dict[str, float]:
        """Score one solution, as verl asks. The keys beside `score` become its metrics."""
        (report,) = self._reports([solution_str], [ground_truth])
        score = self._score(report)
        return {
            "score": self._inconclusive_score if score is None else score,
            "acc": float(report is not None and report.passed),
            "inconclusive": float(score is None),
            "speedup": report.speedup if report else 0.0,
        }

    def _score(self, report: Report | None) -> float | None:
        if report is None:
            return None
        return 1 + self._speed_weight * min(report.speedup, self._max_speedup) if report.passed else 0.0

    def _reports(self, replies: Sequence[str], ops: Sequence[object]) -> list[Report | None]:
        """Return each reply's report, or None where there is no verdict. Equal replies are verified once."""
        pool, timed = self._pool or shared_pool(), self._speed_weight > 0
        pairs = [(_candidate(reply), self._op or OpRef.of(op)) for reply, op in zip(replies, ops, strict=True)]
        futures = {
            pair: pool.evaluate(*pair, fail_fast=True, explain=False, timed=timed) for pair in dict.fromkeys(pairs)
        }
        try:
            reports = {pair: _conclusive_report(future) for pair, future in futures.items()}
        finally:
            for future in futures.values():
                future.cancel()
        return [reports[pair] for pair in pairs]


def _conclusive_report(future: Future[Evaluation]) -> Report | None:
    """Wait for a report, and log why if it has no verdict. One unusable problem must not end a training run."""
    try:
        report = future.result().report
        if report.verdict != "inconclusive":
            return report
        reason = report.reason
    except UsageError as error:
        reason = str(error)
    log.warning("A kernel got no verdict: %s", reason)
    return None


def _candidate(reply: str) -> Candidate:
    """Return the reply as a candidate. One over the size limit counts as empty, and so fails."""
    return Candidate(sources.checked(reply, "reply") if len(reply) <= sources.MAX_SOURCE_BYTES else "", is_reply=True)


def _text(completion: object) -> str:
    """Return a completion's text. Of a conversation, that is the model's last message."""
    if isinstance(completion, str):
        return completion
    if not isinstance(completion, Sequence) or not all(isinstance(message, Mapping) for message in completion):
        raise UsageError(f"a completion is a string or a list of messages, not this {type(completion).__name__}")
    said = [message.get("content") for message in completion if message.get("role", "assistant") == "assistant"]
    if not said or not said[-1]:
        return ""
    return said[-1] if isinstance(said[-1], str) else "".join(part.get("text") or "" for part in said[-1])
