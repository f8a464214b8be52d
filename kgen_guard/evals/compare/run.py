"""A comparison from start to summary."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import Timing
from kgen_guard.core.run_folder import RunFolder, default_path, open_folder
from kgen_guard.core.text import one_line
from kgen_guard.evals.compare.attempts import Attempt
from kgen_guard.evals.compare.experiment import Assignment, Author, Experiment
from kgen_guard.evals.compare.pooled_loop import PooledLoop, Verdicts
from kgen_guard.evals.compare.records import Arm, CompareSummary
from kgen_guard.evals.compare.store import Comparison
from kgen_guard.evals.compare.throttle import Budget, Throttle, Withheld
from kgen_guard.loop.engine import settled_rounds
from kgen_guard.loop.limits import Limits
from kgen_guard.loop.records import Round
from kgen_guard.loop.watcher import Watcher
from kgen_guard.pool.judges.pool import JudgePool
from kgen_guard.pool.judges.site import Site
from kgen_guard.pool.judges.work import Unjudged, Work, crowded_out
from kgen_guard.providers import Reply


class Observer:
    """Is told of each step, and does nothing. `note` may be called from any thread."""

    def started(self, folder: Path, attempts: int, stored: int) -> None: ...

    def finished(self, attempt: Attempt) -> None: ...

    def note(self, message: str) -> None: ...


@dataclass(frozen=True)
class _Turn:
    """An attempt that is to be played."""

    author: Author
    arm: Arm
    assignment: Assignment
    sample: int
    throttle: Throttle


def compare(
    experiment: Experiment, site: Site, out: Path | None = None, observer: Observer | None = None
) -> CompareSummary:
    job = experiment.job(site.settings)
    with open_folder(out or default_path("compare", job), job) as folder:
        folder.file("summary.json").unlink(missing_ok=True)
        folder.write("plan.json", experiment.plan())
        comparison = Comparison(folder.path)
        _Run(experiment, site, comparison, observer or Observer()).finish()
        summary = comparison.summary()
        folder.write("summary.json", summary)
    return summary


class _Run:
    def __init__(self, experiment: Experiment, site: Site, comparison: Comparison, observer: Observer) -> None:
        self.experiment, self.site, self.comparison, self.observer = experiment, site, comparison, observer
        spec = experiment.spec
        self.budget = Budget(spec.concurrency, spec.token_limit, self._tokens_spent() if spec.token_limit else 0)
        throttles = [Throttle(self.budget, each.spec.requests_per_minute, observer.note) for each in experiment.authors]
        # Models take turns, so that a run that is cut short has got equally far with each.
        self.turns = [
            _Turn(author, arm, assignment, sample, throttle)
            for sample in range(1, spec.samples + 1)
            for assignment in experiment.assignments
            for author, throttle in zip(experiment.authors, throttles, strict=True)
            for arm in author.entrants
        ]

    def finish(self) -> None:
        open_turns = [turn for turn in self.turns if not self._attempt(turn).counted]
        self.observer.started(self.comparison.folder.path, len(self.turns), len(self.turns) - len(open_turns))
        try:
            with JudgePool(self.site) as judges:
                again = self._play_all(open_turns, judges, shared=len(self.site.shared) > len(self.site.alone))
            with JudgePool(self.site, alone=True) as judges:
                self._play_all(again, judges, shared=False)
                if not self.site.settings.emulated:
                    self._time_all(judges)
        finally:
            self.budget.closed.set()
        if self.budget.exhausted:
            self.observer.note("The tokens are used up. Raise --token-limit to send more requests.")

    def _attempt(self, turn: _Turn) -> Attempt:
        return self.comparison.attempt(turn.arm, turn.assignment.task, turn.sample)

    def _tokens_spent(self) -> int:
        files = self.comparison.folder.path.glob("attempts/*/*/*/round-*/reply.json")
        replies = (RunFolder(file.parent).read(file.name, Reply) for file in files)
        return sum(reply.input_tokens + reply.output_tokens for reply in replies if reply)

    def _play_all(self, turns: Sequence[_Turn], judges: JudgePool, shared: bool) -> list[_Turn]:
        """Returns the turns that found no room on a shared GPU."""
        waiting, verdicts = iter(turns), Verdicts(judges)
        ended: queue.SimpleQueue[_Turn | BaseException] = queue.SimpleQueue()

        def play() -> None:
            try:
                for turn in waiting:
                    with suppress(Withheld):
                        self._play(turn, verdicts)
                    ended.put(turn)
            except BaseException as error:
                ended.put(error)

        # Enough to keep every request and every judge busy. They are daemons, so Ctrl-C waits for no reply.
        for _ in range(min(len(turns), self.experiment.spec.concurrency + 2 * len(self.site.shared))):
            threading.Thread(target=play, daemon=True).start()
        again = []
        for _ in turns:
            if isinstance(turn := ended.get(), BaseException):
                raise turn
            attempt = self._attempt(turn)
            if shared and attempt.outcome == "inconclusive" and crowded_out(attempt.rounds[-1].report):
                again.append(turn)
            else:
                self.observer.finished(attempt)
        return again

    def _play(self, turn: _Turn, verdicts: Verdicts) -> None:
        folder, spec = self._attempt(turn).folder, turn.author.spec
        if turn.throttle.shut and not folder.path.exists():
            return
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make {folder.path}: {error.strerror}") from None
        PooledLoop(
            op=turn.assignment.op,
            model=turn.author.by_task[turn.assignment.task.name],
            settings=self.site.settings,
            limits=Limits(self.experiment.spec.rounds, reply_tokens=spec.reply_tokens),
            prompts=self.experiment.prompts,
            folder=folder,
            watcher=Watcher(),
            feedback=turn.arm.feedback,
            rounds=settled_rounds(folder),
            sample=turn.sample,
            temperature=spec.temperature,
            throttle=turn.throttle,
            verdicts=verdicts,
            work=turn.assignment.work,
        ).run_rounds()

    def _time_all(self, judges: JudgePool) -> None:
        for (attempt, round), result in judges.results(self._untimed()):
            if isinstance(result, Timing):
                attempt.folder.write("timing.json", result, round.number)
                assert round.report is not None
                timed = round.timed(round.report.with_timing(result))
                said = result.suspect or f"{result.speedup:.2f} times the speed of {result.baseline}"
            else:
                assert isinstance(result, Unjudged)
                said = f"not timed: {one_line(result.reason)}"
                timed = round.model_copy(update={"reason": said})
            attempt.folder.write("round.json", timed, round.number)
            self.observer.note(f"{attempt.id}: {said}")

    def _untimed(self) -> Iterator[tuple[tuple[Attempt, Round], Work]]:
        for turn in self.turns:
            attempt = self._attempt(turn)
            if attempt.outcome == "pass" and (final := attempt.final) and final.source and not final.timing:
                yield (attempt, final), replace(turn.assignment.work, kernel=final.source, timed=True)
