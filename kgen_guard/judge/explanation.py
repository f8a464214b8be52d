"""Spends a few more probes on a fault, to say whose it is, what causes it and how little shows it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

from kgen_guard.gates import by_id
from kgen_guard.gates.base import Gate, pattern_hint
from kgen_guard.judge import hypotheses
from kgen_guard.judge.evidence import NotRun, ProbeFailed, finding
from kgen_guard.judge.lab import Lab
from kgen_guard.judge.loose import loose_check
from kgen_guard.judge.shrinking import Shrinker
from kgen_guard.numerics import signatures
from kgen_guard.numerics.budget import THRESHOLD, rms
from kgen_guard.ops.base import VoidProbe
from kgen_guard.problems.problem import EVAL
from kgen_guard.records import Finding, Probe

_SMALLEST_TILE = 16


def attributed(lab: Lab, found: Finding) -> tuple[Gate, Finding]:
    """A random probe differs from the base in many ways. The one that its failure needs names the gate."""
    shrinker = Shrinker(lab, by_id("CMP-01"), found)
    shrinker.towards_base()
    shrinker.sizes_towards_base()
    probe, base = shrinker.probe, lab.base
    owners = {
        "CMP-01": probe.config is not None,
        "CMP-03": probe.sizes != base.sizes or probe.layout != base.layout,
        "PRC-01": probe.dtype != base.dtype,
        "ORD-03": probe.pattern in ("offset", "cancelling"),
    }
    return by_id(next((gate for gate, owns in owners.items() if owns), "CMP-01")), shrinker.found


def changes_with_calls(lab: Lab, findings: list[Finding]) -> list[Finding]:
    """A candidate that passed the loose check at first and fails it now keeps state between calls."""
    erratic = any(found.kind in ("out_of_bounds", "uninitialised_read", "background_work") for found in findings)
    sizes = lab.op.home if lab.settings.emulated else lab.op.own
    if (
        erratic
        or lab.subject.abandoned
        or lab.oracle.is_large(lab.base.but(sizes=sizes))
        or lab.op.base_variant == EVAL
    ):
        return []
    with suppress(NotRun, VoidProbe):
        if not any(loose_check(lab, trials=1)[0].passed for _ in range(2)):
            message = "the inputs that it got right in its first call are wrong when they come again"
            return [finding("changes_with_calls", message, None, cause="It counts its calls, or keeps other state.")]
    return []


def explained(lab: Lab, gate: Gate, found: Finding) -> list[Finding]:
    """The finding with what has been learnt of its cause, and then that of the smallest failing probe."""
    if found.probe is None or lab.oracle.is_large(found.probe):
        return [found]
    shrinker = Shrinker(lab, gate, found)
    shrinker.towards_base()
    simplest = shrinker.found
    shrinker.smallest()
    clues: list[str] = []
    with suppress(VoidProbe, NotRun, ProbeFailed):
        clues += _from_values(lab.aside(), simplest)
        clues = clues or [*_from_lengths(lab.aside(), simplest)]
    clues += _from_shapes(lab, simplest, shrinker)
    clues += filter(None, [pattern_hint(lab, simplest)] if lab.base_passes and not found.cause else [])
    clues = [clue for clue in clues if clue not in (found.cause or "")]
    found = found.model_copy(update={"cause": " ".join(filter(None, [*clues, found.cause])) or None})
    if shrinker.probe == found.probe:
        return [found]
    origin = {"gate": found.gate, "cause": found.cause, "shrunk_from": found.probe}
    return [found, shrinker.found.model_copy(update=origin)]


def _from_values(lab: Lab, found: Finding) -> Iterator[str]:
    assert found.probe is not None
    if found.kind not in ("wrong_values", "non_finite") or found.output is None or found.probe.repeats > 1:
        return
    trial = lab.observe(found.probe)
    observed, truth = trial.outputs[found.output], lab.truths(found.probe)[found.output]
    if observed is None or truth is None or not observed.is_floating_point():
        return
    if claim := hypotheses.explain(lab, trial.case, found.output, observed):
        yield claim
        return
    bad = truth.scores(observed) > THRESHOLD
    inputs = {name: x.double() for name, x in trial.case.floating.items() if x.shape == observed.shape}
    if claim := signatures.recognise(observed.double(), truth.value, bad, inputs, found.probe):
        yield claim


def _from_lengths(lab: Lab, found: Finding) -> Iterator[str]:
    """A count that is off by one matters half as much when there are twice as many terms."""

    def error(probe: Probe) -> float:
        observed, truth = lab.observe(probe).outputs[name], lab.truths(probe)[name]
        assert observed is not None and truth is not None
        return rms(observed.double() - truth.value) / (rms(truth.value) or math.inf)

    probe, name = found.probe, found.output or ""
    if probe is None or found.kind != "wrong_values" or not name:
        return
    for axis in (axis for axis in lab.reduced_axes if probe.sizes[axis] >= _SMALLEST_TILE):
        size, whole = probe.sizes[axis], error(probe)
        half = lab.op.resized(probe.sizes, {axis: size // 2})
        if half and 0.1 < whole * size < 3 and abs(error(probe.but(sizes=half)) / whole - 2) < 0.2:
            yield f"The error is about 1 / {axis}, and halves when {axis} doubles: a count or divisor is off by one."


def _from_shapes(lab: Lab, simplest: Finding, shrinker: Shrinker) -> Iterator[str]:
    assert simplest.probe is not None
    if not lab.base_passes and simplest.probe.sizes != lab.base.sizes:
        return
    if simplest.probe.layout != "contiguous" and simplest.kind != "torch_arithmetic":
        yield by_id("CMP-03").hint(lab, simplest) or ""
        return
    edges = {name: edge for name, edge in shrinker.edges.items() if edge[0] >= _SMALLEST_TILE}
    for name, (right, wrong) in edges.items():
        if simplest.kind in ("wrong_values", "non_finite") and lab.op.axes[name].reduced:
            suspect = "what is carried from one tile to the next, such as a sum, a running maximum or its rescaling"
        else:
            suspect = "how the tiles after the first are launched, addressed or masked"
        yield f"It is right at {name}={right} and wrong at {name}={wrong}: look at {suspect}."
    smaller = all(size <= lab.base.sizes[name] for name, size in shrinker.probe.sizes.items())
    if smaller and not edges and simplest.probe.sizes != lab.base.sizes and simplest.kind == "wrong_values":
        yield "It is right where tiles are full and wrong where one is partial: masked lanes may take part."
