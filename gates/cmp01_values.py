from collections.abc import Iterator
from itertools import product

from kgen_guard.core.records import Finding, Integers, Probe
from kgen_guard.gates.base import REPEATS_HINT, VALUE_PATTERNS, Gate, pattern_hint
from kgen_guard.ops.base import DROPOUT, THIRD_CALL
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.dropout import check_dropout
from kgen_guard.probing.evidence import Evidence

_INTEGER_HINTS = {
    "repeated": REPEATS_HINT,
    "ends": "It fails when {} holds only the first and the last of its valid values, many times each.",
    "sentinel": "It fails when {} marks entries as unused: they must count in no sum and in no divisor.",
    "shuffled": "It fails when {} is in another order: read it, and do not assume that it counts upwards.",
    "ragged": "It fails when the lengths in {} are unequal, and fill no tile.",
    "short": "It fails when the lengths in {} are shorter than a tile.",
    "empty": "It fails when {} leaves a segment empty.",
    "zero": "It fails when a length in {} is zero.",
    "signed": "It fails when {} is negative: division, remainder and shifts must round as torch's do.",
    "extreme": "It fails when {} holds the ends of its dtype's range.",
}


class Values(Gate):
    """The op's own inputs at the task's sizes. Then signed, negative, positive, large, shifted, small, zero,
    sparse, spiky and huge values; each input alone large, small and zero, or alone not small; every way of calling
    the op; weights moved off their defaults, and negated; each autotune config, in each declared dtype and with
    partial tiles; other valid indices and lengths; ties and exact halves; later calls of a module with state; and
    dropout's rate, scale and fresh masks. What the reference writes in place is compared too. Seeded fuzz follows
    all the gates.
    """

    id = "CMP-01"
    title = "values"
    contract = "matches the float64 oracle over the op's whole domain"
    cost = 1
    only_compares = True

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        op, base = context.op, context.base
        yield base
        if context.client.counterparts:
            yield base.but(moved_weights=True)
            yield base.but(moved_weights=True, negated_weights=True)
        for variant in (*op.variants, op.default_variant):
            yield base.but(variant=variant, moved_weights=bool(context.client.counterparts))
        if len(context.operands) > 1:
            yield from (base.but(pattern=p, target=name) for p in ("large", "zero") for name in context.operands)
            # If a norm's weight were small too, so would be its output, and a wrong epsilon would hide there.
            yield from (base.but(pattern="small", target=name) for name in context.unconstrained)
        if len(context.unconstrained) > 2:
            yield from (base.but(pattern="others_small", target=name) for name in context.unconstrained)
        yield from (base.but(pattern=pattern) for pattern in (*VALUE_PATTERNS, *op.extra_patterns))
        own = base.but(sizes=context.home, pattern="own", variant=op.default_variant)
        yield own
        if context.autotune_configs > 1:
            for probe in _for_each_config(context, own.but(pattern=base.pattern)):
                yield from (probe.but(config=number) for number in range(context.autotune_configs))
        for name, patterns in op.integer_patterns.items():
            for sizes, pattern in product(context.integer_sizes, patterns):
                yield base.but(sizes=sizes, integers=Integers(input=name, pattern=pattern))
        ragged = next((sizes for sizes in context.task_sizes if any(size % 128 for size in sizes.values())), None)
        for sizes in context.task_sizes:
            yield own.but(sizes=sizes)
            if sizes == ragged and not op.contract.declared_ranges:
                # Where a task's own sizes leave a tile partly empty, only values of one sign may show it.
                yield own.but(sizes=sizes, pattern="negative")

    def judge(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        return check_dropout(context, probe) if probe.variant == DROPOUT else context.check(probe)

    def hint(self, context: ProbeContext, probe: Probe, found: Finding) -> str | None:
        if probe.config is not None:
            return (
                f"It fails under autotune config {probe.config}, counting from 0: the grid must follow each config's "
                "block sizes, and a kernel that accumulates or works in place needs reset_to_zero or restore_value."
            )
        if probe.integers:
            return _INTEGER_HINTS[probe.integers.pattern].format(probe.integers.input)
        if probe.variant == DROPOUT:
            return None
        if probe.variant == THIRD_CALL:
            return "Its first call is right and a later one is not: it must keep the state that the reference keeps."
        if probe.variant != context.base.variant and probe.pattern == context.base.pattern:
            return f"It fails when called {probe.variant or 'without the optional arguments'}."
        if probe.negated_weights and context.passes(probe.but(negated_weights=False)):
            return "It takes a weight's sign for granted, as in moving a scale past a relu, a maximum or a clamp."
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
