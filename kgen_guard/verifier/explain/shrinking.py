"""Takes a failing probe apart, to find the least that still fails in the same way."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import torch

from kgen_guard.core.records import Finding, Probe
from kgen_guard.ops.base import VoidProbe
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import NotRun, ProbeFailed

if TYPE_CHECKING:
    from kgen_guard.gates.base import Gate

_MOST_STEPS = 96
_STOPS_THE_WORKER = ("timeout", "crash", "resource_abuse")


class Shrinker:
    """`found` is always the finding of the smallest failing probe so far. Nothing here is filed with a gate."""

    def __init__(self, context: ProbeContext, gate: Gate, found: Finding) -> None:
        assert found.probe is not None
        self._context, self._gate = context, gate
        self.found, self.probe = found, found.probe
        self._steps = 0 if found.kind in _STOPS_THE_WORKER or found.probe.repeats > 1 else _MOST_STEPS
        self._right: list[Probe] = []
        self.edges: dict[str, tuple[int, int]] = {}
        """For some axes, a power of two that is right, and a size on the way to the next one that is wrong."""

    def towards_base(self) -> None:
        """Undo each difference from the base probe that the failure does not need."""
        base = self._context.base
        for field in ("sizes", "layout", "config", "dtype", "pattern", "variant", "moved_weights"):
            self._try(self.probe.but(**{field: getattr(base, field)}))
        if self.probe.pattern == base.pattern and self.probe.layout == base.layout:
            self._try(self.probe.but(target=None))
        elif self.probe.target is None and len(operands := self._context.operands) > 1:
            any(self._try(self.probe.but(target=name)) for name in operands)

    def sizes_towards_base(self) -> None:
        for name, size in self._context.base.sizes.items():
            if (sizes := self._context.op.resized(self.probe.sizes, {name: size})) is not None:
                self._try(self.probe.but(sizes=sizes))

    def smallest(self) -> None:
        """Reduced axes go first, while the others still give a fault many chances to show."""
        axes = self._context.op.axes
        for name in sorted(axes, key=lambda name: (not axes[name].reduced, -self.probe.sizes[name])):
            passing = 0
            for size in _ascending(self.probe.sizes[name]):
                if self._try_size(name, size):
                    break
                passing = size
            while (failing := self.probe.sizes[name]) - passing > 1 and self._steps:
                middle = (passing + failing) // 2
                passing = passing if self._try_size(name, middle) else middle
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
        if probe == self.probe or not self._steps or self._context.client.abandoned:
            return False
        self._steps -= 1
        context = self._context.aside()
        with suppress(VoidProbe, NotRun, torch.OutOfMemoryError):
            try:
                findings = self._gate.judge(context, probe)
            except ProbeFailed as failed:
                findings = [failed.finding]
            findings += [found for ledger in context.ledgers.values() for found in ledger.findings]
            for found in findings:
                if (found.kind, found.line) == (self.found.kind, self.found.line):
                    self.found, self.probe = found.model_copy(update={"probe": probe}), probe
                    return True
            self._right += [] if findings else [probe]
        return False


def _ascending(below: int) -> Iterator[int]:
    """Small sizes, then each power of two and its successor: a fault shows at or just past a tile's end."""
    sizes = [1, 2, 3, *(2**power + step for power in range(2, below.bit_length()) for step in (0, 1))]
    return (size for size in sizes if size < below)
