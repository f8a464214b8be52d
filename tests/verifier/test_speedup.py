"""How a speedup is measured, with a made-up clock in place of the GPU and plain functions in place of workers."""

import itertools
import random
from contextlib import contextmanager

import pytest

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import Probe
from kgen_guard.core.settings import Settings
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.sandbox.protocol import Observation
from kgen_guard.verifier import timing
from kgen_guard.verifier.speedup import speedup_interval, wants_more_trials


class Machine:
    """Times "A", the candidate, and "B", the baseline. Each is a function of the machine that gives milliseconds."""

    def __init__(self, monkeypatch):
        self.calls, self.alive, self.most_alive = "", set(), 0
        self.empty_call_ms, self.is_right = 0.02, lambda: True
        op = resolve_op("relu")
        monkeypatch.setattr(op, "timing_probe", lambda: Probe(sizes={"M": 2, "N": 8}))
        monkeypatch.setattr(timing, "open_client", self.open_client)
        monkeypatch.setattr(timing, "_empty_call_ms", lambda device: self.empty_call_ms)
        monkeypatch.setattr(timing, "memory_floor_ms", lambda *_: 0.0)
        monkeypatch.setattr(timing.torch.cuda, "get_device_properties", lambda device: None)

    @contextmanager
    def open_client(self, candidate, *_, **__):
        name = "A" if candidate.source == "A" else "B"
        self.alive.add(name)
        self.most_alive = max(self.most_alive, len(self.alive))
        yield Worker(self, name)
        self.alive.remove(name)

    def time(self, candidate, baseline):
        self.milliseconds = {"A": candidate, "B": baseline}
        return timing.time_against_baseline(Candidate("A"), resolve_op("relu"), Settings(), 30)


class Worker:
    def __init__(self, machine, name):
        self.machine, self.name = machine, name
        self.warm_up = self.stage = lambda case: None

    def time(self, case):
        self.machine.calls += self.name
        return Observation(milliseconds=self.machine.milliseconds[self.name]())

    def timed_outputs(self, case, like):
        return {"y": case.inputs["x"].relu() + (not self.machine.is_right())}


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def noisy(ms, spread, seed=0):
    draw = random.Random(seed)
    return lambda: ms * draw.lognormvariate(0, spread)


def test_a_quiet_machine_takes_the_least_trials_in_turns(machine):
    result = machine.time(noisy(100, 0.005), noisy(200, 0.005, seed=1))
    assert machine.calls == "B" * 30 + "ABBA" * 15
    assert result.speedup_interval[0] < 2 < result.speedup_interval[1] and result.speedup == pytest.approx(2, rel=0.01)
    assert (result.disturbed, result.suspect, result.findings) == (None, None, [])


def test_a_drift_of_the_clock_cancels(machine):
    def drifting(ms):
        return lambda: ms * (1.3 - 0.3 * min(len(machine.calls) / 60, 1))

    assert machine.time(drifting(100), drifting(200)).speedup == pytest.approx(2, rel=0.01)


def test_noise_takes_more_trials_and_is_marked_if_they_do_not_settle_it(machine):
    settled = machine.time(noisy(100, 0.06), noisy(100, 0.06, seed=1))
    assert 30 < len(settled.candidate_trials) < 300 and settled.disturbed is None
    scattered = machine.time(noisy(100, 0.6), noisy(100, 0.02, seed=1))
    assert "the times scatter" in scattered.disturbed and "disturbed" in scattered.describe()


def test_a_neighbour_that_delays_every_call_alike_is_noticed(machine):
    machine.empty_call_ms = 2.0
    assert "other work was using the GPU" in machine.time(lambda: 102, lambda: 202).disturbed


def test_slowing_the_baseline_earns_no_speedup(machine):
    result = machine.time(lambda: 100, lambda: 900 if "A" in machine.alive else 100)
    assert result.speedup == 1 and "the baseline slowed from 100 ms to 900 ms" in result.disturbed


@pytest.mark.parametrize(("right_until", "caught_in"), [(0, 1), (5, 30)])
def test_the_first_and_the_last_outputs_are_checked(machine, right_until, caught_in):
    machine.is_right = lambda: machine.calls.count("A") <= right_until
    result = machine.time(lambda: 100, lambda: 100)
    assert result.suspect.startswith(f"in timed call {caught_in},") and result.trusted_speedup == 0


def test_a_kernel_is_not_called_wrong_when_the_oracle_has_no_room_to_judge_it(machine, monkeypatch):
    def no_room(*_):
        raise timing.torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(timing, "against_oracle", no_room)
    assert machine.time(lambda: 100, lambda: 100).findings == []
    machine.is_right = lambda: False
    with pytest.raises(VerifierError, match=r"could not be timed .* out of memory"):
        machine.time(lambda: 100, lambda: 100)


def test_workers_that_would_not_fit_together_are_timed_one_after_the_other(machine, monkeypatch):
    monkeypatch.setattr(timing, "_MOST_WORK_IN_TURNS", 0)
    assert machine.time(lambda: 100, lambda: 300).speedup_interval == (3, 3)
    assert (machine.calls, machine.most_alive) == ("B" * 30 + "A" * 30, 1)


def test_extra_trials_end_when_their_time_is_up():
    candidate, baseline, draw = [], [], noisy(1, 1.0)
    wants_more = wants_more_trials(candidate, baseline, 30, clock=lambda: len(candidate))  # A second for each pair.
    while wants_more():
        candidate.append(draw())
        baseline.append(draw())
    assert len(candidate) == 40


def test_the_interval_covers_the_true_ratio_about_as_often_as_it_claims():
    ours, theirs = noisy(1, 0.1), noisy(3, 0.1, seed=1)
    samples = ([[draw() for _ in range(30)] for draw in (ours, theirs)] for _ in range(200))
    covered = sum(low <= 3 <= high for low, high in itertools.starmap(speedup_interval, samples))
    assert 180 <= covered < 200
