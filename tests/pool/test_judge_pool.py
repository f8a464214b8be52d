import threading

import pytest

from kgen_guard import UsageError
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.settings import Settings
from kgen_guard.pool.judges.pool import JudgePool
from kgen_guard.pool.judges.process import JudgeProcess
from kgen_guard.pool.judges.site import Site
from kgen_guard.pool.judges.work import JudgeLost, Unjudged, Work


class Judge:
    def __init__(self, do=None, ready=lambda: True):
        self.do, self.ready = do, ready
        self.stopped = threading.Event()
        self.stop = self.dismiss = self.stopped.set


def results(seats, kernels, tries=3):
    with JudgePool(Site(Settings(), seats, [], tries)) as pool:
        return sorted((key, result.reason) for key, result in pool.results((k, Work(k)) for k in kernels))


def test_lost_work_is_done_again_but_not_for_ever():
    tried = []

    def do(work):
        tried.append(work.kernel)
        if work.kernel == "deadly" or tried.count(work.kernel) == 1:
            raise JudgeLost("lost")
        return Unjudged("done")

    never_placed = Judge(ready=lambda: threading.Event().wait(0.01))
    found = results([lambda: Judge(do), lambda: Judge(do), lambda: never_placed], ["a", "deadly", "b", "c"])
    assert found == [("a", "done"), ("b", "done"), ("c", "done"), ("deadly", "lost")]
    assert sorted(tried) == ["a", "a", "b", "b", "c", "c", "deadly", "deadly", "deadly"]


@pytest.mark.parametrize(("fault", "raised"), [(JudgeLost, VerifierError), (UsageError, UsageError)])
def test_a_seat_that_cannot_start_ends_the_run(fault, raised):
    def ready():
        raise fault("no such package")

    with pytest.raises(raised, match="no such package"):
        results([lambda: Judge(ready=ready)], ["a"])


def test_leaving_the_pool_stops_busy_judges_and_cancels_their_work():
    begun = threading.Event()

    def do(work):
        begun.set()
        judge.stopped.wait(60)
        raise JudgeLost("killed")

    judge = Judge(do)
    with JudgePool(Site(Settings(), [lambda: judge], [])) as pool:
        futures = [pool.submit(Work(kernel)) for kernel in "ab"]
        begun.wait(60)
    assert judge.stopped.is_set() and all(future.cancelled() for future in futures)


def test_a_judge_that_loses_its_parent_ends_without_a_traceback(capfd):
    judge = JudgeProcess(Settings())
    with judge._start() as process:
        judge._pipe.close()
        assert process.wait(60) == 1
    assert "Traceback" not in capfd.readouterr().err
