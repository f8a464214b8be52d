"""The loop itself: prompt, reply, extract, verify, confirm, time."""

import time
from dataclasses import dataclass, field
from itertools import takewhile

from kgen_guard.core import sources
from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.extract import extract_code
from kgen_guard.core.records import Report
from kgen_guard.core.run_folder import RunFolder
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.loop.limits import Limits
from kgen_guard.loop.prompting import next_prompt
from kgen_guard.loop.records import Feedback, Job, LoopResult, Round, Stop, best_of, stored_rounds, verdict_of
from kgen_guard.loop.watcher import Watcher
from kgen_guard.ops.base import Op
from kgen_guard.prompts import Prompts
from kgen_guard.providers import Model, ProviderError, Reply, Request, ask
from kgen_guard.providers.base import digest
from kgen_guard.verifier.evaluate import InProcess, Task, evaluate


@dataclass
class Loop:
    """Runs rounds in one folder. A subclass may change how it asks, verifies and times."""

    op: Op
    model: Model
    settings: Settings
    limits: Limits
    prompts: Prompts
    folder: RunFolder
    watcher: Watcher
    feedback: Feedback = "strict"
    rounds: list[Round] = field(default_factory=list)
    start: str | None = None
    """The source of a kernel to verify in the first round, in place of asking for one."""

    def run(self, job: Job) -> LoopResult:
        self.rounds = settled_rounds(self.folder)
        self.watcher.opened(job, self.folder.path, self.rounds)
        stop = self.run_rounds()
        best = self._keep_best()
        result = LoopResult(
            verdict=verdict_of(self.rounds),
            stop=stop,
            op=job.op,
            model=job.model,
            scripted=job.scripted,
            folder=str(self.folder.path),
            best_round=best.number if best else None,
            rounds=self.rounds,
        )
        self.folder.write("result.json", result)
        return result

    def run_rounds(self) -> Stop:
        while (stop := self.limits.stop(self.rounds, self.model.replies, self.feedback)) is None:
            self.folder.file("result.json").unlink(missing_ok=True)
            round = self._run_round(len(self.rounds) + 1)
            self.folder.write("round.json", round, round.number)
            self.rounds.append(round)
            self._keep_best()
            self.watcher.finished(round)
        return stop

    def ask(self, request: Request) -> Reply:
        return ask(self.model, request, self.watcher.note)

    def verify(self, candidate: Candidate, seed: int) -> Report:
        task = Task(candidate, self.op, self.settings.model_copy(update={"seed": seed}))
        with self.watcher.verifying() as progress:
            return evaluate(task, InProcess(progress)).report

    def time(self, candidate: Candidate, report: Report) -> Report:
        """Return a passing candidate's report with its timing, if there is a GPU."""
        if self.settings.emulated:
            return report
        timed = self.settings.model_copy(update={"timed": True})
        profiled, is_first = self.limits.speed_rounds > 0, not any(round.timing for round in self.rounds)
        task = Task(candidate, self.op, timed, report, profiled=profiled, all_baselines=profiled and is_first)
        with self.watcher.waiting("Timing"):
            return evaluate(task).report

    def _run_round(self, number: int) -> Round:
        self.watcher.started(number)
        if number == 1 and self.start is not None:
            return self._run_given(self.start)
        try:
            reply = self._reply(number)
        except ProviderError as error:
            return Round(number=number, outcome="provider_error", reason=str(error))
        started = time.monotonic()
        entries = self.op.signature.entry_names
        if reply.finish != "complete":
            round = Round(number=number, outcome=reply.finish)
        elif (source := extract_code(reply.text, entries)) is None:
            round = Round(number=number, outcome="no_code")
        elif "\0" in source or len(source.encode()) > sources.MAX_SOURCE_BYTES:
            round = Round(number=number, outcome="no_code", reason="the reply is too large, or is not text")
        else:
            round = self._evaluate(number, source)
        cost = reply.model_dump(include={"input_tokens", "output_tokens", "tokens_estimated", "cached_tokens"})
        return round.model_copy(update={**cost, "seconds": reply.seconds + time.monotonic() - started})

    def _run_given(self, source: str) -> Round:
        self.watcher.note("Verifying the kernel that was given.")
        started = time.monotonic()
        return self._evaluate(1, source).model_copy(update={"given": True, "seconds": time.monotonic() - started})

    def _reply(self, number: int) -> Reply:
        """Return the round's stored reply, or else ask for one and store it at once."""
        reply = self.folder.read("reply.json", Reply, number)
        if reply is None:
            prompt = next_prompt(self.prompts, self.op, self.settings, self.rounds, self.feedback)
            self.folder.write("prompt.md", prompt.text, number)
            with self.watcher.waiting(f"Asking {self.model.name}"):
                deadline = time.monotonic() + self.limits.seconds_left(self.rounds)
                turn = number - sum(round.given for round in self.rounds)
                request = Request(prompt.text, turn, self.limits.reply_tokens, deadline, shared=prompt.shared)
                reply = self.ask(request)
                self.folder.write("reply.json", reply, number)
        else:
            self.watcher.note("Using the stored reply.")
        self.folder.write("reply.md", reply.text, number)
        return reply

    def _evaluate(self, number: int, source: str) -> Round:
        """Verify a round's kernel, confirm a pass on a seed that the model has not met, and time it."""
        kernel = Candidate(sources.checked(source, "kernel"), str(self.folder.write("kernel.py", source, number)))
        blind = self.feedback != "strict"
        # A repair is first tried on the seed that showed the fault, if the model was told of it.
        seeds = (round.report.seed for round in self.rounds[::-1] if round.report and not blind)
        seed = next(seeds, self.settings.seed)
        fresh_seed = (seed + 1 + int(digest(source)[:7], 16)) % 2**31
        try:
            report = self._verify(kernel, seed, "report.json", number)
            if report.passed:
                self.watcher.note(f"Passed on seed {seed}. Confirming on seed {fresh_seed}.")
                confirmation = self._verify(kernel, fresh_seed, "confirmation.json", number)
                if not confirmation.passed:
                    # Only a strict pass meets a second seed, so that seed's loose verdict would betray it.
                    report = confirmation.model_copy(update={"loose": report.loose}) if blind else confirmation
        except VerifierError as error:
            return Round(number=number, outcome="inconclusive", reason=one_line(str(error)), source=source)
        round = Round(number=number, outcome=report.verdict, reason=report.reason, source=source, report=report)
        if not report.passed:
            return round
        round = round.model_copy(update={"confirmed_on_seed": fresh_seed}).timed(self.time(kernel, report))
        if round.timing:
            self.folder.write("timing.json", round.timing, number)
        return round

    def _verify(self, kernel: Candidate, seed: int, name: str, number: int) -> Report:
        """Verify and store the report, unless an interrupted run has stored this kernel's pass on this seed."""
        stored = self.folder.read(name, Report, number)
        if stored and stored.passed and (stored.candidate_sha256, stored.seed) == (kernel.sha256, seed):
            self.watcher.note(f"Using the stored pass on seed {seed}.")
            return stored
        report = self.verify(kernel, seed)
        self.folder.write(name, report, number)
        return report

    def _keep_best(self) -> Round | None:
        best = best_of(self.rounds)
        if best and best.source:
            self.folder.write("best.py", best.source)
        return best


def settled_rounds(folder: RunFolder) -> list[Round]:
    """Return the stored rounds that a resumed run keeps."""
    return list(takewhile(lambda round: round.settled, stored_rounds(folder)))
