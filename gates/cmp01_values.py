from __future__ import annotations

from collections.abc import Iterator

from kgen_guard.gates.base import Gate, pattern_hint
from kgen_guard.judge.fuzzing import VALUES
from kgen_guard.judge.lab import Lab
from kgen_guard.records import Finding, Probe


class Values(Gate):
    """The op's own inputs at its own size. Then signed, negative, positive, large, shifted, small, zero,
    sparse, spiky and huge values; each input alone large and zero; every way of calling the op; weights
    moved off their defaults; and each autotune config, in each declared dtype and with partial tiles. If
    no gate finds anything, seeded fuzz follows.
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
        yield from (base.but(pattern=pattern) for pattern in (*VALUES, *op.extra_patterns))
        own = base.but(sizes=op.home, pattern="own", variant=op.base_variant if op.is_module else None)
        yield own
        if lab.autotune_configs > 1:
            for place in _for_each_config(lab, own.but(pattern=base.pattern)):
                yield from (place.but(config=number) for number in range(lab.autotune_configs))
        if not lab.settings.emulated:
            yield own.but(sizes=op.own)

    def hint(self, lab: Lab, found: Finding) -> str | None:
        probe = found.probe
        assert probe is not None
        if probe.config is not None:
            return (
                f"It fails under autotune config {probe.config}, counting from 0: the grid must follow each config's "
                "block sizes, and a kernel that accumulates or works in place needs reset_to_zero or restore_value."
            )
        if probe.variant != lab.base.variant and probe.pattern == lab.base.pattern:
            return f"It fails when called {probe.variant or 'without the optional arguments'}."
        if probe.moved_weights:
            return "It is right only with the initial weights: one is ignored, indexed wrongly or copied in __init__."
        if probe.sizes != lab.base.sizes:
            return "It is right at a small size and wrong at a larger one: look at what spans several tiles."
        return pattern_hint(lab, found)


def _for_each_config(lab: Lab, own: Probe) -> Iterator[Probe]:
    op = lab.op
    yield from (own.but(dtype=dtype) for dtype in op.dtypes)
    # Sizes that still divide by 16 run the same compiled code, but leave any larger tile partly empty.
    if sizes := op.resized(own.sizes, {name: size - 16 for name, size in own.sizes.items() if size % 32 == 0}):
        yield own.but(sizes=sizes)
    for changes in op.usual:
        yield from lab.resized(changes, dtype=op.fastest_dtype)
