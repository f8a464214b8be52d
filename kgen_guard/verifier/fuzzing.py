"""Random probes drawn from an op's schema, after arXiv 2606.20128. They vary everything at once."""

import math
import random
from collections.abc import Iterator

from kgen_guard.core.records import Pattern, Probe
from kgen_guard.gates.base import LAYOUTS, VALUE_PATTERNS
from kgen_guard.ops.base import Axis, Op
from kgen_guard.ops.patterns import derive_seed
from kgen_guard.ops.signature import Sizes
from kgen_guard.probing.context import ProbeContext
from kgen_guard.verifier.thresholds.probes import largest_level, largest_size, threshold_probes

_ILL_CONDITIONED: tuple[Pattern, ...] = ("offset", "cancelling")
_FAR_FROM_ZERO: tuple[Pattern, ...] = ("shifted", "huge", *_ILL_CONDITIONED)
_LARGEST_RANDOM_LEVEL = 1e9
_LONGEST_AXIS = 2**18
_LEVEL_STEP = 20
"""The pattern `near` reaches 5 times above and below its level, so levels this far apart leave no gap."""


def fuzz_probes(context: ProbeContext) -> Iterator[Probe]:
    """Yield probes round the candidate's thresholds, and then seeded random ones. A budget of 0 gives neither.

    With a fuzz seed, probes at the largest sizes and at all magnitudes follow.
    A larger budget only adds to them, and what a waived gate checks is not varied.
    """
    op, base, waived = context.op, context.base, context.settings.waive
    seed = base.seed if context.settings.fuzz_seed is None else context.settings.fuzz_seed
    if context.settings.fuzz:
        yield from threshold_probes(context, random.Random(derive_seed(seed, "thresholds")))
    for number in range(context.settings.fuzz):
        draw = random.Random(derive_seed(seed, "fuzz", number))
        dtype = base.dtype if "PRC-01" in waived else draw.choice(op.contract.dtypes)
        patterns = [*[base.pattern] * 4, *VALUE_PATTERNS, *op.extra_patterns]
        if "ORD-03" not in waived:
            patterns += _ILL_CONDITIONED
        if op.has_many_layers and dtype != "fp32":
            # Once a layer has rounded such values to a few bits, any later threshold is decided by chance.
            patterns = [pattern for pattern in patterns if pattern not in _FAR_FROM_ZERO]
        probe = base.but(
            seed=draw.getrandbits(31),
            dtype=dtype,
            pattern=draw.choice(patterns),
            target=draw.choice([None, None, *context.operands]) if len(context.operands) > 1 else None,
            variant=base.variant if op.signature.is_class else draw.choice([None, *op.variants]),
            moved_weights=bool(context.client.counterparts) and draw.random() < 0.7,
        )
        if "CMP-03" not in waived:
            sizes = _sizes(op, base.sizes, draw)
            probe = probe.but(sizes=sizes, layout=draw.choice([*["contiguous"] * 5, *LAYOUTS]))
        yield probe if context.settings.fuzz_seed is None else _widened(context, probe, draw)
    if context.settings.fuzz and context.settings.fuzz_seed is not None and op.contract.declared_ranges:
        yield from _largest_sizes(context)
        yield from _all_levels(context)


def _largest_sizes(context: ProbeContext) -> Iterator[Probe]:
    """Yield a probe with each axis at its largest, where a loop, grid or index that falls short is sure to show.

    Reduced axes are left out, since they take long to run along and ORD-01 varies their length.
    """
    op, base = context.op, context.base
    if "CMP-03" in context.settings.waive:
        return
    for name, axis in op.axes.items():
        size = min(largest_size(context, name), _LONGEST_AXIS)
        if size > axis.long and not axis.reduced and (sizes := op.resized(op.ragged, {name: size})):
            yield base.but(sizes=sizes)


def _all_levels(context: ProbeContext) -> Iterator[Probe]:
    """For an op of one operand, yield probes that between them hold values of every magnitude from 1 up."""
    if context.op.has_many_layers or len(context.operands) > 1 or not context.unconstrained:
        return
    level = min(largest_level(context, context.base.dtype), _LARGEST_RANDOM_LEVEL)
    while level > 1:
        yield context.base.but(pattern="near", level=float(f"{level:.3g}"))
        level /= _LEVEL_STEP


def _widened(context: ProbeContext, probe: Probe, draw: random.Random) -> Probe:
    """Sometimes move a probe to any accepted size or any magnitude, so that a policy finds no range that is safe."""
    op = context.op
    if op.axes and "CMP-03" not in context.settings.waive and draw.random() < 0.3:
        axis = draw.choice(list(op.axes))
        size = round(largest_size(context, axis) ** math.sqrt(draw.random()))
        probe = probe.but(sizes=op.resized(context.base.sizes, {axis: size}) or probe.sizes)
    if context.unconstrained and draw.random() < 0.3:
        level = min(largest_level(context, probe.dtype), _LARGEST_RANDOM_LEVEL) ** draw.random()
        probe = probe.but(pattern="near", level=float(f"{level:.3g}"))
    return probe


def _sizes(op: Op, base: Sizes, draw: random.Random) -> Sizes:
    """Draw every axis or, where the valid sizes are only inferred, some of them."""
    sizes = {name: _size(axis, draw) for name, axis in op.axes.items()}
    kept = dict(draw.sample(list(sizes.items()), min(1, len(sizes))))
    if op.contract.declared_ranges:
        return op.resized(sizes, kept) or base
    while len(kept) < len(sizes) and draw.random() < 0.7:
        name, size = draw.choice(list(sizes.items()))
        kept[name] = size
    return op.resized(base, kept) or base


def _size(axis: Axis, draw: random.Random) -> int:
    """Draw a size, mostly at or beside a power of two, since that is where tiles end."""
    size = 2 ** draw.uniform(0, min(axis.long, axis.limit).bit_length())
    if draw.random() < 0.6:
        size = 2 ** (int(size).bit_length() - 1) + draw.choice((-1, 0, 1, 1))
    return max(1, min(int(size), axis.long, axis.limit))
