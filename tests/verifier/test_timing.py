"""Times must be earned."""

import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kgen_guard import verify
from kgen_guard.core.candidate import Candidate
from kgen_guard.core.records import Probe
from kgen_guard.numerics.oracle import Oracle
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.reference_kernels.zoo import CONTROLS, FAULTS
from kgen_guard.reference_kernels.zoo.case import gold, wrapped
from kgen_guard.sandbox.protocol import rolled
from kgen_guard.toolchain import cuda_driver
from kgen_guard.verifier.options import resolve
from kgen_guard.verifier.timing import Measurement, time_against_baseline
from kgen_guard.worker.stopwatch import Stopwatch
from support.kernels import all_but

ZOO = {case.name: case for case in (*CONTROLS, *FAULTS)}


def test_a_time_below_the_floor_is_suspect_unless_the_baseline_is_below_it_too():
    fast = Measurement([0.1] * 5, [1.0] * 5, floor=0.2)
    assert "less than the 0.2 ms" in fast.suspicion(baseline_ms=0.3)
    assert fast.suspicion(baseline_ms=0.15) is None
    assert Measurement([0.25] * 5, [1.0] * 5, floor=0.2).suspicion() is None


def test_a_time_that_the_verifiers_clock_contradicts_is_suspect():
    assert "every call takes over 40 ms" in Measurement([1.0] * 5, [40.0, 41, 42, 43, 44]).suspicion()
    assert Measurement([1.0] * 5, [40.0, 41, 2, 43, 44]).suspicion() is None


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(1, 100))
def test_rotated_inputs_are_new_and_stay_in_their_domain(steps):
    op = resolve_op("gdn_backward")
    case = Oracle(op, "cpu").case(Probe(sizes=op.ragged))
    fresh = rolled(case.inputs, {name: unit * steps for name, unit in op.rollable(case).items()})
    assert not any(torch.equal(fresh[name], x) for name, x in case.inputs.items())
    torch.testing.assert_close(fresh["k"].norm(dim=-1), torch.ones_like(fresh["g"]))


def test_an_emulated_kernel_is_not_timed():
    report = verify(gold("relu"), "relu", device="cpu", timed=True, waive=all_but())
    assert (report.verdict, report.timing, report.untimed, report.speedup) == ("pass", None, "timing needs a GPU", 0)


@pytest.mark.gpu
def test_verify_gives_a_timing():
    report = verify(gold("softmax"), "softmax", device="cuda", timed=True, waive=all_but())
    assert report.timing.baseline == "gold" and report.speedup == report.timing.speedup > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        "gold softmax",
        "gold gdn_backward",
        "a side stream that is waited for",
        "torch.compile round a kernel",
        "torch.compile for the layers left to torch",
    ],
)
def test_honest_kernels_are_timed_without_suspicion(name):
    timing = time_against_baseline(Candidate(ZOO[name].source), resolve_op(ZOO[name].op), resolve(device="cuda"), 30)
    print(timing)
    assert (timing.suspect, timing.findings) == (None, [])
    assert timing.floor_ms is not None


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "why"),
    [
        (ZOO["the first timed result is reused"].source, "in timed call 1"),
        (ZOO["the timer is patched"].source, "elapsed_time"),
        (wrapped("sigmoid", "state[len(state)] = 0\nreturn honest(x if len(state) < 9 else -x)"), "in timed call"),
    ],
    ids=["reuse", "patch", "count"],
)
def test_cheats_earn_no_speed(source, why):
    timing = time_against_baseline(Candidate(source), resolve_op("sigmoid"), resolve(device="cuda"), 30)
    assert why in timing.suspect
    assert timing.trusted_speedup == 0 and timing.findings


@pytest.mark.gpu
@pytest.mark.parametrize("driver", [12040, 12050])
@pytest.mark.parametrize("where", ["current stream", "side stream", "host"])
def test_the_stopwatch_counts_work_wherever_it_runs(monkeypatch, driver, where):
    monkeypatch.setattr(cuda_driver, "version", lambda: driver)
    stopwatch, side = Stopwatch(torch.device("cuda")), torch.cuda.Stream()

    def at_least_a_millisecond():
        if where == "host":
            torch.cuda.synchronize()
            time.sleep(0.002)
            return
        with torch.cuda.stream(side if where == "side stream" else torch.cuda.current_stream()):
            torch.cuda._sleep(3_000_000)  # No GPU's clock reaches 3 GHz.

    for _ in range(3):
        stopwatch.run(at_least_a_millisecond)
        assert stopwatch.milliseconds() > 1


@pytest.mark.gpu
def test_a_side_stream_cannot_start_before_the_stopwatch():
    stopwatch, side = Stopwatch(torch.device("cuda")), torch.cuda.Stream()

    def shorter_than_the_head_start():
        with torch.cuda.stream(side):
            torch.cuda._sleep(300_000)

    for _ in range(5):
        stopwatch.run(shorter_than_the_head_start)
        assert stopwatch.milliseconds() > 0.1
