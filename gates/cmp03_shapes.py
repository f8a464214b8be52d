from __future__ import annotations

import random
from collections.abc import Iterator

from kgen_guard.gates.base import Gate
from kgen_guard.judge.lab import Lab
from kgen_guard.records import Finding, Layout, Probe

_LAYOUTS: tuple[Layout, ...] = ("transposed", "sliced", "strided", "expanded", "misaligned")
_AROUND_TILES = (65, 127)
_FUZZ_PROBES = 2
_EDGES = "A mask, a masked load's `other`, a loop bound or the grid is wrong."


class Shapes(Gate):
    """All axes ragged at once; each axis at 1, one past and one short of a tile, at its longest, and one
    past the declared range; seeded random sizes. Transposed, sliced, strided, expanded and misaligned
    views. On a GPU with room, offsets past 2^31 and grids past 65,535.
    """

    id = "CMP-03"
    title = "shapes"
    contract = "right at every valid size and memory layout"

    def probes(self, lab: Lab) -> Iterator[Probe]:
        op, base = lab.op, lab.base
        yield base.but(sizes=op.base)
        yield base.but(sizes=op.ragged, moved_weights=bool(lab.subject.counterparts))
        if len(lab.operands) > 1:
            yield from (base.but(layout="transposed", target=name) for name in lab.operands)
        yield from (base.but(layout=layout) for layout in _LAYOUTS)
        for name, axis in op.axes.items():
            inside = [size for size in _AROUND_TILES if size < axis.long] or [axis.ragged]
            beyond = [axis.limit + 1] if axis.long == axis.limit else []
            for size in (1, *inside, axis.long, *beyond):
                yield from lab.resized({name: size})
        yield from lab.resized(dict.fromkeys(op.axes, 1))
        fuzz = random.Random(base.seed)
        for _ in range(_FUZZ_PROBES):
            sizes = {name: fuzz.randint(1, min(axis.limit, 2 * axis.ragged)) for name, axis in op.axes.items()}
            yield from lab.resized(sizes, seed=fuzz.getrandbits(31))
        for probe in (vast.but(seed=base.seed, pattern=base.pattern) for vast in op.vast):
            if lab.has_room_for(probe):
                yield probe
            elif not lab.settings.emulated:
                lab.ledger.note(f"the GPU has no room for {probe.describe()}")

    def hint(self, lab: Lab, found: Finding) -> str | None:
        probe = found.probe
        assert probe is not None
        if probe.repeats > 1:
            return "It fails only at a vast size: offsets must be int64, and grid axes 1 and 2 end at 65,535."
        if probe.layout == "misaligned":
            return "It assumes that its inputs are aligned to 16 bytes."
        if probe.layout != "contiguous":
            return "It assumes contiguous inputs: pass the strides, or call .contiguous() on every input."
        changed = [name for name, size in probe.sizes.items() if size != lab.base.sizes[name]]
        # Axes that were only halved, to make room for a long one, are not suspects.
        suspects = changed if len(changed) == 1 else [n for n in changed if lab.base.sizes[n] % probe.sizes[n]]
        advice = "Every size in the declared range must be accepted." if found.kind == "exception" else _EDGES
        if len(suspects) != 1 or probe.sizes == lab.op.ragged:
            return f"It fails at sizes that no tile divides. {advice}"
        (name,) = suspects
        if probe.sizes[name] == 1 and found.kind == "compile_error":
            return f"It fails when {name} is 1. Triton turns an integer argument of 1 into a constant."
        return f"It fails when {name} is {probe.sizes[name]}. {advice}"
