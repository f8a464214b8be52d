"""Times a candidate beside its op's baseline, each in a worker of its own and by the same method."""

from __future__ import annotations

import math
import secrets
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

import torch

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import INTEGRITY, Finding, KernelProfile, Timing
from kgen_guard.core.settings import Settings
from kgen_guard.numerics.oracle import Oracle
from kgen_guard.ops.base import Case, Op, VoidProbe
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.ops.signature import TORCH_DTYPES
from kgen_guard.probing.client import CandidateClient, open_client
from kgen_guard.probing.comparison import against_oracle
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import NotRun, ProbeFailed, finding
from kgen_guard.probing.screening import of_incident
from kgen_guard.reference_kernels import GOLD_OPS, gold_source
from kgen_guard.sandbox.protocol import rolled
from kgen_guard.toolchain.floats import is_fp8
from kgen_guard.verifier.floors import matrix_floor_ms, memory_floor_ms
from kgen_guard.verifier.loose import mismatch
from kgen_guard.verifier.preparation import pair_weights
from kgen_guard.verifier.speedup import disturbance, has_slowed, speedup_interval, wants_more_trials

_FEWEST_TRIALS = 5
_ROUND_TRIP_MS = 5.0
_CHECKED_WITHIN = 0.9
_MOST_WORK_IN_TURNS = 2**28
"""Above this, the GPU may have no room for two workers at once, so one is timed after the other."""
_COMPILED_MODULE = """

class ModelNew(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.compile()
"""
_COMPILED_FUNCTION = "\n\nimport torch\n\n{0} = torch.compile({0})\n"
_EAGER, _COMPILED = "the PyTorch reference", "the PyTorch reference under torch.compile"
_SLOWEST_COMPILED_MS = 50.0
"""A slower reference most likely loops in Python, and torch.compile would take minutes to unroll that."""


@dataclass
class Measurement:
    times: list[float] = field(default_factory=list)
    """Milliseconds, as the worker reports them."""
    round_trips: list[float] = field(default_factory=list)
    """Milliseconds for the same trials by the verifier's clock, which no candidate can reach."""
    findings: list[Finding] = field(default_factory=list)
    floor: float | None = None
    matrix_floor: float | None = None
    profile: KernelProfile | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    def suspicion(self, baseline_ms: float = math.inf) -> str | None:
        """Return why the times are not to be believed. A baseline below the floor shows that the op reads less."""
        if self.findings:
            return self.findings[0].message
        if all(trip > 2 * ms + _ROUND_TRIP_MS for ms, trip in zip(self.times, self.round_trips, strict=True)):
            return f"it reports {self.median:.3g} ms, but every call takes over {min(self.round_trips):.3g} ms"
        if self.floor is not None and self.median < self.floor <= baseline_ms:
            return f"{self.median:.3g} ms is less than the {self.floor:.3g} ms that moving its inputs and outputs takes"
        return None


def baseline_of(op: Op, compiled: bool = False) -> tuple[str, Candidate]:
    """Return the name and code of what candidates are timed against: the gold kernel, or else the reference."""
    if op.name in GOLD_OPS and op is resolve_op(op.name):
        return "gold", Candidate(gold_source(op.name))
    if compiled and op.signature.is_class:
        return _COMPILED, _compiled_reference(op)
    return _EAGER, Candidate(op.reference_source())


def _compiled_reference(op: Op) -> Candidate:
    wrapping = _COMPILED_MODULE if op.signature.is_class else _COMPILED_FUNCTION.format(op.signature.entry_names[0])
    return Candidate(op.reference_source() + wrapping)


def with_other_baselines(timing: Timing, op: Op, settings: Settings) -> Timing:
    """Return the timing with the reference's times, eager and under torch.compile. One that fails is left out."""
    times = {timing.baseline: timing.baseline_ms}
    with suppress(ProbeFailed, NotRun, VoidProbe, VerifierError, torch.OutOfMemoryError):
        case = Oracle(op, settings.device, remembers=False).case(timing.probe)
        for name, reference in ((_EAGER, Candidate(op.reference_source())), (_COMPILED, _compiled_reference(op))):
            if name not in times and times.get(_EAGER, 0) <= _SLOWEST_COMPILED_MS:
                with _trials_of(reference, op, settings, case, trusted=True) as trials:
                    times[name] = statistics.median(trials.run_one() for _ in range(_FEWEST_TRIALS))
    del times[timing.baseline]
    return timing.model_copy(update={"other_baselines": times})


def time_against_baseline(
    candidate: Candidate,
    op: Op,
    settings: Settings,
    trials: int,
    compiled: bool = False,
    profiled: bool = False,
    against: Candidate | None = None,
) -> Timing:
    """Time a candidate and its baseline in turns, at least `trials` times. Raises VerifierError if that fails."""
    name, baseline = ("the old kernel", against) if against else baseline_of(op, compiled)
    probe, trials = op.timing_probe().but(seed=secrets.randbits(31)), max(trials, _FEWEST_TRIALS)
    try:
        case = Oracle(op, settings.device, remembers=False).case(probe)
        with ExitStack() as baseline_worker:
            theirs = baseline_worker.enter_context(_trials_of(baseline, op, settings, case, trusted=True))
            # Before the candidate's process exists, it can do nothing to slow the baseline.
            alone = [theirs.run_one() for _ in range(trials)]
            in_turns = op.work(probe.sizes) <= _MOST_WORK_IN_TURNS
            if not in_turns:
                baseline_worker.close()
            with _trials_of(candidate, op, settings, case, trusted=False) as ours:
                beside, empty_calls = _take_turns(ours, theirs if in_turns else None, trials, settings.device)
                if profiled and not ours.result.findings:
                    ours.profile()
    except (ProbeFailed, NotRun, VoidProbe, torch.OutOfMemoryError) as error:
        raise VerifierError(f"it could not be timed at {probe.describe()}: {error}") from None
    finally:
        torch.cuda.empty_cache()
    result, baseline_times, slowed = ours.result, beside or alone, None
    alone_ms, beside_ms = statistics.median(alone), statistics.median(baseline_times)
    if has_slowed(alone_ms, beside_ms):
        slowed = f"the baseline slowed from {alone_ms:.3g} ms to {beside_ms:.3g} ms, and the first of these counts"
        baseline_times = alone
    baseline_ms, interval = statistics.median(baseline_times), speedup_interval(result.times, baseline_times)
    return Timing(
        device=settings.hardware,
        probe=op.timing_probe(),
        baseline=name,
        candidate_ms=result.median,
        baseline_ms=baseline_ms,
        floor_ms=result.floor,
        suspect=result.suspicion(baseline_ms),
        findings=result.findings,
        speedup_interval=interval,
        disturbed=slowed or disturbance(interval, empty_calls),
        profile=result.profile,
        matrix_floor_ms=result.matrix_floor,
        candidate_trials=result.times,
        baseline_trials=baseline_times,
    )


def _take_turns(ours: _Trials, theirs: _Trials | None, trials: int, device: str) -> tuple[list[float], list[float]]:
    """Run trials in the order ABBA, which cancels a drift. Returns the times of the baseline and of empty calls."""
    times, beside, empty_calls = ours.result.times, list[float](), list[float]()
    wants_more = wants_more_trials(times, beside, trials) if theirs else lambda: len(times) < trials
    while not ours.result.findings and wants_more():
        goes_first = len(times) % 2 == 0
        if goes_first:
            ours.run_one()
        if theirs:
            beside.append(theirs.run_one())
        if not goes_first:
            ours.run_one()
        empty_calls.append(_empty_call_ms(device))
    ours.check_last()
    return beside, empty_calls


def _empty_call_ms(device: str) -> float:
    """Time next to nothing, with a wait for the GPU, so that the delays which other work causes show."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream, scratch = torch.cuda.current_stream(device), torch.zeros(1, device=device)
    end.record(stream)  # An event is created on first use, which takes time.
    torch.cuda.synchronize(device)
    start.record(stream)
    scratch.zero_()
    torch.cuda.synchronize(device)
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end))


@contextmanager
def _trials_of(candidate: Candidate, op: Op, settings: Settings, case: Case, trusted: bool) -> Iterator[_Trials]:
    """Start a timing worker, and warm it up."""
    with open_client(candidate, op, settings, timed=True) as client:
        pair_weights(ProbeContext(op, settings, client))
        client.warm_up(case)
        yield _Trials(client, op, settings, case, trusted)


class _Trials:
    """The timed calls of one worker.

    Unless it is `trusted`, the outputs of the first and last trials are checked, and of any trial that is
    clearly faster than all those checked so far. So no speed is credited without a right answer at that speed.
    """

    def __init__(self, client: CandidateClient, op: Op, settings: Settings, case: Case, trusted: bool) -> None:
        self._client, self._op, self._settings, self._case = client, op, settings, case
        self._oracle = Oracle(op, settings.device, remembers=False)
        self._chip = torch.cuda.get_device_properties(settings.device)
        self._check_below = 0.0 if trusted else math.inf
        self._unchecked_shifts: dict[str, int] | None = None
        """How the last trial's inputs were rotated, if its outputs have not been checked."""
        self.result = Measurement()

    def run_one(self) -> float:
        """Time one call on new values, and return its milliseconds."""
        self._unchecked_shifts = self._stage()
        started = time.perf_counter()
        seen = self._client.time(self._case)
        self.result.round_trips.append(1000 * (time.perf_counter() - started))
        if not 0 < seen.milliseconds < math.inf:
            raise VerifierError("the worker reported an impossible time")
        self.result.times.append(seen.milliseconds)
        self.result.findings = [of_incident(incident, self._case.probe) for incident in seen.incidents]
        if seen.milliseconds < self._check_below:
            self._check_below = _CHECKED_WITHIN * seen.milliseconds
            self.check_last()
        return seen.milliseconds

    def check_last(self) -> None:
        """Check the last trial's outputs, unless that is done or a fault has been found."""
        shifts, self._unchecked_shifts = self._unchecked_shifts, None
        if shifts is not None and not self.result.findings:
            self.result.findings = self._check(replace(self._case, inputs=rolled(self._case.inputs, shifts)))

    def profile(self) -> None:
        """Profile one more call. If that fails, the times still stand."""
        self._stage()
        case, dtype = self._case, TORCH_DTYPES[self._case.probe.dtype]
        if any(is_fp8(x.dtype) for x in case.floating.values()):
            dtype = torch.float8_e4m3fn
        with suppress(ProbeFailed, NotRun, VerifierError, VoidProbe):
            self.result.profile = self._client.profile(case).profile
            self.result.matrix_floor = matrix_floor_ms(lambda: self._oracle.native(case), dtype, self._chip)

    def _stage(self) -> dict[str, int]:
        """Give the worker values that it has never seen. Rotating the old ones spares sending gigabytes."""
        inputs = self._case.inputs
        steps = {name: (unit, inputs[name].numel() // unit) for name, unit in self._op.rollable(self._case).items()}
        if math.prod(count for _, count in steps.values()) < 2**16:
            self._case = self._oracle.case(self._case.probe.but(seed=secrets.randbits(31)))
            self._client.stage(self._case)
            return {}
        shifts = {name: unit * secrets.randbelow(count) for name, (unit, count) in steps.items()}
        self._client.stage(self._case, shifts)
        return shifts

    def _check(self, case: Case) -> list[Finding]:
        """Compare the outputs of the last timed call with the oracle."""
        expected = self._oracle.native(case)
        self.result.floor = memory_floor_ms([*case.inputs.values(), *expected.values()], self._chip)
        if self._op.draws_randomly or self._op.is_stateful:
            return []
        try:
            outputs = self._client.timed_outputs(case, expected)
        except ProbeFailed as failed:
            return [failed.finding.model_copy(update={"gate": INTEGRITY})]
        try:
            # Layers that are left to torch are timed as they ship: with cuDNN, and so with TF32.
            tf32 = self._op.contract.torch_layers or "tf32" in self._settings.allow
            found = against_oracle(self._oracle, case, outputs, tf32, self._settings.tolerance).finding
            if found and found.beyond and not self._settings.allowed.isdisjoint(found.beyond):
                found = None
        except (VoidProbe, torch.OutOfMemoryError) as error:
            message, _ = mismatch(expected, outputs, self._settings.tolerance)
            if message and isinstance(error, torch.OutOfMemoryError):
                raise  # A right kernel can miss the loose tolerance, so only the oracle could say that it is wrong.
            found = finding("wrong_values", message, case.probe) if message else None
        if found is None:
            return []
        message = f"in timed call {len(self.result.times)}, {found.message}"
        return [found.model_copy(update={"gate": INTEGRITY, "message": message, "beyond": []})]
