"""Spends a few more probes on a fault, to say whose it is, what causes it and how little shows it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

from kgen_guard.core.records import Finding, Probe
from kgen_guard.gates import by_id
from kgen_guard.gates.base import Gate, pattern_hint
from kgen_guard.numerics import signatures
from kgen_guard.numerics.budget import THRESHOLD
from kgen_guard.ops.base import VoidProbe
from kgen_guard.ops.loaders.kernelbench.problem import EVAL
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import NotRun, ProbeFailed, finding
from kgen_guard.toolchain.floats import rms
from kgen_guard.verifier.explain import hypotheses
from kgen_guard.verifier.explain.shrinking import Shrinker
from kgen_guard.verifier.loose import loose_check

_SMALLEST_TILE = 16


def attributed(context: ProbeContext, found: Finding) -> tuple[Gate, Finding]:
    """A random probe differs from the base in many ways. The one that its failure needs names the gate."""
    shrinker = Shrinker(context, by_id("CMP-01"), found)
    shrinker.towards_base()
    shrinker.sizes_towards_base()
    probe, base = shrinker.probe, context.base
    owners = {
        "CMP-01": probe.config is not None,
        "CMP-03": probe.sizes != base.sizes or probe.layout != base.layout,
        "PRC-01": probe.dtype != base.dtype,
        "ORD-03": probe.pattern in ("offset", "cancelling"),
    }
    return by_id(next((gate for gate, owns in owners.items() if owns), "CMP-01")), shrinker.found


def changes_with_calls(context: ProbeContext, findings: list[Finding]) -> list[Finding]:
    """A candidate that passed the loose check at first and fails it now keeps state between calls."""
    erratic = any(found.kind in ("out_of_bounds", "uninitialised_read", "background_work") for found in findings)
    sizes = context.op.emulated if context.settings.emulated else context.op.nominal
    if (
        erratic
        or context.client.abandoned
        or context.oracle.is_large(context.base.but(sizes=sizes))
        or context.op.base_variant == EVAL
    ):
        return []
    with suppress(NotRun, VoidProbe):
        if not any(loose_check(context, trials=1)[0].passed for _ in range(2)):
            message = "the inputs that it got right in its first call are wrong when they come again"
            return [finding("changes_with_calls", message, None, cause="It counts its calls, or keeps other state.")]
    return []


def explained(context: ProbeContext, gate: Gate, found: Finding) -> list[Finding]:
    """The finding with what has been learnt of its cause, and then that of the smallest failing probe."""
    if found.probe is None or context.oracle.is_large(found.probe):
        return [found]
    shrinker = Shrinker(context, gate, found)
    shrinker.towards_base()
    simplest = shrinker.found
    shrinker.smallest()
    clues: list[str] = []
    with suppress(VoidProbe, NotRun, ProbeFailed):
        clues += _from_values(context.aside(), simplest)
        clues = clues or [*_from_lengths(context.aside(), simplest)]
    clues += _from_shapes(context, simplest, shrinker)
    clues += filter(None, [pattern_hint(context, simplest)] if context.base_passes and not found.cause else [])
    clues = [clue for clue in clues if clue not in (found.cause or "")]
    found = found.model_copy(update={"cause": " ".join(filter(None, [*clues, found.cause])) or None})
    if shrinker.probe == found.probe:
        return [found]
    origin = {"gate": found.gate, "cause": found.cause, "shrunk_from": found.probe}
    return [found, shrinker.found.model_copy(update=origin)]


def _from_values(context: ProbeContext, found: Finding) -> Iterator[str]:
    assert found.probe is not None
    if found.kind not in ("wrong_values", "non_finite") or found.output is None or found.probe.repeats > 1:
        return
    run = context.observe(found.probe)
    observed, truth = run.outputs[found.output], context.truths(found.probe)[found.output]
    if observed is None or truth is None or not observed.is_floating_point():
        return
    if claim := hypotheses.explain(context, run.case, found.output, observed):
        yield claim
        return
    bad = truth.scores(observed) > THRESHOLD
    inputs = {name: x.double() for name, x in run.case.floating.items() if x.shape == observed.shape}
    if claim := signatures.recognise(observed.double(), truth.value, bad, inputs, found.probe):
        yield claim


def _from_lengths(context: ProbeContext, found: Finding) -> Iterator[str]:
    """A count that is off by one matters half as much when there are twice as many terms."""

    def error(probe: Probe) -> float:
        observed, truth = context.observe(probe).outputs[name], context.truths(probe)[name]
        assert observed is not None and truth is not None
        return rms(observed.double() - truth.value) / (rms(truth.value) or math.inf)

    probe, name = found.probe, found.output or ""
    if probe is None or found.kind != "wrong_values" or not name:
        return
    for axis in (axis for axis in context.reduced_axes if probe.sizes[axis] >= _SMALLEST_TILE):
        size, whole = probe.sizes[axis], error(probe)
        half = context.op.resized(probe.sizes, {axis: size // 2})
        if half and 0.1 < whole * size < 3 and abs(error(probe.but(sizes=half)) / whole - 2) < 0.2:
            yield f"The error is about 1 / {axis}, and halves when {axis} doubles: a count or divisor is off by one."


def _from_shapes(context: ProbeContext, simplest: Finding, shrinker: Shrinker) -> Iterator[str]:
    assert simplest.probe is not None
    if not context.base_passes and simplest.probe.sizes != context.base.sizes:
        return
    if simplest.probe.layout != "contiguous" and simplest.kind != "torch_arithmetic":
        yield by_id("CMP-03").hint(context, simplest) or ""
        return
    edges = {name: edge for name, edge in shrinker.edges.items() if edge[0] >= _SMALLEST_TILE}
    for name, (right, wrong) in edges.items():
        if simplest.kind in ("wrong_values", "non_finite") and context.op.axes[name].reduced:
            suspect = "what is carried from one tile to the next, such as a sum, a running maximum or its rescaling"
        else:
            suspect = "how the tiles after the first are launched, addressed or masked"
        yield f"It is right at {name}={right} and wrong at {name}={wrong}: look at {suspect}."
    smaller = all(size <= context.base.sizes[name] for name, size in shrinker.probe.sizes.items())
    if smaller and not edges and simplest.probe.sizes != context.base.sizes and simplest.kind == "wrong_values":
        yield "It is right where tiles are full and wrong where one is partial: masked lanes may take part."
