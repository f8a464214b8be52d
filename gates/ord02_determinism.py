from __future__ import annotations

from collections.abc import Iterator

from kgen_guard.gates.base import Gate
from kgen_guard.judge.comparison import pinpoint
from kgen_guard.judge.evidence import Trial, bits, finding
from kgen_guard.judge.lab import Lab
from kgen_guard.records import Finding, Probe

_REPEATS = 3


class Determinism(Gate):
    """The same inputs in fresh, poisoned buffers, with other calls between, must give the same bits. New
    values at an old address must give a new result. In every call of every gate, an output may alias
    neither an input nor the previous output.
    """

    id = "ORD-02"
    title = "determinism"
    contract = "gives the same bits every time, in fresh buffers, and caches nothing"

    def probes(self, lab: Lab) -> Iterator[Probe]:
        yield lab.base
        yield lab.base.but(sizes=lab.op.home)
        for name in lab.reduced_axes[:1]:
            yield from lab.resized({name: lab.op.axes[name].long})

    def judge(self, lab: Lab, probe: Probe) -> list[Finding]:
        first, other = lab.observe(probe), probe.but(seed=probe.seed + 1)
        if probe.sizes == lab.base.sizes:
            reused, fresh = lab.observe(other, reuse_buffers=True), lab.observe(other)
            if _difference(lab, first, reused) is None and _difference(lab, first, fresh) is not None:
                message = "new values at the same address give the old result"
                cause = "A result is cached by pointer or by tensor identity."
                return [finding("stale_result", message, probe, cause=cause)]
            if found := _difference(lab, reused, fresh):
                return [found.model_copy(update={"probe": probe})]
        for _ in range(_REPEATS - 1):
            if found := _difference(lab, first, lab.observe(probe, take_turns=True)):
                return [found]
        return []


def _difference(lab: Lab, first: Trial, second: Trial) -> Finding | None:
    for name, before in first.outputs.items():
        after = second.outputs[name]
        if before is None or after is None or before.dtype != after.dtype:
            continue
        if (changed := bits(before) != bits(after)).any():
            return finding(
                "nondeterministic",
                f"{name} differs between two calls on the same inputs",
                first.probe,
                cause="Float atomics add in a varying order, programs race, or state is kept between calls.",
                **pinpoint(lab.op, name, changed, after, before),
            )
    return None
