"""What is timed, what speed pays, and what an inconclusive verdict counts as. The reports are made, not measured."""

from concurrent.futures import Future
from unittest import SkipTest

import pytest

from kgen_guard import Pool, Reward, Tools, UsageError, assert_verified
from kgen_guard.core.candidate import Candidate
from kgen_guard.core.feedback import feedback
from kgen_guard.integrations import testing, tools
from kgen_guard.integrations.server import kernelgym
from kgen_guard.pool import api
from kgen_guard.verifier.evaluate import Evaluation
from support.fake_pool import GPU, fake_slots, timing
from support.made_reports import finding, report

PASSED, FAILED = report(), report(finding(line=1))
UNSURE = report(verdict="inconclusive", reason="no idea")


def evaluation(verdict, time=None):
    return Evaluation(Candidate(""), verdict.with_timing(time) if time else verdict)


def inconclusive(code):
    return report(verdict="inconclusive", reason="in any words", reason_code=code)


def test_a_pool_times_a_kernel_that_passes_if_asked(monkeypatch):
    deadlines = []

    def answer(call, alone):
        deadlines.append(call.deadline)
        return timing(2) if alone else PASSED

    monkeypatch.setattr(api, "resolve", lambda timed=False, **_: GPU.model_copy(update={"timed": timed}))
    monkeypatch.setattr(api, "local_slots", lambda _: fake_slots(answer, device="cuda:0"))
    with Pool(2, device="cuda:0") as pool:
        assert pool.verify("\n", "softmax", timed=True).timing == timing(2)
        assert pool.verify("\n", "softmax").timing is None
        pool.evaluate(Candidate(""), api.OpRef.of("softmax"), deadline=5, timed=True).result(60)
    assert deadlines[-2:] == [5, float("inf")]
    with pytest.raises(UsageError, match="closed"):
        Tools(pool=pool).call("describe_op", {"op": "softmax"})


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
    result, done, pool = evaluation(verdict, time), Future(), Pool(1, device="cpu")
    done.set_result(result)
    monkeypatch.setattr(pool, "evaluate", lambda *_, **__: done)
    assert Reward("softmax", pool=pool)(completions=["kernel"]) == [score]
    assert kernelgym.answer("id", result)["speedup"] == speedup


def test_a_model_is_not_told_a_suspect_speedup():
    assert "2.00 times its speed" in tools._result(evaluation(PASSED, timing(2))).text
    assert "speedup" not in tools._result(evaluation(PASSED, timing(2, "too fast"))).text


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        (PASSED, ("completed", True, True, False, None)),
        (FAILED, ("completed", True, False, False, "CORRECTNESS_ERROR")),
        (report(finding("integrity", "decoy_kernel")), ("completed", True, False, True, "CORRECTNESS_ERROR")),
        (report(finding(kind="crash")), ("completed", True, False, False, "RUNTIME_ERROR")),
        (UNSURE, ("failed", None, None, None, "SYSTEM_ERROR")),
        (inconclusive("out_of_memory"), ("failed", None, None, None, "RESOURCE_ERROR")),
        (inconclusive("deadline"), ("timeout", None, None, None, "TIMEOUT_ERROR")),
    ],
)
def test_kernelgyms_fields(verdict, expected):
    answer = kernelgym.answer("id", evaluation(verdict))
    assert tuple(answer[key] for key in ("status", "compiled", "correctness", "decoy_kernel", "error_code")) == expected


def test_the_assertion_neither_passes_nor_blames_an_inconclusive_kernel(monkeypatch):
    monkeypatch.setattr(testing, "verify", lambda *_, **__: UNSURE)
    with pytest.raises(RuntimeError, match="no idea"):
        assert_verified("\n", "softmax")
    with pytest.raises(SkipTest, match="no idea"):
        assert_verified("\n", "softmax", skip_inconclusive=True)
