"""The scheduler's decisions, with functions in place of its processes."""

import threading
from concurrent.futures import CancelledError, wait
from contextlib import closing

import pytest

from kgen_guard import UsageError
from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.settings import Settings
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool.device_lock import DeviceLock
from kgen_guard.pool.placement import local_devices
from kgen_guard.pool.process import ProcessLost
from kgen_guard.pool.scheduler import Scheduler
from kgen_guard.verifier.evaluate import Task
from support.example_runner import eventually
from support.fake_pool import GPU, fake_scheduler, fake_slots, timing
from support.made_reports import finding, report

PASSED, FAILED = report(), report(finding())
NO_ROOM = report(verdict="inconclusive", reason="no room", reason_code="out_of_memory")


def task(source="", settings=None, **changes):
    return Task(Candidate(source), OpRef.of("softmax"), (settings or Settings()).model_copy(update=changes))


def test_lost_work_is_done_again_but_not_for_ever():
    tried = []

    def answer(call, alone):
        tried.append(source := call.task.candidate.source)
        if source == "deadly" or tried.count(source) == 1:
            raise ProcessLost("lost")
        return PASSED

    slots = fake_slots(answer, jobs=3, retries=2)
    slots[0].process.start = lambda: threading.Event().wait(0.01)  # It never gets a node.
    with closing(Scheduler(Settings(), slots, warm=True)) as scheduler:
        found = dict(scheduler.results((name, task(name)) for name in ["a", "deadly", "b", "c"]))
    assert str(found.pop("deadly")) == "lost" and found == dict.fromkeys("abc", PASSED)
    assert sorted(tried) == ["a", "a", "b", "b", "c", "c", "deadly", "deadly", "deadly"]


def test_a_node_that_died_while_idle_costs_a_job_no_try():
    slots, alive = fake_slots(lambda *_: PASSED), threading.Event()
    alive.set()
    slots[0].process.start, slots[0].process.answer = lambda: alive.wait(0.01), None
    with closing(Scheduler(Settings(), slots)) as scheduler:
        alive.clear()
        assert scheduler.evaluate(task()).result(60) == PASSED


@pytest.mark.parametrize("fault", [VerifierError, UsageError])
def test_a_slot_that_cannot_start_ends_the_run(fault):
    def start():
        raise fault("no such package")

    (slot,) = fake_slots(None, jobs=1)
    slot.process.start = start
    with closing(Scheduler(Settings(), [slot], warm=True)) as scheduler, pytest.raises(fault, match="no such package"):
        list(scheduler.results([("a", task())]))


def test_closing_stops_busy_processes_and_cancels_their_work():
    begun = threading.Event()

    def answer(call, alone):
        begun.set()
        eventually(process.check)

    with fake_scheduler(answer, jobs=1) as scheduler:
        process = scheduler.slots[0].process
        futures = [scheduler.evaluate(task()) for _ in range(2)]
        begun.wait(60)
    assert process.stops == 1 and not wait(futures, 60).not_done and all(future.cancelled() for future in futures)


def test_tasks_are_read_only_a_little_ahead():
    read = []
    with fake_scheduler(lambda *_: PASSED) as scheduler:
        results = scheduler.results((read.append(n) or n, task()) for n in range(100))
        first, _ = next(results)
        assert len(read) == 4
        assert sorted([first, *(key for key, _ in results)]) == list(range(100))


@pytest.mark.parametrize(
    ("checks", "answers", "alone", "verdict", "speedup"),
    [
        ("strict", [PASSED, timing(2)], [False, True], "pass", 2),
        ("strict", [PASSED, ProcessLost("lost")], [False, True], "pass", 0),
        ("strict", [PASSED, timing(9, "wrong when timed", [finding("integrity")])], [False, True], "fail", 0),
        ("strict", [FAILED], [False], "fail", 0),
        ("loose", [PASSED], [False], "pass", 0),
        ("strict", [NO_ROOM, FAILED], [False, True], "fail", 0),
    ],
)
def test_timing_and_a_second_try_for_room_take_the_whole_gpu(checks, answers, alone, verdict, speedup):
    seen = []

    def answer(call, is_alone):
        seen.append(is_alone)
        if isinstance(result := answers[len(seen) - 1], Exception):
            raise result
        return result

    with fake_scheduler(answer, GPU) as scheduler:
        result = scheduler.evaluate(task("", GPU, checks=checks, timed=True)).result(60)
    assert (seen, result.verdict, result.speedup) == (alone, verdict, speedup)


def test_contexts_are_opened_ahead_but_never_beside_a_step_that_needs_the_whole_gpu():
    both, calls = threading.Barrier(2), []

    def answer(call, alone):
        calls.append((call.open_ahead, alone, [slot.process.stops for slot in scheduler.slots]))
        if call.task.candidate.source == "pair":
            both.wait(60)
        if call.task.report:
            return timing(2)
        return NO_ROOM if call.task.candidate.source == "large" and not alone else PASSED

    def run(*tasks):
        calls.clear()
        assert all(result.passed for _, result in scheduler.results(enumerate(tasks)))
        return calls

    with fake_scheduler(answer, GPU) as scheduler:
        assert run(*[task("pair", GPU)] * 2) == [(True, False, [0, 0])] * 2
        assert run(task("large", GPU)) == [(True, False, [0, 0]), (False, True, [1, 1])]
        assert run(*[task("pair", GPU)] * 2) == [(True, False, [1, 1])] * 2
        assert run(task("", GPU, timed=True)) == [(False, False, [1, 1]), (False, True, [2, 2])]
        # Once a GPU is used for timing, nothing is opened ahead on it, and so nothing has to be stopped.
        assert run(task("", GPU)) == [(False, False, [2, 2])]
        assert run(task("", GPU, timed=True))[-1] == (False, True, [2, 2])
    with fake_scheduler(answer) as scheduler:
        assert run(task()) == [(False, False, [0, 0])]


def test_timings_wait_for_those_before_them_stand_together_and_hold_back_those_after():
    lock, inside, leave = DeviceLock(), set(), {name: threading.Event() for name in "abTcUd"}

    def use(name):
        with lock.take(name.isupper(), lambda: None):
            inside.add(name)
            leave[name].wait()
            inside.remove(name)

    for count, name in enumerate(leave, 1):
        threading.Thread(target=use, args=(name,), daemon=True).start()
        eventually(lambda count=count: len(lock._queue) == count, 60)

    def give_up():
        raise CancelledError

    with pytest.raises(CancelledError), lock.take(False, give_up):
        pytest.fail("it got in before the timing")
    for name, expected in zip("abTUcd", ["ab", "b", "T", "U", "cd", "d"], strict=True):
        eventually(lambda expected=expected: inside == set(expected), 60)
        leave[name].set()
    eventually(lambda: not lock._queue, 60)


def test_jobs_are_spread_over_the_gpus_of_one_model(monkeypatch):
    names = {"cuda:0": GPU.hardware, "cuda:1": "Another", "cuda:2": GPU.hardware}
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setattr("torch.cuda.get_device_name", names.get)
    assert local_devices(GPU, "auto", 3) == ["cuda:0", "cuda:2", "cuda:0"]
    assert local_devices(GPU, "cuda:0", 2) == ["cuda:0"] * 2
