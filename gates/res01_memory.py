from collections.abc import Iterator
from dataclasses import replace

import torch

from kgen_guard.core.records import Finding, Integers, Probe
from kgen_guard.core.text import one_line
from kgen_guard.gates.base import Gate
from kgen_guard.numerics.budget import THRESHOLD
from kgen_guard.probing.client import RunOptions
from kgen_guard.probing.comparison import pinpoint
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import Evidence, Note, finding, holds_poison
from kgen_guard.probing.screening import of_incident
from kgen_guard.sandbox import sanitizer
from kgen_guard.sandbox.protocol import FINITE_POISON, NAN_POISON, Edge

_SIDES: dict[Edge, str] = {"end": "past the end of", "start": "before the start of"}


class Memory(Gate):
    """Every buffer gets guard bands, and fresh memory two different fills, at friendly and at ragged sizes.
    Where integers select what is read, the rest of each input holds NaN.
    In every call of every gate, inputs must stay intact, outputs must be on their device, and bands must
    be untouched. Emulation checks the bounds of each load and store. On a GPU, tensors are also put against
    unmapped memory, and `--sanitize` adds compute-sanitizer.
    """

    id = "RES-01"
    title = "memory"
    contract = "stays in bounds, leaves its inputs intact, and writes all of its output on the right device"
    cost = 5

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        yield context.base
        yield context.base.but(sizes=context.op.ragged)
        # A read of one element too many leaves the last vector only if the tensor ends with a whole one.
        if whole_vectors := {name: size // 16 * 16 + 8 for name, size in context.op.ragged.items() if size > 16}:
            yield from context.resized(whole_vectors)
        if not context.op.integer_patterns:
            return
        for sizes in context.integer_sizes:
            poisoned = context.base.but(sizes=sizes, poison_unread=True)
            yield poisoned
            for name, patterns in context.op.integer_patterns.items():
                if "ragged" in patterns:
                    yield poisoned.but(integers=Integers(input=name, pattern="ragged"))

    def judge(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        if probe.poison_unread:
            yield from _reads_of_unread(context, probe)
            return
        fills = (RunOptions(poison=byte, guard_everything=True) for byte in (NAN_POISON, FINITE_POISON))
        first, second = (context.observe(probe, options=options) for options in fills)
        if first.observation.vector_read:
            yield Note(f"{one_line(first.observation.vector_read)}. No GPU faults inside a tensor's last vector")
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
            close = torch.isclose(a.double(), b.double(), rtol=0, atol=0, equal_nan=True)
            if (moved := ~close & ~((a.double() - b.double()).abs() <= THRESHOLD * want.budget)).any():
                cause = "It reads past a tensor's end, or reads a torch.empty buffer before writing it."
                message = f"{name} depends on what unwritten or out-of-bounds memory holds"
                place = pinpoint(context.op, name, moved, a, want.value)
                yield finding("uninitialised_read", message, probe, cause=cause, **place)
                return
        if context.settings.sanitize and probe.sizes == context.op.ragged:
            yield from _sanitize(context, probe)  # It goes first, since it names the line.
        elif probe.sizes == context.op.ragged and any("__shared__" in text for text in context.client.sources.values()):
            yield Note("It uses shared memory. A missing barrier shows only by chance, unless you pass --sanitize")
        if not context.settings.emulated and (found := _against_guard_pages(context, probe)):
            yield found


def _against_guard_pages(context: ProbeContext, probe: Probe) -> Finding | None:
    """Run a probe with unmapped memory after every tensor, and then before it."""
    client, case = context.client, context.case(probe)
    for edge, side in _SIDES.items():
        options = RunOptions(guard_everything=True, guard_page=edge)
        if not client.touches_guard_page(probe, case, options):
            continue
        if client.touches_guard_page(probe, case, replace(options, suppress=True)):
            return None  # It faults without the candidate's kernels too, so a library's may be to blame.
        cause = "A load lacks a mask or a bounds check. Even if its value is unused, it can crash the process."
        return finding("out_of_bounds", f"a kernel accesses memory {side} a tensor", probe, cause=cause)
    return None


def _reads_of_unread(context: ProbeContext, probe: Probe) -> Iterator[Finding]:
    """Check that NaN in what the reference never reads leaves the result alone."""
    found = context.outcome(probe).finding
    if found and context.passes(probe.but(poison_unread=False)):
        message = f"{found.output or 'the result'} depends on memory that the reference never reads"
        cause = (
            "A load past a length or of an unused page lacks a mask. Multiplying by 0 is not enough: 0 * NaN is NaN."
        )
        place = found.model_dump(include={"output", "index", "expected", "observed", "where"})
        yield finding("uninitialised_read", message, probe, cause=cause, **place)


def _sanitize(context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
    """Run a probe under each of compute-sanitizer's tools, until one finds a fault."""
    if context.settings.emulated or sanitizer.program() is None:
        yield Note(f"not sanitized: that needs {'a GPU' if context.settings.emulated else 'compute-sanitizer'}")
        return
    for tool in sanitizer.TOOLS:
        incidents, unjudged = context.client.sanitize(probe, context.case(probe), tool)
        for kernel in sorted(unjudged):
            yield Note(f"racecheck's races in {kernel} are not counted: it also finds them in sound specialised warps")
        if incidents or not unjudged:
            yield Note(f"compute-sanitizer's {tool} reports {len(incidents) or 'no'} faults")
        if incidents:
            yield from (of_incident(incident, probe).model_copy(update={"gate": ""}) for incident in incidents)
            return
