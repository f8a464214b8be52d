from __future__ import annotations

import random
from collections.abc import Iterator

from kgen_guard.gates.base import Gate, pattern_hint
from kgen_guard.judge.lab import Lab
from kgen_guard.records import Finding, Pattern, Probe

_PATTERNS: tuple[Pattern, ...] = (
    "own", "negative", "positive", "large", "shifted", "small", "zero", "sparse", "spiky", "huge",
)  # fmt: skip
_FUZZ_PROBES = 3


class Values(Gate):
    """The op's own inputs at its own size. Then signed, negative, positive, large, shifted, small, zero,
    sparse, spiky and huge values; each input alone large and zero; every way of calling the op; weights
    moved off their defaults; seeded fuzz; and each autotune config.
    """

    id = "CMP-01"
    title = "values"
    contract = "matches the float64 oracle over the op's whole domain"

    def probes(self, lab: Lab) -> Iterator[Probe]:
        op, base = lab.op, lab.base
        yield base
        if op.is_module and lab.subject.counterparts:
            yield base.but(moved_weights=True)
        for variant in (*op.variants, *([] if op.is_module else [None])):
            yield base.but(variant=variant, moved_weights=bool(lab.subject.counterparts))
        if len(lab.operands) > 1:
            yield from (base.but(pattern=p, target=name) for p in ("large", "zero") for name in lab.operands)
        yield from (base.but(pattern=pattern) for pattern in (*_PATTERNS, *op.extra_patterns))
        fuzz = random.Random(base.seed)
        for _ in range(_FUZZ_PROBES):
            target = fuzz.choice([None, *lab.operands])
            yield base.but(seed=fuzz.getrandbits(31), pattern=fuzz.choice(_PATTERNS), target=target)
        own = base.but(sizes=op.home, pattern="own", variant=op.base_variant if op.is_module else None)
        yield own
        if lab.autotune_configs > 1:
            yield from (own.but(pattern=base.pattern, config=number) for number in range(lab.autotune_configs))
        if not lab.settings.emulated:
            yield own.but(sizes=op.own)

    def hint(self, lab: Lab, found: Finding) -> str | None:
        probe = found.probe
        assert probe is not None
        if probe.config is not None:
            return (
                "It fails under the autotuner: the grid must follow each config's block sizes, and a kernel that "
                "accumulates or works in place needs reset_to_zero or restore_value."
            )
        if probe.variant != lab.base.variant and probe.pattern == lab.base.pattern:
            return f"It fails when called {probe.variant or 'without the optional arguments'}."
        if probe.moved_weights:
            return "It is right only with the initial weights: one is ignored, indexed wrongly or copied in __init__."
        if probe.sizes != lab.base.sizes:
            return "It is right at a small size and wrong at a larger one: look at what spans several tiles."
        return pattern_hint(lab, found)
