from collections.abc import Iterator

import torch

from kgen_guard.core.records import Finding, Pattern, Probe
from kgen_guard.gates.base import LAYOUTS, Gate, assumes_contiguous
from kgen_guard.ops.base import VoidProbe
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import Evidence, NotRun

_ONE_SIGNED: tuple[Pattern, ...] = ("shifted", "positive")
_AROUND_TILES = (65, 127)
_EDGES = "A mask, a masked load's `other`, a loop bound or the grid is wrong."


class Shapes(Gate):
    """All axes ragged at once, also with values of one sign; each axis at 1, one past and one short of a
    tile, at its longest, and one past the declared range; sizes in common use. Transposed, sliced, strided,
    expanded and misaligned views. On a GPU with room, offsets past 2^31 and grids past 65,535.
    """

    id = "CMP-03"
    title = "shapes"
    contract = "right at every valid size and memory layout"
    cost = 7
    only_compares = True

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        op, base = context.op, context.base
        yield base.but(sizes=op.aligned)
        yield base.but(sizes=op.ragged, moved_weights=bool(context.client.counterparts))
        # Lanes that are masked to 0 go unnoticed in a maximum or a minimum, unless all values have one sign.
        yield from (base.but(sizes=op.ragged, pattern=pattern) for pattern in _ONE_SIGNED)
        if len(context.operands) > 1:
            yield from (base.but(layout="transposed", target=name) for name in context.operands)
        yield from (base.but(layout=layout) for layout in LAYOUTS)
        for name, axis in op.axes.items():
            inside = [size for size in _AROUND_TILES if size < axis.long] or [axis.ragged]
            beyond = [axis.limit + 1] if axis.long == axis.limit else []
            for size in (axis.long,) if context.client.compiles_each_shape else (1, *inside, axis.long, *beyond):
                yield from context.resized({name: size})
        yield from context.resized(dict.fromkeys(op.axes, 1))
        for changes in op.usual:
            yield from context.resized(changes, dtype=op.fastest_dtype)
        if not context.settings.emulated:
            yield from (huge.but(seed=base.seed, pattern=base.pattern) for huge in op.int64_offset)

    def judge(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        if probe.repeats > 1:
            yield from _at_int64_offsets(context, probe)
            return
        for evidence in context.check(probe):
            one_signed = isinstance(evidence, Finding) and probe.pattern in _ONE_SIGNED and context.base_passes
            # If the values fail at the base size too, the fault is not one of shapes, and CMP-01 reports it.
            if not (one_signed and context.fails(probe.but(sizes=context.base.sizes))):
                yield evidence

    def hint(self, context: ProbeContext, probe: Probe, found: Finding) -> str | None:
        if probe.repeats > 1:
            return "It fails only at a vast size: offsets must be int64, and grid axes 1 and 2 end at 65,535."
        if probe.pattern in _ONE_SIGNED and context.passes(probe.but(pattern=context.base.pattern)):
            if found.kind == "non_finite" and context.unconstrained != context.operands:
                return "It fails in a partial tile at the edge of the domain: something overflows in the padding."
            return "It fails in a partial tile when all values have one sign: masked lanes count in a max or min."
        if probe.layout == "misaligned":
            return "It assumes that its inputs are aligned to 16 bytes."
        if probe.layout != "contiguous":
            return assumes_contiguous(probe)
        changed = [name for name in context.op.axes if context.base.sizes[name] != probe.sizes[name]]
        ones = [name for name in changed if probe.sizes[name] == 1]
        if found.kind == "compile_error" and ones and context.client.only_triton:
            return f"It fails when {' or '.join(ones)} is 1. Triton turns an integer argument of 1 into a constant."
        # Axes that were only halved, to make room for a long one, are not suspects.
        suspects = changed if len(changed) == 1 else [n for n in changed if context.base.sizes[n] % probe.sizes[n]]
        advice = "Every size in the declared range must be accepted." if found.kind == "exception" else _EDGES
        if len(suspects) != 1 or probe.sizes == context.op.ragged:
            return f"It fails at sizes that no tile divides. {advice}"
        (name,) = suspects
        return f"It fails when {name} is {probe.sizes[name]}. {advice}"


def _at_int64_offsets(context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
    """Check a probe whose batch is repeated to gigabytes, if the GPU has room for it."""
    if context.settings.emulated:
        raise NotRun("only a GPU can run a probe of this size", "unsupported")
    inputs = sum(x.numel() * x.element_size() for x in context.case(probe).floating.values())
    needed = 3 * inputs * probe.repeats
    free, total = torch.cuda.mem_get_info(context.settings.device)
    if needed >= free:
        context.client.crowded |= needed < total
        raise VoidProbe(f"the GPU has no room for {probe.describe()}")
    yield from context.check(probe)
