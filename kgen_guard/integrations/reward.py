"""A reward for reinforcement learning, in the forms that TRL and verl call."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kgen_guard.core import sources
from kgen_guard.core.candidate import Candidate
from kgen_guard.core.debug import log
from kgen_guard.core.errors import UsageError
from kgen_guard.core.extract import closes_unopened_reasoning, opens_reasoning
from kgen_guard.core.records import Report
from kgen_guard.integrations.remote import RemoteVerifier
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool.api import Named, Pool, shared_pool
from kgen_guard.verifier.evaluate import Evaluation

Completion = str | Sequence[Mapping[str, Any]]
_Sample = tuple[Candidate, OpRef]
_Result = Report | UsageError
"""A sample's report, or why its problem is unusable. One such problem must not end a training run."""

_MOST_REQUESTS = 64
_EMULATED = (
    "Speed earns no reward, because kernels are emulated on a CPU. Trainers often hide the GPUs from reward "
    "functions: give Reward a `remote` server that has one, or speed_weight=0 if speed does not matter."
)
_UNOPENED_REASONING = (
    "A reply closes reasoning that it did not open. If the chat template opens it, give Reward "
    "starts_in_reasoning=True, or a draft in a reply that was cut off is scored as its answer."
)


class Reward:
    """Gives 0 for a kernel that fails, and `1 + speed_weight * min(speedup, max_speedup)` for one that passes.

    A kernel that gets no verdict by its own doing scores as a failure.

    Args:
        op: The op of every sample. By default TRL's dataset has a column `op`, and verl's gives it as the
            ground truth: an op's name, a path, "FILE.py:NAME" or a KernelBench problem's source.
        pool: Where, and under which options, kernels are verified. By default a shared pool with the defaults.
        remote: The URL of a `kgen-guard serve` to verify on, in place of a pool.
        speed_weight: At 0 nothing is timed. Speed pays only after a strict pass on a GPU.
        inconclusive_score: What verl gets where the machine or the problem prevents a verdict, since it cannot
            leave a sample out.
        task_score: The partial reward, from 0 to 1, for a kernel that passes the task check but not the strict one.
        min_own_share: A kernel that does less than this share of the reference's work itself gets 0.
        starts_in_reasoning: Whether the chat template opens the model's reasoning, so that a reply which never
            closes it has no answer. By default that is read off TRL's prompts, where those are text.
    """

    def __init__(
        self,
        op: Named | None = None,
        *,
        pool: Pool | None = None,
        remote: str | None = None,
        speed_weight: float = 0.5,
        max_speedup: float = 4.0,
        inconclusive_score: float = 0.1,
        task_score: float = 0.0,
        min_own_share: float = 0.0,
        starts_in_reasoning: bool | None = None,
    ) -> None:
        if not (0 <= speed_weight < math.inf and 0 < max_speedup < math.inf and math.isfinite(inconclusive_score)):
            raise UsageError("speed_weight must be 0 or more, max_speedup above 0, and all three numbers finite")
        for name, value in (("task_score", task_score), ("min_own_share", min_own_share)):
            if not 0 <= value <= 1:
                raise UsageError(f"{name} must lie between 0 and 1, not {value}")
        if pool is not None and remote is not None:
            raise UsageError("give either a pool or a remote server, and not both")
        self.__name__ = "kgen_guard"  # TRL's label for it in the logs.
        self._op = None if op is None else OpRef.of(op)
        self._pool, self._remote = pool, None if remote is None else RemoteVerifier(remote)
        self._speed_weight, self._max_speedup = speed_weight, max_speedup
        self._inconclusive_score, self._task_score = inconclusive_score, task_score
        self._min_own_share, self._starts_in_reasoning = min_own_share, starts_in_reasoning
        self._warnings: set[str] = set()

    def __call__(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        """Score completions side by side, as TRL asks. Where the machine or the problem prevents a verdict: None."""
        ops = [None] * len(completions) if self._op else columns.get("op")
        if isinstance(completions, str) or ops is None or isinstance(ops, str) or len(ops) != len(completions):
            raise UsageError("give a list of completions, and either Reward(op) or a column `op` of the same length")
        prompts = columns.get("prompts", ())
        if not isinstance(prompts, (list, tuple)) or len(prompts) != len(completions):
            prompts = [None] * len(completions)
        candidates = [*map(self._candidate, completions, prompts)]
        return [self._score(result) for result in self._verify(candidates, ops)]

    def compute_score(
        self, data_source: object, solution_str: str, ground_truth: object, extra_info: object = None, **_: Any
    ) -> dict[str, float]:
        """Score one solution, as verl asks. The keys beside `score` become its metrics."""
        (result,) = self._verify([self._candidate(solution_str)], [ground_truth])
        score, report = self._score(result), result if isinstance(result, Report) else None
        return {
            "score": self._inconclusive_score if score is None else score,
            "acc": float(report is not None and report.passed and self._does_enough(report)),
            "inconclusive": float(score is None),
            "speedup": report.speedup if report else 0.0,
        }

    def _candidate(self, completion: Completion, prompt: object = None) -> Candidate:
        """Return a completion as a candidate. One over the size limit counts as empty, and so fails."""
        reply, in_reasoning = _text(completion), self._starts_in_reasoning
        if in_reasoning is None:
            in_reasoning = isinstance(prompt, str) and opens_reasoning(prompt)
            if not in_reasoning and closes_unopened_reasoning(reply):
                self._warn_once(_UNOPENED_REASONING)
        if in_reasoning and not _has_reasoning_apart(completion):
            reply = f"<think>\n{reply}"
        return Candidate(sources.normalised(reply) if len(reply) <= sources.MAX_SOURCE_BYTES else "", is_reply=True)

    def _score(self, result: _Result) -> float | None:
        if isinstance(result, UsageError) or (result.verdict == "inconclusive" and not result.blames_candidate):
            log.warning("A kernel got no verdict: %s", result if isinstance(result, UsageError) else result.reason)
            return None
        if self._speed_weight and result.environment.device == "emulated":
            self._warn_once(_EMULATED)
        if not self._does_enough(result):
            return 0.0
        if result.passed:
            return 1 + self._speed_weight * min(result.speedup, self._max_speedup)
        return self._task_score if result.task and result.task.verdict == "pass" else 0.0

    def _does_enough(self, report: Report) -> bool:
        return (report.integrity.own_share or 0.0) >= self._min_own_share

    def _verify(self, candidates: Sequence[Candidate], ops: Sequence[object]) -> list[_Result]:
        """Return each candidate's result. Equal ones are verified once."""
        samples = [(candidate, self._op or OpRef.of(op)) for candidate, op in zip(candidates, ops, strict=True)]
        distinct = list(dict.fromkeys(samples))
        # Stopping at a fault beyond the task would spare a kernel the fuzz, on which its task verdict rests too.
        options = {"fail_fast": not self._task_score, "explain": False, "timed": self._speed_weight > 0}
        options["small_first"] = options["fail_fast"]  # No score needs the loose verdict.
        if self._remote:
            results = _on_server(self._remote, distinct, options)
        else:
            results = _in_pool(self._pool or shared_pool(), distinct, options)
        by_sample = dict(zip(distinct, results, strict=True))
        return [by_sample[sample] for sample in samples]

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            log.warning(warning)


def _in_pool(pool: Pool, samples: Sequence[_Sample], options: Mapping[str, Any]) -> list[_Result]:
    def result(future: Future[Evaluation]) -> _Result:
        try:
            return future.result().report
        except UsageError as error:
            return error

    futures = [pool.evaluate(*sample, **options) for sample in samples]
    try:
        return [*map(result, futures)]
    finally:
        for future in futures:
            future.cancel()


def _on_server(server: RemoteVerifier, samples: Sequence[_Sample], options: Mapping[str, Any]) -> list[_Result]:
    requests = [(candidate, server.fields_for(op)) for candidate, op in samples]
    threads = ThreadPoolExecutor(_MOST_REQUESTS)
    try:
        return list(threads.map(lambda request: server.verify(*request, **options), requests))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _has_reasoning_apart(completion: Completion) -> bool:
    """Return whether the trainer has already moved the reasoning out of the model's last message."""
    said = [] if isinstance(completion, str) else _from_the_model(completion)
    return bool(said) and any(said[-1].get(key) is not None for key in ("reasoning_content", "reasoning", "thinking"))


def _from_the_model(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [message for message in messages if message.get("role", "assistant") == "assistant"]


def _text(completion: object) -> str:
    """Return a completion's text. Of a conversation, that is the model's last message."""
    if isinstance(completion, str):
        return completion
    if not isinstance(completion, Sequence) or not all(isinstance(message, Mapping) for message in completion):
        raise UsageError(f"a completion is a string or a list of messages, not this {type(completion).__name__}")
    said = [message.get("content") for message in _from_the_model(completion)]
    if not said or not said[-1]:
        return ""
    return said[-1] if isinstance(said[-1], str) else "".join(part.get("text") or "" for part in said[-1])
