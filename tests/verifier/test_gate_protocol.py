"""What `Gate.run` makes of the evidence that a gate yields."""

import torch

from kgen_guard.gates import REGISTRY, by_id
from kgen_guard.gates.base import Gate
from kgen_guard.ops.base import VoidProbe
from kgen_guard.probing.evidence import Note, Score, finding
from kgen_guard.sandbox.protocol import Incident
from support.in_process import context_for

STRAY = Incident(kind="out_of_bounds", message="a store lands past the end of x")


class Chatty(Gate):
    void = False

    def probes(self, context):
        yield context.base

    def judge(self, context, probe):
        context.observe(probe)
        yield from (
            Note("noted"),
            Score(2.0),
            finding("custom", "own", probe),
            finding("tf32", "other", probe, "PRC-01"),
        )
        if self.void:
            raise VoidProbe("no use")


def test_every_registered_gate_has_its_id():
    assert [by_id(gate_id.lower()).id for gate_id in REGISTRY] == list(REGISTRY)


def test_evidence_is_sorted_and_every_call_is_screened():
    context = context_for("relu", lambda x: x.relu(), [STRAY])
    result = Chatty().run(context, context.base)
    assert ([found.message for found in result.findings], result.notes, result.scores) == (["own"], ["noted"], [2.0])
    assert [(found.gate, found.kind) for found in result.routed] == [("PRC-01", "tf32"), ("RES-01", "out_of_bounds")]
    assert context.take_violations() == []


def test_a_void_probe_keeps_what_the_screening_found():
    context, gate = context_for("relu", lambda x: x.relu(), [STRAY]), Chatty()
    gate.void = True
    result = gate.run(context, context.base)
    assert (result.void, result.findings, result.routed[-1].kind) == ("no use", [], "out_of_bounds")


def test_a_probe_runs_once_for_all_gates_and_a_scratch_context_leaves_no_trace():
    context = context_for("relu", lambda x: torch.abs(x), [STRAY])
    assert context.scratch().fails(context.base) and context.take_violations() == []
    kinds = [by_id(gate).run(context, context.base).findings[0].kind for gate in ("CMP-01", "PRC-01")]
    assert (kinds, len(context.client.probes)) == (["wrong_values"] * 2, 2)
