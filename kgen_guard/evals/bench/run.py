"""A benchmark from plan to summary."""

from __future__ import annotations

import math
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
import triton

from kgen_guard.core.errors import UsageError
from kgen_guard.core.text import one_line
from kgen_guard.evals.bench import meters
from kgen_guard.evals.bench.contenders import BACKENDS, Contender, Note, line_up
from kgen_guard.evals.bench.records import Benchmark, Measurement, Passes, Plan, Speedup
from kgen_guard.evals.bench.workload import DTYPES, Workload
from kgen_guard.ops.builtin.recurrence import MEMBERS

MAX_HEAD_SIZE = 256
_DEVICE = "cuda"

Event = Measurement | Speedup | str


def check(plan: Plan) -> None:
    choices = (("op", plan.ops, MEMBERS), ("backend", plan.backends, BACKENDS), ("dtype", [plan.dtype], DTYPES))
    for what, given, known in choices:
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"the {what} must be one of {', '.join(known)}, not '{one_line(unknown[0], 60)}'")
    if not 1 <= plan.head_size <= MAX_HEAD_SIZE:
        raise UsageError(f"the head size must be from 1 to {MAX_HEAD_SIZE}, not {plan.head_size}")
    if not plan.shapes or min(map(min, plan.shapes)) < 1:
        raise UsageError("give at least one shape, with B, T and H all positive")
    if not 0 <= plan.decay < math.inf:
        raise UsageError(f"the decay must be a finite number from 0 up, not {plan.decay}")
    if not torch.cuda.is_available():
        raise UsageError("bench needs a CUDA GPU, and torch finds none")


def run(plan: Plan, watch: Callable[[Event], None] = lambda event: None) -> Benchmark:
    """Measure every contender. `watch` gets each result and note at once. A failure is a note, and the run goes on."""
    check(plan)
    notes: list[str] = []
    measurements: list[Measurement] = []
    speedups: list[Speedup] = []
    means: list[Speedup] = []

    def note(text: str) -> None:
        if text not in notes:
            notes.append(text)
            watch(text)

    contenders, bandwidth = line_up(plan, note), meters.copy_bandwidth()
    device, gold = torch.cuda.get_device_name(), [one.name for one in contenders if one.is_gold]
    for op in plan.ops:
        of_op: list[Speedup] = []
        for shape in plan.shapes:
            try:
                work = Workload.draw(op, shape, plan, _DEVICE)
            except RuntimeError as error:
                note(f"the inputs of {op} could not be made at B, T, H = {shape}: {one_line(str(error))}")
                continue
            found = []
            for measurement in _measurements(work, contenders, bandwidth, note):
                found.append(measurement)
                watch(measurement)
            del work
            measurements += found
            for ours, theirs in product(found, found):
                if ours.contender in gold and theirs.contender not in gold:
                    of_op.append(_speedup(ours, theirs))
                    watch(of_op[-1])
        speedups += of_op
        for mean in _means(of_op):
            means.append(mean)
            if len(mean.shapes) > 1:
                watch(mean)

    loaded = [one for one in contenders if not one.is_gold and one.package in sys.modules]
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
    for contender in contenders:
        if contender.only in (None, work.op):
            try:
                measurement = _measure(work, contender, bandwidth, note)
            except Exception as error:
                cause = one_line(f"{type(error).__name__}: {error}")
                note(f"{contender.name} failed on {work.op} at B, T, H = {work.shape}: {cause}")
            else:
                yield measurement


def _measure(work: Workload, contender: Contender, bandwidth: float, note: Note) -> Measurement:
    with contender.ready(work, note) as forward:
        errors, both = work.errors(forward), partial(work.both, forward)
        peak, both_ms, gpu_both_ms = meters.peak_bytes(both), meters.called_ms(both), meters.gpu_ms(both)
        backward = work.backward(forward)
        backward_ms, gpu_backward_ms = meters.called_ms(backward), meters.gpu_ms(backward)
    return Measurement(
        op=work.op,
        shape=work.shape,
        contender=contender.name,
        ms=Passes(backward=backward_ms, gpu_backward=gpu_backward_ms, both=both_ms, gpu_both=gpu_both_ms),
        floor_ms=1e3 * work.least_traffic / bandwidth,
        peak_bytes=peak,
        errors=errors,
    )


def _speedup(gold: Measurement, peer: Measurement) -> Speedup:
    ratio = Passes(**{name: ms / getattr(gold.ms, name) for name, ms in peer.ms})
    return Speedup(op=gold.op, shapes=[gold.shape], gold=gold.contender, peer=peer.contender, ratio=ratio)


def _means(speedups: list[Speedup]) -> Iterator[Speedup]:
    """For each pair of contenders, the geometric mean of one op's speedups."""
    for pair in dict.fromkeys((one.gold, one.peer) for one in speedups):
        group = [one for one in speedups if (one.gold, one.peer) == pair]
        ratios = {name: [getattr(one.ratio, name) for one in group] for name in Passes.model_fields}
        ratio = Passes(**{name: statistics.geometric_mean(values) for name, values in ratios.items()})
        yield group[0].model_copy(update={"shapes": [one.shapes[0] for one in group], "ratio": ratio})
