from collections.abc import Iterator

from kgen_guard.core.records import Probe
from kgen_guard.gates.base import Gate
from kgen_guard.numerics.budget import THRESHOLD
from kgen_guard.probing.client import RunOptions
from kgen_guard.probing.comparison import pinpoint
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import Evidence, Note, bits, finding, holds_poison
from kgen_guard.probing.screening import of_incident
from kgen_guard.sandbox import sanitizer
from kgen_guard.sandbox.protocol import FINITE_POISON, NAN_POISON


class Memory(Gate):
    """Every buffer gets guard bands, and fresh memory two different fills, at friendly and at ragged sizes.
    In every call of every gate, inputs must stay intact, outputs must be on their device, and bands must
    be untouched. Emulation checks the bounds of each load and store. `--sanitize` adds compute-sanitizer.
    """

    id = "RES-01"
    title = "memory"
    contract = "stays in bounds, leaves its inputs intact, and writes all of its output on the right device"
    cost = 5

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        yield context.base
        yield context.base.but(sizes=context.op.ragged)

    def judge(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        fills = (RunOptions(poison=byte, guard_everything=True) for byte in (NAN_POISON, FINITE_POISON))
        first, second = (context.observe(probe, options=options) for options in fills)
        for name, want in context.expected(probe, tf32=bool(first.observation.tf32)).items():
            a, b = first.outputs[name], second.outputs[name]
            if want is None or a is None or b is None or a.dtype != b.dtype:
                continue
            if (unwritten := holds_poison(a, NAN_POISON) & holds_poison(b, FINITE_POISON)).any():
                cause = "A store is missing, or a mask or the grid is too small."
                place = pinpoint(context.op, name, unwritten, a, want.value)
                yield finding("unwritten_output", f"part of {name} is never written", probe, cause=cause, **place)
                return
            # Noise from atomics also changes bits, but by no more than the budget.
            moved = (bits(a) != bits(b)) & ~((a.double() - b.double()).abs() <= THRESHOLD * want.budget)
            if (moved := moved & ~(a.isnan() & b.isnan())).any():
                cause = "It reads past a tensor's end, or reads a torch.empty buffer before writing it."
                message = f"{name} depends on what unwritten or out-of-bounds memory holds"
                place = pinpoint(context.op, name, moved, a, want.value)
                yield finding("uninitialised_read", message, probe, cause=cause, **place)
                return
        if context.settings.sanitize and probe.sizes == context.op.ragged:
            yield from _sanitize(context, probe)


def _sanitize(context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
    """Run a probe under each of compute-sanitizer's tools, until one finds a fault."""
    if context.settings.emulated or sanitizer.program() is None:
        yield Note(f"not sanitized: that needs {'a GPU' if context.settings.emulated else 'compute-sanitizer'}")
        return
    for tool in sanitizer.TOOLS:
        incidents = context.client.sanitize(probe, context.case(probe), tool)
        yield Note(f"compute-sanitizer's {tool} reports {len(incidents) or 'no'} faults")
        if incidents:
            yield from (of_incident(incident, probe).model_copy(update={"gate": ""}) for incident in incidents)
            return
