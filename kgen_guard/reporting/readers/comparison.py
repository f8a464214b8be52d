"""Read a comparison's folder. Its figures are those that `compare` itself computes."""

from pathlib import Path

from kgen_guard.core.run_folder import RunFolder
from kgen_guard.evals.compare import attempts as compared
from kgen_guard.evals.compare.records import Arm, CompareTask, Score
from kgen_guard.evals.compare.store import Comparison
from kgen_guard.loop.records import model_label
from kgen_guard.reporting.readers.builder import StudyBuilder
from kgen_guard.reporting.records import Attempt, Rates, Study, Tally
from kgen_guard.reporting.wording import count


class _Snapshot(Comparison):
    """Reads each attempt once, so that the scores and the matrix agree while the run goes on."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._read: dict[tuple[str, str, int], compared.Attempt] = {}

    def attempt(self, arm: Arm, task: CompareTask, sample: int) -> compared.Attempt:
        if (key := (arm.label, task.name, sample)) not in self._read:
            self._read[key] = super().attempt(arm, task, sample)
        return self._read[key]


def read_comparison(folder: RunFolder) -> Study:
    comparison, builder = _Snapshot(folder.path), StudyBuilder()
    summary, plan, attempts = comparison.summary(), comparison.plan, []
    for each in comparison.attempts():
        entries = builder.entries(each.folder, each.rounds, unfinished=each.outcome == "unfinished")
        attempts.append(
            Attempt(
                name=f"{each.task.name} #{each.sample}",
                model=model_label(each.arm.label, each.arm.scripted),
                scripted=each.arm.scripted,
                outcome=each.outcome,
                deciding=each.final.number - 1 if each.counted and each.final else len(entries) - 1,
                entries=entries,
            )
        )
    unfinished = sum(attempt.outcome == "unfinished" for attempt in attempts)
    notices = [f"Left out as unusable: {count(len(plan.left_out), 'problem')}. See Method."] if plan.left_out else []
    if unfinished:
        notices.append(
            f"The comparison has not ended: {unfinished:,} of {len(attempts):,} attempts are unfinished and enter no "
            "rate. Attempts that pass end sooner, so the rates so far may be too high."
        )
    return builder.study(
        folder,
        comparison.job,
        kind="compare",
        tasks=summary.tasks,
        finished=not unfinished,
        notices=notices,
        tallies=[_tally_of(score, min(plan.k, default=1)) for score in summary.scores],
        plan=plan,
        scores=summary.scores,
        attempts=attempts,
    )


def _tally_of(score: Score, k: int) -> Tally:
    rates = next((Rates(**dict(at)) for at in score.pass_at_k if at.k == k), None)
    shared = score.model_dump(include=set(Tally.model_fields))
    return Tally(**{**shared, "label": model_label(score.label, score.scripted), "rates": rates})
