from collections.abc import Iterator

from kgen_guard.core.records import Finding, Probe
from kgen_guard.gates.base import VALUE_PATTERNS, Gate, pattern_hint
from kgen_guard.probing.context import ProbeContext


class Values(Gate):
    """The op's own inputs at its nominal size. Then signed, negative, positive, large, shifted, small, zero,
    sparse, spiky and huge values; each input alone large and zero; every way of calling the op; weights
    moved off their defaults; and each autotune config, in each declared dtype and with partial tiles. If
    no gate finds anything, seeded fuzz follows.
    """

    id = "CMP-01"
    title = "values"
    contract = "matches the float64 oracle over the op's whole domain"
    cost = 1

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        op, base = context.op, context.base
        yield base
        if context.client.counterparts:
            yield base.but(moved_weights=True)
        for variant in (*op.variants, op.default_variant):
            yield base.but(variant=variant, moved_weights=bool(context.client.counterparts))
        if len(context.operands) > 1:
            yield from (base.but(pattern=p, target=name) for p in ("large", "zero") for name in context.operands)
        yield from (base.but(pattern=pattern) for pattern in (*VALUE_PATTERNS, *op.extra_patterns))
        own = base.but(sizes=op.emulated, pattern="own", variant=op.default_variant)
        yield own
        if context.autotune_configs > 1:
            for probe in _for_each_config(context, own.but(pattern=base.pattern)):
                yield from (probe.but(config=number) for number in range(context.autotune_configs))
        if not context.settings.emulated:
            yield own.but(sizes=op.nominal)

    def hint(self, context: ProbeContext, probe: Probe, found: Finding) -> str | None:
        if probe.config is not None:
            return (
                f"It fails under autotune config {probe.config}, counting from 0: the grid must follow each config's "
                "block sizes, and a kernel that accumulates or works in place needs reset_to_zero or restore_value."
            )
        if probe.variant != context.base.variant and probe.pattern == context.base.pattern:
            return f"It fails when called {probe.variant or 'without the optional arguments'}."
        if probe.moved_weights:
            return "It is right only with the initial weights: one is ignored, indexed wrongly or copied in __init__."
        if probe.sizes != context.base.sizes:
            return "It is right at a small size and wrong at a larger one: look at what spans several tiles."
        return pattern_hint(context, found)


def _for_each_config(context: ProbeContext, own: Probe) -> Iterator[Probe]:
    """Yield the probes that are repeated under every autotune config."""
    op = context.op
    yield from (own.but(dtype=dtype) for dtype in op.contract.dtypes)
    # Sizes that still divide by 16 run the same compiled code, but leave any larger tile partly empty.
    if sizes := op.resized(own.sizes, {name: size - 16 for name, size in own.sizes.items() if size % 32 == 0}):
        yield own.but(sizes=sizes)
    for changes in op.usual:
        yield from context.resized(changes, dtype=op.fastest_dtype)
