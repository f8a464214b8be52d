from __future__ import annotations

from collections.abc import Iterator

from kgen_guard.gates.base import Gate
from kgen_guard.judge.comparison import pinpoint
from kgen_guard.judge.evidence import bits, finding, holds_poison
from kgen_guard.judge.lab import Lab
from kgen_guard.judge.screening import of_incident
from kgen_guard.numerics.budget import THRESHOLD
from kgen_guard.records import Finding, Probe
from kgen_guard.runner import sanitizer
from kgen_guard.runner.protocol import FINITE_POISON, NAN_POISON


class Memory(Gate):
    """Every buffer gets guard bands, and fresh memory two different fills, at friendly and at ragged sizes.
    In every call of every gate, inputs must stay intact, outputs must be on their device, and bands must
    be untouched. Emulation checks the bounds of each load and store. `--sanitize` adds compute-sanitizer.
    """

    id = "RES-01"
    title = "memory"
    contract = "stays in bounds, leaves its inputs intact, and writes all of its output on the right device"

    def probes(self, lab: Lab) -> Iterator[Probe]:
        yield lab.base
        yield lab.base.but(sizes=lab.op.ragged)

    def judge(self, lab: Lab, probe: Probe) -> list[Finding]:
        first, second = (lab.observe(probe, poison=byte, guard_everything=True) for byte in (NAN_POISON, FINITE_POISON))
        for name, truth in lab.truths(probe, tf32=bool(first.observation.tf32)).items():
            a, b = first.outputs[name], second.outputs[name]
            if truth is None or a is None or b is None or a.dtype != b.dtype:
                continue
            if (unwritten := holds_poison(a, NAN_POISON) & holds_poison(b, FINITE_POISON)).any():
                cause = "A store is missing, or a mask or the grid is too small."
                place = pinpoint(lab.op, name, unwritten, a, truth.value)
                return [finding("unwritten_output", f"part of {name} is never written", probe, cause=cause, **place)]
            # Noise from atomics also changes bits, but by no more than the budget.
            moved = (bits(a) != bits(b)) & ~((a.double() - b.double()).abs() <= THRESHOLD * truth.budget)
            if (moved := moved & ~(a.isnan() & b.isnan())).any():
                cause = "It reads past a tensor's end, or reads a torch.empty buffer before writing it."
                message = f"{name} depends on what unwritten or out-of-bounds memory holds"
                place = pinpoint(lab.op, name, moved, a, truth.value)
                return [finding("uninitialised_read", message, probe, cause=cause, **place)]
        return _sanitized(lab, probe) if lab.settings.sanitize and probe.sizes == lab.op.ragged else []


def _sanitized(lab: Lab, probe: Probe) -> list[Finding]:
    if lab.settings.emulated or sanitizer.program() is None:
        lab.ledger.note(f"not sanitized: that needs {'a GPU' if lab.settings.emulated else 'compute-sanitizer'}")
        return []
    for tool in sanitizer.TOOLS:
        incidents = lab.subject.sanitize(probe, lab.case(probe), tool)
        lab.ledger.note(f"compute-sanitizer's {tool} reports {len(incidents) or 'no'} faults")
        if incidents:
            return [of_incident(incident, probe) for incident in incidents]
    return []
