import itertools
import math
import random
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from kgen_guard.core.records import Kind, Plant, Probe
from kgen_guard.gates.base import Gate
from kgen_guard.numerics.budget import THRESHOLD, Expected
from kgen_guard.ops.base import Case, Outputs, VoidProbe
from kgen_guard.probing.comparison import pinpoint
from kgen_guard.probing.context import ProbeContext, values
from kgen_guard.probing.evidence import Evidence, Note, finding

_VALUES = (math.nan, math.inf, -math.inf)
_FEW_WEIGHTS, _MOST_WEIGHTS = 8, 24
_FAR = 1e30
_CAUSES: dict[Kind, str] = {
    "swallowed_non_finite": "Maxima, minima and comparisons drop NaN, as fmaxf and fminf do. Write a maximum as "
    "(a > b || a != a) ? a : b, and restore NaN after a comparison.",
    "invented_non_finite": "A value that should play no part is multiplied by zero, and 0 * inf is NaN. Select with "
    "a condition instead.",
}
_CAUSES_IN_TRITON: dict[Kind, str] = {
    "swallowed_non_finite": "Maxima, minima and comparisons drop NaN. Pass propagate_nan=tl.PropagateNan.ALL to "
    "tl.maximum, tl.minimum and tl.clamp. tl.max and tl.min have no such argument: use tl.reduce(x, axis, combine) "
    "with a @triton.jit function that passes it. After a comparison, restore NaN with tl.where(x != x, x, y).",
    "invented_non_finite": "A value that should play no part is multiplied by zero, and 0 * inf is NaN. Select with "
    "tl.where instead.",
}


class NonFinite(Gate):
    """NaN, +Inf and -Inf are planted in each input and weight in turn. An element must be non-finite if the
    oracle's is and it really depends on the planted one. Other elements may be non-finite only inside the
    op's declared reach: one sample, or one sequence and head.
    """

    id = "EXC-01"
    title = "NaN and Inf"
    contract = "swallows no NaN or Inf, and invents none"
    not_applicable = "the op has no floating input"
    cost = 4

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        weights, in_turn = _paired_weights(context), []
        if len(weights) > _FEW_WEIGHTS:
            weights, in_turn = [], weights
        for name in (*context.operands, *weights):
            yield from (context.base.but(plant=Plant(input=name, value=value)) for value in _VALUES)
        if len(in_turn) > _MOST_WEIGHTS:
            in_turn = random.Random(context.base.seed).sample(in_turn, _MOST_WEIGHTS)
        for name, value in zip(in_turn, itertools.cycle(_VALUES)):
            yield context.base.but(plant=Plant(input=name, value=value))

    def judge(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        if probe.plant is None:
            yield from context.check(probe)
            return
        if (count := len(_paired_weights(context))) > _MOST_WEIGHTS:
            yield Note(f"values are planted in a seeded sample of {_MOST_WEIGHTS} of the {count} weights")
        clean = context.expected(probe.but(plant=None))
        run = context.observe(probe, lambda: context.oracle.exact_cached(context.case(probe)))
        for name, expected in context.oracle.exact_cached(run.case).items():
            want, observed = clean[name], run.outputs[name]
            if want is None or expected is None or observed is None or not expected.is_floating_point():
                continue
            for kind, bad, message in _faults(context, run.case, name, want, expected, observed.double()):
                if bad.any():
                    place = pinpoint(context.op, name, bad, observed, expected)
                    causes = _CAUSES_IN_TRITON if context.client.only_triton else _CAUSES
                    yield finding(kind, message, probe, cause=causes.get(kind), **place)
                    return


def _paired_weights(context: ProbeContext) -> list[str]:
    return [
        name
        for name, x in context.case(context.base).weights.items()
        if name in context.client.counterparts and x.is_floating_point()
    ]


def _with_finite(context: ProbeContext, case: Case, value: float) -> Outputs:
    """Return the oracle's outputs with a finite `value` in place of the planted one."""
    assert case.probe.plant is not None
    finite = case.probe.but(plant=Plant(input=case.probe.plant.input, value=value))
    with suppress(VoidProbe):
        return context.oracle.exact_cached(context.case(finite))
    return values(context.expected(finite.but(plant=None)))


def _faults(
    context: ProbeContext, case: Case, name: str, clean: Expected, expected: Tensor, observed: Tensor
) -> Iterator[tuple[Kind, Tensor, str]]:
    """Yield each way in which one output can mishandle the planted value, with the elements that do."""
    plant = case.probe.plant
    assert plant is not None
    planted = f"the {plant.value} in {plant.input}"
    reach = context.op.reach(case, name, expected != clean.value)
    extra = ~observed.isfinite() & expected.isfinite() & ~reach
    yield "invented_non_finite", extra, f"{planted} spreads to elements of {name} whose true value is finite"
    missing = observed.isfinite() & ~expected.isfinite()
    if missing.any():
        depends = torch.zeros_like(missing)
        for value in (-37.0, 37.0, math.copysign(_FAR, plant.value)):
            moved = _with_finite(context, case, value)[name]
            assert moved is not None
            depends |= clean.scores(moved) > THRESHOLD
        if math.isinf(plant.value) and moved is not None:
            # Where the result has a finite limit, as silu has at -inf, that limit is right as well.
            depends &= clean.scores(clean.value + (observed - moved)) > THRESHOLD
        yield "swallowed_non_finite", missing & depends, f"{name} is finite where it depends on {planted}"
    if context.op.reduced_length(case.probe.sizes) == 1 and not context.op.has_many_layers:
        changed = expected.isinf() & ~observed.isfinite() & (observed != expected)
        yield "invented_non_finite", changed, f"{name} turns {planted} into another non-finite value"
