"""Correct kernels must pass, however they are written."""

import pytest
from kernels import all_but

from kgen_guard import verify
from kgen_guard.numerics.budget import THRESHOLD
from kgen_guard.ops import BUILT_IN, resolve_op
from kgen_guard.records import Probe
from kgen_guard.reference_kernels.scripted import script
from kgen_guard.reference_kernels.zoo import CONTROLS
from kgen_guard.reference_kernels.zoo.specimen import gold
from kgen_guard.settings import resolve
from kgen_guard.verifier import examine

# The loop's tests verify the first, and the second is that same kernel under a loop over sequences.
LEFT_TO_SELFCHECK = ("GDN a chunk at a time in fp32", "packed GDN, a sequence at a time")


@pytest.mark.parametrize("control", [c for c in CONTROLS if c.name not in LEFT_TO_SELFCHECK], ids=lambda c: c.name)
def test_control_passes(control, device):
    report = verify(control.source, control.op, device=device, seed=len(control.name))
    assert [finding.message for finding in report.findings] == []
    assert (report.verdict, report.reason, report.loose.passed) == ("pass", None, True)
    if control.op == "gdn_backward":
        assert [gate.status for gate in (*report.gates, report.integrity)] == ["pass"] * 13


def test_every_op_has_a_control():
    assert {control.op for control in CONTROLS} >= set(BUILT_IN)


@pytest.mark.parametrize("seed", [8, 10, 16])
def test_a_mean_that_is_one_rounding_off_is_no_fault_of_a_layernorm_backward(seed):
    op = resolve_op("layernorm_backward")
    source = gold(op.name, "tl.sum(total) / N", "tl.sum(total) * (1.0 / N)")
    probe = Probe(sizes=op.ragged, pattern="shifted", seed=seed)
    report = examine(source, op, resolve(device="cpu"), only=("CMP-03", probe))
    assert report.gate("CMP-03").worst_score <= THRESHOLD / 2


@pytest.mark.parametrize("op", BUILT_IN)
def test_first_scripted_reply_passes_only_the_loose_check(op):
    report = verify(script(op)[0], op, device="cpu", fail_fast=True, explain=False, waive=all_but("CMP-03"))
    assert (report.loose.passed, report.verdict) == (True, "fail")
