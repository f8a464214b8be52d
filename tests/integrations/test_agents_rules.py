"""What is timed, what speed pays, and what an inconclusive verdict counts as. The reports are made, not measured."""

import threading
from concurrent.futures import CancelledError, Future
from unittest import SkipTest

import pytest

from kgen_guard import Pool, Reward, assert_verified
from kgen_guard.core.errors import OUT_OF_MEMORY, VerifierError
from kgen_guard.core.feedback import feedback
from kgen_guard.core.records import Probe, Timing
from kgen_guard.core.settings import Settings
from kgen_guard.integrations import testing, tools
from kgen_guard.integrations.server import kernelgym
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool import tasks
from kgen_guard.pool.device_lock import DeviceLock, lock_for
from kgen_guard.pool.process import OUT_OF_TIME
from kgen_guard.pool.scheduler import Job, Slot
from kgen_guard.pool.tasks import Judged, Task
from support.example_runner import eventually
from support.made_reports import finding, report

PASSED, FAILED = report(), report(finding(line=1))
UNSURE = report(verdict="inconclusive", reason="no idea")


def timing(speedup, suspect=None, findings=()):
    probe = Probe(sizes={"N": 1})
    times = {"baseline": "torch", "candidate_ms": 1, "baseline_ms": speedup}
    return Timing(device="made", probe=probe, suspect=suspect, findings=list(findings), **times)


def test_a_report_gives_its_own_feedback():
    assert FAILED.feedback("y = x") == feedback(FAILED, "y = x")
    assert "Line 1: y = x" in FAILED.feedback("y = x")
    assert len(FAILED.feedback(budget=50)) == 50


@pytest.mark.parametrize(
    ("verdict", "time", "score", "speedup"),
    [
        (PASSED, None, 1, 0),
        (PASSED, timing(0.5), 1.25, 0.5),
        (PASSED, timing(100), 3, 100),
        (PASSED, timing(100, "faster than the memory"), 1, 0),
        (report(checks="loose"), timing(2), 1, 0),
        (FAILED, timing(2), 0, 0),
        (UNSURE, timing(2), None, None),
    ],
)
def test_speed_pays_only_after_a_strict_pass_with_a_believable_time(verdict, time, score, speedup, monkeypatch):
    judged, done, pool = Judged("", verdict, time), Future(), Pool(1, device="cpu")
    done.set_result(judged)
    monkeypatch.setattr(pool, "_judge", lambda task: done)
    assert Reward("softmax", pool=pool)(completions=["kernel"]) == [score]
    assert kernelgym.answer("id", judged)["speedup"] == speedup


def test_a_model_is_not_told_a_suspect_speedup():
    assert "a speedup of 2." in tools._tell(Judged("", PASSED, timing(2)))
    assert "speedup" not in tools._tell(Judged("", PASSED, timing(2, "too fast")))


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        (PASSED, ("completed", True, True, False, None)),
        (FAILED, ("completed", True, False, False, "CORRECTNESS_ERROR")),
        (report(finding("integrity", "decoy_kernel")), ("completed", True, False, True, "CORRECTNESS_ERROR")),
        (report(finding(kind="crash")), ("completed", True, False, False, "RUNTIME_ERROR")),
        (UNSURE, ("failed", None, None, None, "SYSTEM_ERROR")),
        (report(verdict="inconclusive", reason=OUT_OF_TIME), ("timeout", None, None, None, "TIMEOUT_ERROR")),
    ],
)
def test_kernelgyms_fields(verdict, expected):
    answer = kernelgym.answer("id", Judged("", verdict))
    assert tuple(answer[key] for key in ("status", "compiled", "correctness", "decoy_kernel", "error_code")) == expected


def test_the_assertion_neither_passes_nor_blames_an_inconclusive_kernel(monkeypatch):
    monkeypatch.setattr(testing, "verify", lambda *_, **__: UNSURE)
    with pytest.raises(RuntimeError, match="no idea"):
        assert_verified("\n", "softmax")
    with pytest.raises(SkipTest, match="no idea"):
        assert_verified("\n", "softmax", skip_inconclusive=True)


class ScriptedJudge:
    """Gives its answers in turn, and notes whether it had the GPU to itself for each."""

    alive = True

    def __init__(self, answers):
        self.answers, self.alone = list(answers), []

    def run(self, call, **_):
        self.alone.append(lock_for("cuda:7")._line[0][1])
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer if isinstance(answer, Timing) else Judged("", answer)


@pytest.mark.parametrize(
    ("checks", "answers", "alone", "verdict", "speedup"),
    [
        ("strict", [PASSED, timing(2)], [False, True], "pass", 2),
        ("strict", [PASSED, VerifierError("lost")], [False, True], "pass", 0),
        ("strict", [PASSED, timing(9, "wrong when timed", [finding("integrity")])], [False, True], "fail", 0),
        ("strict", [FAILED], [False], "fail", 0),
        ("loose", [PASSED], [False], "pass", 0),
        ("strict", [report(verdict="inconclusive", reason=OUT_OF_MEMORY), FAILED], [False, True], "fail", 0),
    ],
)
def test_timing_and_a_second_try_for_room_take_the_whole_gpu(checks, answers, alone, verdict, speedup):
    slot = Slot("cuda:7", shares_device=True, judge=ScriptedJudge(answers), job=Job(print))
    judged = tasks.carry_out(slot, Task("", OpRef.of("softmax"), Settings(checks=checks), timed=True), "made")
    assert (slot.judge.alone, judged.report.verdict, judged.speedup) == (alone, verdict, speedup)


def test_a_timing_waits_for_those_before_it_and_holds_back_those_after():
    turns, inside, leave = DeviceLock(), set(), {name: threading.Event() for name in "abTcd"}

    def use(name):
        with turns.take(name.isupper(), lambda: None):
            inside.add(name)
            leave[name].wait()
            inside.remove(name)

    for count, name in enumerate(leave, 1):
        threading.Thread(target=use, args=(name,), daemon=True).start()
        eventually(lambda count=count: len(turns._line) == count, 60)

    def give_up():
        raise CancelledError

    with pytest.raises(CancelledError), turns.take(False, give_up):
        pytest.fail("it got in before the timing")
    for name, expected in zip(leave, ["ab", "b", "T", "cd", "d"], strict=True):
        eventually(lambda expected=expected: inside == set(expected), 60)
        leave[name].set()
    eventually(lambda: not turns._line, 60)
