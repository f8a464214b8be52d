"""Explains wrong values by finding a change to the inputs that would make them right.

Each hypothesis alters the case and runs the oracle on it. Nothing here looks at the candidate's source.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kgen_guard.ops.base import Case, VoidProbe
from kgen_guard.probing.context import ProbeContext
from kgen_guard.toolchain.floats import rms, roundoff_of

Hypothesis = tuple[str, Callable[[], Case]]
"""What the result would be "as if", and the case for which that is so."""

_MOST_WORK = 2**18
_MOST_HYPOTHESES = 160
_TILES = [2**power for power in range(4, 14)]


def best_hypothesis(context: ProbeContext, case: Case, name: str, observed: Tensor) -> str | None:
    """Return the first hypothesis that accounts for nearly all the error in one output."""
    expected = context.oracle.exact_cached(case)[name]
    if expected is None or not expected.is_floating_point() or context.op.work(case.probe.sizes) > _MOST_WORK:
        return None
    got = observed.double()
    error = _distance(got, expected)
    enough = min(max(error / 50, 2 * roundoff_of(observed.dtype)), error / 5)
    if not bool(got.isfinite().all()) or not rms(got) or _distance(got, expected * _factor(got, expected)) < enough:
        return None
    hypotheses = itertools.chain(_scalars(context, case), _tiles(context, case, name), _operands(case))
    scaled = None
    for claim, alter in itertools.islice(hypotheses, _MOST_HYPOTHESES):
        with suppress(VoidProbe):
            result = context.oracle.exact(alter())[name]
            if result is None or result.ndim != got.ndim:
                continue
            result = result[tuple(map(slice, got.shape))]
            if result.shape == got.shape and _distance(got, result) < enough:
                return f"The result is what it would be if {claim}."
            if result.shape == got.shape and _distance(got, result * (factor := _factor(got, result))) < enough:
                scaled = scaled or f"The result is {factor:.4g} times what it would be if {claim}."
    return scaled


def _distance(got: Tensor, other: Tensor) -> float:
    return float((got - other).norm() / got.norm())


def _factor(got: Tensor, other: Tensor) -> float:
    return float((got * other).sum() / other.square().sum())


def _scalars(context: ProbeContext, case: Case) -> Iterator[Hypothesis]:
    """Yield the hypotheses that a keyword argument is ignored or has another value."""
    defaults = context.op.scalars(replace(case, inputs={}))
    for name, value in context.op.scalars(case).items():
        if name in case.inputs:
            others = {key: x for key, x in case.inputs.items() if key != name}
            yield f"{name} were ignored", partial(replace, case, inputs=others)
        for other in (0.0, *(defaults.get(name, value) * factor for factor in (10, 0.1, 20, 100, 0.01, 1e3, 2, 0.5))):
            claim = f"{name} were {other:.3g} instead of {value:g}"
            yield claim, partial(replace, case, inputs={**case.inputs, name: other})
    for name, flag in case.inputs.items():
        if flag is True:
            yield f"{name} were ignored", partial(replace, case, inputs={**case.inputs, name: False})


def _operands(case: Case) -> Iterator[Hypothesis]:
    """Yield the hypotheses that an input is rounded, ignored, scaled or transposed."""

    def altered(name: str, change: Callable[[Tensor], Tensor]) -> Callable[[], Case]:
        return lambda: case.with_values({name: change(case.floating[name].double())})

    if case.probe.dtype == "fp32":
        for label, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
            yield f"the inputs were rounded to {label}", partial(case.mapped, partial(Tensor.to, dtype=dtype))
    for name in case.floating:
        yield f"{name} were ignored, as all zeros", altered(name, torch.zeros_like)
        yield f"{name} were ignored, as all ones", altered(name, torch.ones_like)
    for name, x in case.floating.items():
        if name in case.weights or not x.ndim:
            continue
        width = x.shape[-1]
        factors = {
            "doubled": 2.0,
            "halved": 0.5,
            "negated": -1.0,
            f"multiplied by sqrt({width}): a scale of 1 / sqrt({width}) is missing": math.sqrt(width),
            f"divided by sqrt({width}): a scale is applied twice": 1 / math.sqrt(width),
            "multiplied by ln 2: exp2 stands for exp": math.log(2),
            "divided by ln 2: exp stands for exp2": 1 / math.log(2),
        }
        for words, factor in factors.items():
            yield f"{name} were {words}", altered(name, partial(torch.mul, other=factor))
        if x.ndim > 1 and x.shape[-1] == x.shape[-2]:
            yield f"{name} were transposed", altered(name, lambda x: x.mT)


def _tiles(context: ProbeContext, case: Case, output: str) -> Iterator[Hypothesis]:
    """Yield the hypotheses that a reduced axis gains padding, or loses some of its tiles."""
    for axis in context.reduced_axes:
        size = case.probe.sizes[axis]
        for padded in sorted({-(-size // tile) * tile for tile in _TILES} - {size})[:7]:
            claim = f"{axis} were padded with zeros from {size} to {padded}, and the padding counted: "
            yield claim + "masked lanes take part in a reduction", partial(_window, context, case, axis, 0, padded)
        spans: dict[tuple[int, int], str] = {}
        for tile in (tile for tile in reversed(_TILES) if tile < size):
            last = (size - 1) // tile * tile
            which = "last partial tile" if size % tile else "last tile"
            ending = f"the {which} of {tile} along {axis} were left out"
            spans.setdefault((0, last), f"{ending}: a loop stops early")
            only = f"only the last tile of {tile} along {axis} counted: a sum is assigned, not accumulated"
            spans.setdefault((last, size), only)
            spans.setdefault((0, tile), f"only the first {tile} along {axis} counted: there is no loop over tiles")
        if size > 1:
            spans[0, size - 1] = f"the last element along {axis} were left out"
        for (start, stop), claim in spans.items():
            yield claim, partial(_window, context, case, axis, start, stop)


def _window(context: ProbeContext, case: Case, axis: str, start: int, stop: int) -> Case:
    """Return the case with `axis` cut to a range of positions. Those past its end hold zeros."""
    sizes = {**case.probe.sizes, axis: stop - start}
    if context.op.work(sizes) > 8 * _MOST_WORK:
        raise VoidProbe("too large")
    other = context.case(case.probe.but(sizes=sizes))
    values = {}
    for name, like in other.floating.items():
        x = case.floating[name]
        x = x[tuple(slice(start, stop) if a != b else slice(None) for a, b in zip(x.shape, like.shape, strict=True))]
        values[name] = torch.zeros(like.shape, dtype=x.dtype, device=x.device)
        values[name][tuple(map(slice, x.shape))] = x[tuple(map(slice, like.shape))]
    return replace(other, inputs=case.inputs).with_values(values)
