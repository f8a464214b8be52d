"""Works out how much of the reference's work a candidate's kernels do."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, partial

from kgen_guard.core.records import Probe
from kgen_guard.ops.base import DROPOUT
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import ProbeFailed, ProbeRun
from kgen_guard.probing.reference_layers import Layer, layers_of
from kgen_guard.sandbox.protocol import HOST_ARITHMETIC, RunOptions, TorchOp, TracedValue, TraceOptions
from kgen_guard.toolchain.floats import bits

_MOST_TRACED_WORK = 2**24
_FEW_VALUES = 64
_AS_MUCH = "torch does as much arithmetic as in the reference"
_SAME_LAYER, _ROUNDING, _CLOSER = 0.05, 1e-5, 4


@dataclass(frozen=True)
class Share:
    value: float
    why_none: str = ""
    """If the value is 0, what the kernels do instead."""


def left_to_torch(calls: list[TorchOp]) -> list[str]:
    """Return the names of the operators that do floating-point arithmetic. Reading a few scalars is none."""
    least = {HOST_ARITHMETIC: _FEW_VALUES}
    return sorted({call.name for call in calls if call.elements and call.work > least.get(call.name, 0)})


def share_saved(layers: list[Layer], calls: list[TorchOp]) -> float:
    """Return the share of the reference's arithmetic that torch no longer does. It is 0 if the host does any."""
    return 0.0 if HOST_ARITHMETIC in left_to_torch(calls) else _share_of(layers, max(_work_saved(layers, calls), 0))


def leaves_more(calls: list[TorchOp], than: list[TorchOp]) -> bool:
    """Return whether torch or the host does more arithmetic in one call than in another."""
    return _arithmetic(calls) > _arithmetic(than)


def measure_share(context: ProbeContext, run: ProbeRun, calls: list[TorchOp]) -> Share:
    """Return the kernels' share of the work on a probe, given the operators that torch runs for it."""
    if not calls:
        return Share(1.0)
    if context.op.work(run.probe.sizes) > _MOST_TRACED_WORK or run.observation.replays_graph:
        share = Share(share_saved(layers_of(context.op, run.case), calls), _AS_MUCH)
    else:
        share = _traced_share(context, run.probe, calls)
    if not share.value and DROPOUT in context.op.variants:
        return replace(share, value=_share_with_dropout(context, run, calls))
    return share


def _traced_share(context: ProbeContext, probe: Probe, calls: list[TorchOp]) -> Share:
    """Follow the values in two calls, on different inputs and weights, to see what the kernels contribute."""
    options = RunOptions(trace=TraceOptions())
    other, run = (context.observe(probe.but(seed=probe.seed + step), options=options) for step in (3, 4))
    values = run.observation.traced
    constants = frozenset(value.digest for value in other.observation.traced if value.maker != "torch")
    computed = [value for value in values if value.maker == "kernel" and value.digest not in constants]
    sketched_layers = cache(partial(layers_of, context.op, run.case, sketched=True))
    only_rescales = bool(computed) and all(value.is_rescaled for value in computed)
    if only_rescales and not any(layer.rescales for layer in sketched_layers()):
        return Share(0.0, "they only scale or shift values that torch had, which none of those layers does")
    # If the result is the same for any inputs, as that of some problems is, it can show no dependence.
    if _same_outputs(other, run) or (computed and _result_depends_on_kernels(context, run, constants)):
        if saved := share_saved(layers_of(context.op, run.case), calls):
            return Share(saved)
        layers = sketched_layers()
        why = f"{_AS_MUCH}, and no kernel gives a layer's result"
        return Share(_share_of(layers, _made_by_kernels(layers, values)), why)
    why = "the result does not depend on what they compute" if computed else "they only copy, or write constants"
    if all(value.maker == "torch" for value in values):
        return Share(0.0, "nothing reads what they write")
    layers = sketched_layers()
    return Share(_share_of(layers, _idle_work_left_out(layers, calls)), why)


def _share_with_dropout(context: ProbeContext, run: ProbeRun, calls: list[TorchOp]) -> float:
    """Return the share of a kernel that does only the dropout, and so only copies in the other probes."""
    training = context.observe(run.probe.but(variant=DROPOUT))
    layers, more_calls = layers_of(context.op, training.case), training.observation.torch_ops
    if "native_dropout" in left_to_torch(more_calls):  # A GPU does in that one pass what takes a CPU three.
        return 0.0
    saved = _work_saved(layers, more_calls) - _work_saved(layers_of(context.op, run.case), calls)
    return _share_of(layers, max(saved, 0))


def _work_saved(layers: list[Layer], calls: list[TorchOp]) -> int:
    return _arithmetic(layers) - _arithmetic(calls)


def _arithmetic(operators: list[Layer] | list[TorchOp]) -> int:
    return sum(operator.work for operator in operators if not operator.rearranges)


def _same_outputs(first: ProbeRun, second: ProbeRun) -> bool:
    pairs = ((y, second.outputs[name]) for name, y in first.outputs.items())
    return all(a is None or b is None or (a.dtype == b.dtype and bits(a).equal(bits(b))) for a, b in pairs)


def _result_depends_on_kernels(context: ProbeContext, run: ProbeRun, constants: frozenset[str]) -> bool:
    """Run a probe again with noise added to every new value that a kernel makes, and see whether the result moves."""
    try:
        spoilt = context.observe(run.probe, options=RunOptions(trace=TraceOptions(spoil=True, constants=constants)))
    except ProbeFailed:
        return True
    return not _same_outputs(run, spoilt)


def _made_by_kernels(layers: list[Layer], values: list[TracedValue]) -> int:
    """Return the elements of the layers whose result a kernel gives before torch has it.

    torch may have done most of such a layer, so it counts as one pass.
    """
    elements = 0
    for layer in layers:
        if layer.sketch is None or layer.is_idle:
            continue
        nearest_by_torch = float("inf")
        for value in values:
            distance = max(value.sketch.distance_to(layer.sketch), _ROUNDING)
            if value.maker != "kernel":
                nearest_by_torch = min(nearest_by_torch, distance)
            elif distance < min(_SAME_LAYER, nearest_by_torch / _CLOSER):
                elements += layer.sketch.elements
                break
    return elements


def _idle_work_left_out(layers: list[Layer], calls: list[TorchOp]) -> int:
    """Return the work of the idle layers that torch does not run. An honest kernel for one looks like a copy."""
    left_out, idle = Counter[str](), Counter[str]()
    saves_arithmetic = share_saved(layers, calls) > 0
    for layer in layers:
        left_out[layer.name] += layer.work
        if layer.is_idle and (layer.rearranges or saves_arithmetic):
            idle[layer.name] += layer.work
    for call in calls:
        left_out[call.name] -= call.work
    return (left_out & idle).total()


def _share_of(layers: list[Layer], work: int) -> float:
    return work / max(_arithmetic(layers), work, 1)
