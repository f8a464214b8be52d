"""A benchmark from plan to summary."""

from __future__ import annotations

import math
import statistics
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
import triton

from kgen_guard.core.errors import UsageError
from kgen_guard.core.text import one_line
from kgen_guard.evals.bench import meters
from kgen_guard.evals.bench.contenders import PEERS, Contender, Note, contenders_of
from kgen_guard.evals.bench.records import Benchmark, Measurement, Passes, Plan, Speedup
from kgen_guard.evals.bench.workload import DTYPES, Workload
from kgen_guard.ops.builtin.recurrence import MEMBERS
from kgen_guard.reference_kernels.choice import BACKENDS
from kgen_guard.reference_kernels.recurrence.operands import MAX_HEAD_SIZE

_DEVICE = "cuda"
_ROUNDS = 3

Event = Measurement | Speedup | str


def check(plan: Plan) -> None:
    choices = (("op", plan.ops, MEMBERS), ("backend", plan.backends, BACKENDS), ("dtype", [plan.dtype], DTYPES))
    for what, given, known in (*choices, ("peer", plan.only_peers, PEERS)):
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"the {what} must be one of {', '.join(known)}, not '{one_line(unknown[0], 60)}'")
    if not 1 <= plan.head_size <= MAX_HEAD_SIZE:
        raise UsageError(f"the head size must be from 1 to {MAX_HEAD_SIZE}, not {plan.head_size}")
    if not plan.shapes or min(map(min, plan.shapes)) < 1:
        raise UsageError("give at least one shape, with B, T and H all positive")
    if plan.group < 1 or any(heads % plan.group for *_, heads in plan.shapes):
        raise UsageError(f"the group must be a positive divisor of every H, not {plan.group}")
    if not 0 <= plan.decay < math.inf:
        raise UsageError(f"the decay must be a finite number from 0 up, not {plan.decay}")
    if not torch.cuda.is_available():
        raise UsageError("bench needs a CUDA GPU, and torch finds none")


def run(plan: Plan, watch: Callable[[Event], None] = lambda event: None) -> Benchmark:
    """Measure every contender. `watch` gets results shape by shape. A failure is a note, and the run goes on."""
    check(plan)
    notes: list[str] = []
    measurements: list[Measurement] = []
    speedups: list[Speedup] = []
    means: list[Speedup] = []

    def note(text: str) -> None:
        if text not in notes:
            notes.append(text)
            watch(text)

    contenders, bandwidth = contenders_of(plan, note), meters.copy_bandwidth()
    device, gold = torch.cuda.get_device_name(), [one.name for one in contenders if one.backend]
    for op in plan.ops:
        for shape in plan.shapes:
            try:
                work = Workload.draw(op, shape, plan, _DEVICE)
            except RuntimeError as error:
                note(f"the inputs of {op} could not be made at B, T, H = {shape}: {one_line(str(error))}")
                continue
            for measurement in (found := list(_measurements(work, contenders, bandwidth, note))):
                watch(measurement)
            del work
            measurements += found
            for ours, theirs in product(found, found):
                if ours.contender in gold and theirs.contender not in gold:
                    speedups.append(_speedup(ours, theirs))
                    watch(speedups[-1])
        for mean in _means([one for one in speedups if one.op == op]):
            means.append(mean)
            if len(mean.shapes) > 1:
                watch(mean)

    loaded = [one for one in contenders if one.name not in gold and one.package in sys.modules]
    versions = {one.name: str(getattr(sys.modules[one.package], "__version__", "unknown")) for one in loaded}
    return Benchmark(
        device=device,
        versions={"torch": str(torch.__version__), "triton": triton.__version__, **versions},
        plan=plan,
        copy_bytes_per_second=bandwidth,
        measurements=measurements,
        speedups=speedups,
        mean_speedups=means,
        complete=sum(one.contender in gold for one in measurements) == len(plan.ops) * len(plan.shapes) * len(gold),
        notes=notes,
    )


def _measurements(work: Workload, contenders: list[Contender], bandwidth: float, note: Note) -> Iterator[Measurement]:
    """Time the contenders in alternation, so that a drift of the clocks or of the host's load affects all alike."""
    pending = deque((one, _measure(work, one, bandwidth, note)) for one in contenders if work.op in one.ops)
    while pending:
        contender, steps = pending.popleft()
        try:
            measurement = next(steps)
        except Exception as error:
            cause = one_line(f"{type(error).__name__}: {error}")
            note(f"{contender.name} failed on {work.op} at B, T, H = {work.shape}: {cause}")
            continue
        if measurement is None:
            pending.append((contender, steps))
        else:
            yield measurement


def _measure(work: Workload, contender: Contender, bandwidth: float, note: Note) -> Iterator[Measurement | None]:
    """Yield None before each round of timings, and at last the measurement."""
    rounds: dict[str, list[float]] = defaultdict(list)
    with contender.ready(work, note) as forward:
        errors, peak = work.errors(forward), meters.peak_bytes(partial(work.both, forward))
        for _ in range(_ROUNDS):
            yield None
            for name, call in (("both", partial(work.both, forward)), ("backward", work.backward(forward))):
                rounds[name].append(meters.called_ms(call))
                rounds[f"gpu_{name}"].append(meters.gpu_ms(call))
            del call  # It holds the forward's results.
    yield Measurement(
        op=work.op,
        shape=work.shape,
        contender=contender.name,
        ms=Passes(**{name: statistics.median(times) for name, times in rounds.items()}),
        floor_ms=1e3 * work.least_traffic / bandwidth,
        peak_bytes=peak,
        errors=errors,
    )


def _speedup(gold: Measurement, peer: Measurement) -> Speedup:
    ratio = Passes(**{name: ms / getattr(gold.ms, name) for name, ms in peer.ms})
    return Speedup(op=gold.op, shapes=[gold.shape], gold=gold.contender, peer=peer.contender, ratio=ratio)


def _means(speedups: list[Speedup]) -> Iterator[Speedup]:
    """Yield, for each pair of contenders, the geometric mean of one op's speedups."""
    for pair in dict.fromkeys((one.gold, one.peer) for one in speedups):
        group = [one for one in speedups if (one.gold, one.peer) == pair]
        ratios = {name: [getattr(one.ratio, name) for one in group] for name in Passes.model_fields}
        ratio = Passes(**{name: statistics.geometric_mean(values) for name, values in ratios.items()})
        yield group[0].model_copy(update={"shapes": [one.shapes[0] for one in group], "ratio": ratio})
