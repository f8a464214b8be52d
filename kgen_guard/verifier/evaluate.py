"""`evaluate`: verify a candidate, time it if asked, and merge the two. Every entry point goes through it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, TypeVar

from kgen_guard.core import problem_code
from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import Probe, Progress, Report, Timing
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.ops.loaders import OpRef, resolve_op

if TYPE_CHECKING:
    from kgen_guard.ops.base import Op

T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    """One candidate to evaluate. It can be sent to another process if `op` is an `OpRef`."""

    candidate: Candidate
    op: Op | OpRef
    settings: Settings
    report: Report | None = None
    """The candidate's report, if it is verified already and only needs timing."""
    replay: tuple[str, Probe] | None = None
    """A gate and a probe to run in place of all the checks."""
    small_first: bool = False
    """Whether one small probe goes first. If it shows the kernel wrong on the task, even the loose check is spared."""
    trials: int = 30
    """How many calls are timed."""
    compiled_baseline: bool = False
    """Whether a module is timed against its reference under `torch.compile`."""
    profiled: bool = False
    """Whether a timed candidate is also profiled, for `Timing.profile`."""
    all_baselines: bool = False
    """Whether the reference is timed too, eager and compiled, for `Timing.other_baselines`."""
    against: Candidate | None = None
    """A kernel to time against, in place of the op's baseline. Its outputs are not checked."""


@dataclass(frozen=True)
class Evaluation:
    candidate: Candidate
    """The code that the report is about, without any prose or Markdown that came with it."""
    report: Report


class Runner(Protocol):
    """Where the steps of an evaluation run: in this process, or in one of a pool's."""

    @property
    def shares_device(self) -> bool:
        """Whether other tasks may be using the same GPU."""

    def run(self, step: Callable[[Task, Progress], T], task: Task, alone: bool) -> T:
        """Return `step(task, progress)`. With `alone`, no other task uses the GPU meanwhile."""


@dataclass(frozen=True)
class InProcess:
    progress: Progress | None = None
    shares_device: bool = False

    def run(self, step: Callable[[Task, Progress], T], task: Task, alone: bool) -> T:
        return step(task, self.progress or (lambda *_: None))


def evaluate(task: Task, runner: Runner | None = None) -> Evaluation:
    """Verify the task's candidate and, if `settings.timed`, time one that passes.

    Raises UsageError if the op is unusable, and VerifierError if the runner is lost before there is a report.
    """
    runner, settings = runner or InProcess(), task.settings
    task = replace(task, candidate=task.candidate.owning(settings.own_packages))
    if task.report is None:
        verified = runner.run(_verify, task, alone=False)
        if runner.shares_device and _may_depend_on_neighbours(verified.report):
            verified = runner.run(_verify, task, alone=True)
    else:
        verified = Evaluation(task.candidate, task.report)
    report = verified.report
    if not (settings.timed and report.passed):
        return verified
    try:
        if settings.checks == "loose" and task.report is None:
            raise VerifierError("only a strict pass is timed")
        if settings.emulated:
            raise VerifierError("timing needs a GPU")
        timing = runner.run(_time, replace(task, candidate=verified.candidate, report=report), alone=True)
        report = report.with_timing(timing)
    except VerifierError as error:
        report = report.model_copy(update={"untimed": one_line(str(error), 600)})
    return Evaluation(verified.candidate, report)


def _may_depend_on_neighbours(report: Report) -> bool:
    """Return whether the verdict might be another with the GPU to itself."""
    is_wrong_anyway = report.task is not None and report.task.verdict == "fail"
    return report.reason_code in ("out_of_memory", "machine_fault") or (report.crowded and not is_wrong_anyway)


# The two steps import torch, which a process that only hands tasks to a pool does not need.


def _verify(task: Task, progress: Progress) -> Evaluation:
    from kgen_guard.verifier.report import run_checks

    with problem_code.limited(task.settings.timeout):
        op = resolve_op(task.op)
        candidate = task.candidate.extracted(op.signature.entry_names)
        return Evaluation(candidate, run_checks(candidate, op, task.settings, progress, task.replay, task.small_first))


def _time(task: Task, progress: Progress) -> Timing:
    from kgen_guard.verifier.timing import time_against_baseline, with_other_baselines

    progress("timing", 0, 1)
    with problem_code.limited(task.settings.timeout):
        op = resolve_op(task.op)
        against = task.against and task.against.owning(task.settings.own_packages).extracted(op.signature.entry_names)
        timing = time_against_baseline(
            task.candidate, op, task.settings, task.trials, task.compiled_baseline, task.profiled, against
        )
        return with_other_baselines(timing, op, task.settings) if task.all_baselines else timing
