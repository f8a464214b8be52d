"""The real scheduler, with functions in place of its processes."""

from contextlib import closing

from kgen_guard.core.records import Probe, Report, Timing
from kgen_guard.core.settings import Settings
from kgen_guard.pool.device_lock import DeviceLock
from kgen_guard.pool.scheduler import Scheduler, Slot
from kgen_guard.verifier.evaluate import Evaluation

GPU = Settings(device="cuda:0", hardware="Made-up GPU")


class FakeProcess:
    """`answer(call, alone)` returns a report or a timing. A call whose task has a report is a timing."""

    def __init__(self, answer, lock, start=lambda: True):
        self.answer, self.lock, self.start, self.stops = answer, lock, start, 0

    def run(self, call, check, progress=None):
        self.check = check
        result = self.answer(call, self.lock._queue[0][1])
        return Evaluation(call.task.candidate, result) if isinstance(result, Report) else result

    def stop(self):
        self.stops += 1

    close = stop


def fake_slots(answer, jobs=2, device="cpu", retries=0):
    lock = DeviceLock()
    return [Slot(FakeProcess(answer, lock), device, lock, jobs > 1, retries) for _ in range(jobs)]


def fake_scheduler(answer, settings=None, **options):
    settings = settings or Settings()
    return closing(Scheduler(settings, fake_slots(answer, device=settings.device, **options)))


def timing(speedup, suspect=None, findings=()):
    times = {"baseline": "torch", "candidate_ms": 1, "baseline_ms": speedup}
    return Timing(device="made", probe=Probe(sizes={"N": 1}), suspect=suspect, findings=list(findings), **times)
