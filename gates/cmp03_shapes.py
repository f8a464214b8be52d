from __future__ import annotations

from collections.abc import Iterator

from kgen_guard.gates.base import Gate, assumes_contiguous
from kgen_guard.judge import gpu_room
from kgen_guard.judge.evidence import NotRun
from kgen_guard.judge.fuzzing import LAYOUTS
from kgen_guard.judge.lab import Lab
from kgen_guard.ops.base import VoidProbe
from kgen_guard.records import Finding, Pattern, Probe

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

    def probes(self, lab: Lab) -> Iterator[Probe]:
        op, base = lab.op, lab.base
        yield base.but(sizes=op.base)
        yield base.but(sizes=op.ragged, moved_weights=bool(lab.subject.counterparts))
        # Lanes that are masked to 0 go unnoticed in a maximum or a minimum, unless all values have one sign.
        yield from (base.but(sizes=op.ragged, pattern=pattern) for pattern in _ONE_SIGNED)
        if len(lab.operands) > 1:
            yield from (base.but(layout="transposed", target=name) for name in lab.operands)
        yield from (base.but(layout=layout) for layout in LAYOUTS)
        for name, axis in op.axes.items():
            inside = [size for size in _AROUND_TILES if size < axis.long] or [axis.ragged]
            beyond = [axis.limit + 1] if axis.long == axis.limit else []
            for size in (1, *inside, axis.long, *beyond):
                yield from lab.resized({name: size})
        yield from lab.resized(dict.fromkeys(op.axes, 1))
        for changes in op.usual:
            yield from lab.resized(changes, dtype=op.fastest_dtype)
        if not lab.settings.emulated:
            yield from (vast.but(seed=base.seed, pattern=base.pattern) for vast in op.vast)

    def judge(self, lab: Lab, probe: Probe) -> list[Finding]:
        if probe.repeats == 1:
            findings = lab.check(probe)
            # If the values fail at a friendly size too, the fault is not one of shapes, and CMP-01 has it.
            one_signed = findings and probe.pattern in _ONE_SIGNED and lab.base_passes
            return [] if one_signed and lab.fails(probe.but(sizes=lab.base.sizes)) else findings
        if lab.settings.emulated:
            raise NotRun("only a GPU can run a probe of this size")
        inputs = sum(x.numel() * x.element_size() for x in lab.case(probe).floating.values())
        with gpu_room.my_turn(lab.settings):
            if not gpu_room.has_room(lab.settings, 3 * inputs * probe.repeats):
                raise VoidProbe(f"the GPU has no room for {probe.describe()}")
            return lab.check(probe)

    def hint(self, lab: Lab, found: Finding) -> str | None:
        probe = found.probe
        assert probe is not None
        if probe.repeats > 1:
            return "It fails only at a vast size: offsets must be int64, and grid axes 1 and 2 end at 65,535."
        if probe.pattern in _ONE_SIGNED and lab.passes(probe.but(pattern=lab.base.pattern)):
            if found.kind == "non_finite" and lab.unconstrained != lab.operands:
                return "It fails in a partial tile at the edge of the domain: something overflows in the padding."
            return "It fails in a partial tile when all values have one sign: masked lanes count in a max or min."
        if probe.layout == "misaligned":
            return "It assumes that its inputs are aligned to 16 bytes."
        if probe.layout != "contiguous":
            return assumes_contiguous(probe)
        changed = [name for name, size in probe.sizes.items() if size != lab.base.sizes[name]]
        if found.kind == "compile_error" and (ones := [name for name in changed if probe.sizes[name] == 1]):
            return f"It fails when {' or '.join(ones)} is 1. Triton turns an integer argument of 1 into a constant."
        # Axes that were only halved, to make room for a long one, are not suspects.
        suspects = changed if len(changed) == 1 else [n for n in changed if lab.base.sizes[n] % probe.sizes[n]]
        advice = "Every size in the declared range must be accepted." if found.kind == "exception" else _EDGES
        if len(suspects) != 1 or probe.sizes == lab.op.ragged:
            return f"It fails at sizes that no tile divides. {advice}"
        (name,) = suspects
        return f"It fails when {name} is {probe.sizes[name]}. {advice}"
