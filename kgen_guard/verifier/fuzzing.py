"""Random probes drawn from an op's schema, after arXiv 2606.20128. They vary everything at once."""

from __future__ import annotations

import random
from collections.abc import Iterator

from kgen_guard.core.records import Layout, Pattern, Probe
from kgen_guard.ops.base import Axis
from kgen_guard.ops.patterns import derive_seed
from kgen_guard.probing.context import ProbeContext

VALUES: tuple[Pattern, ...] = (
    "own", "negative", "positive", "large", "shifted", "small", "zero", "sparse", "spiky", "huge",
)  # fmt: skip
LAYOUTS: tuple[Layout, ...] = ("transposed", "sliced", "strided", "expanded", "misaligned")
_ILL_CONDITIONED: tuple[Pattern, ...] = ("offset", "cancelling")
_FAR_FROM_ZERO: tuple[Pattern, ...] = ("shifted", "huge", *_ILL_CONDITIONED)


def fuzz_probes(context: ProbeContext) -> Iterator[Probe]:
    """The same for the same seed, and a larger budget only adds to them. What a waived gate owns is not varied."""
    op, base, waived = context.op, context.base, context.settings.waive
    for number in range(context.settings.fuzz):
        draw = random.Random(derive_seed(base.seed, "fuzz", number))
        dtype = base.dtype if "PRC-01" in waived else draw.choice(op.dtypes)
        patterns = [*[base.pattern] * 4, *VALUES, *op.extra_patterns, *(() if "ORD-03" in waived else _ILL_CONDITIONED)]
        if op.has_many_layers and dtype != "fp32":
            # Once a layer has rounded such values to a few bits, any later threshold is decided by chance.
            patterns = [pattern for pattern in patterns if pattern not in _FAR_FROM_ZERO]
        probe = base.but(
            seed=draw.getrandbits(31),
            dtype=dtype,
            pattern=draw.choice(patterns),
            target=draw.choice([None, None, *context.operands]) if len(context.operands) > 1 else None,
            variant=base.variant if op.is_module else draw.choice([None, *op.variants]),
            moved_weights=bool(context.client.counterparts) and draw.random() < 0.7,
        )
        if "CMP-03" not in waived:
            sizes = {name: _size(axis, draw) for name, axis in op.axes.items()}
            kept = dict(draw.sample(list(sizes.items()), min(1, len(sizes))))
            while op.is_module and len(kept) < len(sizes) and draw.random() < 0.7:
                kept |= dict([draw.choice(list(sizes.items()))])
            valid = op.resized(base.sizes if op.is_module else sizes, kept)
            probe = probe.but(sizes=valid or base.sizes, layout=draw.choice([*["contiguous"] * 5, *LAYOUTS]))
        yield probe


def _size(axis: Axis, draw: random.Random) -> int:
    """Mostly at or beside a power of two, since that is where tiles end."""
    size = 2 ** draw.uniform(0, min(axis.long, axis.limit).bit_length())
    if draw.random() < 0.6:
        size = 2 ** (int(size).bit_length() - 1) + draw.choice((-1, 0, 1, 1))
    return max(1, min(int(size), axis.long, axis.limit))
