"""Reads a comparison's folder, finished or not. Imports no torch."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from kgen_guard.core.errors import UsageError
from kgen_guard.core.run_folder import RunFolder
from kgen_guard.evals.compare.attempts import Attempt
from kgen_guard.evals.compare.records import COUNTED, Arm, CompareJob, ComparePlan, CompareSummary, CompareTask
from kgen_guard.evals.compare.scoring import score
from kgen_guard.loop.records import stored_rounds


class Comparison:
    """A stored comparison. The summary is computed from the rounds, so it always agrees with the attempts."""

    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)
        job, plan = self.folder.read("job.json", CompareJob), self.folder.read("plan.json", ComparePlan)
        if job is None or plan is None:
            raise UsageError(f"{path} holds no comparison")
        self.job, self.plan = job, plan

    def attempt(self, arm: Arm, task: CompareTask, sample: int) -> Attempt:
        folder = RunFolder(self.folder.path / "attempts" / arm.folder / task.folder / f"sample-{sample:03}")
        rounds = list(islice(stored_rounds(folder), self.plan.rounds))
        return Attempt(arm, task, sample, folder, rounds, self.plan.rounds)

    def attempts(self, arm: Arm | None = None) -> Iterator[Attempt]:
        """Yield every planned attempt, or one arm's. Those not yet begun have no rounds."""
        for each in [arm] if arm else self.job.entrants:
            for task in self.job.tasks:
                for sample in range(1, self.plan.samples + 1):
                    yield self.attempt(each, task, sample)

    def summary(self) -> CompareSummary:
        """Compute what `summary.json` holds once a run has ended."""
        timed = self.job.hardware != "emulated"
        scores = [score(arm, self.attempts(arm), self.plan, timed) for arm in self.job.entrants]
        return CompareSummary(
            folder=str(self.folder.path),
            hardware=self.job.hardware,
            tasks=[task.name for task in self.job.tasks],
            left_out=self.plan.left_out,
            samples=self.plan.samples,
            rounds=self.plan.rounds,
            complete=not any(count for each in scores for way, count in each.outcomes.items() if way not in COUNTED),
            scores=scores,
        )
