"""Shrinks a failing probe to the smallest that still fails in the same way."""

from collections.abc import Iterator

from kgen_guard.core.records import Finding, Probe
from kgen_guard.gates.base import Gate
from kgen_guard.probing.context import ProbeContext

_MOST_STEPS = 96
_MOST_GUARD_PAGE_FAULTS = 4
"""Each costs a new worker."""
_STOPS_THE_WORKER = ("timeout", "crash", "resource_abuse")
_STATISTICAL = ("wrong_dropout",)
"""At a smaller size these go unseen, which does not make the kernel right there."""


class Shrinker:
    """Tries simpler probes under one gate. `probe` is the smallest so far that fails, and `found` its finding."""

    def __init__(self, context: ProbeContext, gate: Gate, found: Finding) -> None:
        assert found.probe is not None
        self._context, self._gate = context, gate
        self.found, self.probe = found, found.probe
        stays = found.kind in (*_STOPS_THE_WORKER, *_STATISTICAL) or found.probe.repeats > 1
        self._steps = 0 if stays else _MOST_STEPS
        self._right: list[Probe] = []
        self.edges: dict[str, tuple[int, int]] = {}
        """For some axes, a power of two that is right, and a size on the way to the next one that is wrong."""

    def towards_base(self) -> None:
        """Undo each difference from the base probe that the failure does not need."""
        base = self._context.base
        weights = ("negated_weights", "moved_weights")
        for field in ("sizes", "layout", "config", "dtype", "pattern", "variant", *weights, "integers"):
            self._try(self.probe.but(**{field: getattr(base, field)}))
        if self.probe.pattern == base.pattern and self.probe.layout == base.layout:
            self._try(self.probe.but(target=None))
        elif self.probe.target is None and len(operands := self._context.operands) > 1:
            for name in operands:
                if self._try(self.probe.but(target=name)):
                    break

    def sizes_towards_base(self) -> None:
        """Reset each axis to the base probe's size if the failure does not need another."""
        for name, size in self._context.base.sizes.items():
            if (sizes := self._context.op.resized(self.probe.sizes, {name: size})) is not None:
                self._try(self.probe.but(sizes=sizes))

    def smallest(self) -> None:
        """Search each axis for its smallest failing size. Reduced axes go first, while the others are still large."""
        axes = self._context.op.axes
        for name in sorted(axes, key=lambda name: (not axes[name].reduced, -self.probe.sizes[name])):
            passing = 0
            for size in _ascending(self.probe.sizes[name]):
                if self._try_size(name, size):
                    break
                passing = size
            while (failing := self.probe.sizes[name]) - passing > 1 and self._steps:
                middle = (passing + failing) // 2
                if not self._try_size(name, middle):
                    passing = middle
            tile = 1 << (failing - 1).bit_length() >> 1
            if self.probe.but(sizes={**self.probe.sizes, name: tile}) in self._right:
                self.edges[name] = (tile, failing)

    def _try_size(self, name: str, size: int) -> bool:
        now = self.probe.sizes
        sizes = self._context.op.resized(now, {name: size})
        if sizes is None or sizes[name] >= now[name] or any(sizes[other] > now[other] for other in now):
            return False
        return self._try(self.probe.but(sizes=sizes))

    def _try(self, probe: Probe) -> bool:
        """Adopt `probe` if it fails in the same way, and return whether it does."""
        if probe == self.probe or not self._steps or self._context.client.abandoned:
            return False
        client = self._context.client
        if client.guard_page_faults >= _MOST_GUARD_PAGE_FAULTS:
            return False
        if client.compiles_each_shape and probe.sizes not in (self.probe.sizes, self._context.base.sizes):
            return False
        self._steps -= 1
        result = self._gate.run(self._context.scratch(), probe)
        if result.void or result.not_run:
            return False
        findings = result.findings + result.routed
        for found in findings:
            if (found.kind, found.line) == (self.found.kind, self.found.line):
                self.found, self.probe = found.model_copy(update={"probe": probe}), probe
                return True
        if not findings:
            self._right.append(probe)
        return False


def _ascending(below: int) -> Iterator[int]:
    """Yield small sizes, then each power of two and its successor: a fault shows at or just past a tile's end."""
    sizes = [1, 2, 3, *(2**power + step for power in range(2, below.bit_length()) for step in (0, 1))]
    return (size for size in sizes if size < below)
