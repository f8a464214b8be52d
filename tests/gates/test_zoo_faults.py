"""Every planted fault is caught by the gate meant for it."""

import re
from functools import partial

import pytest

from kgen_guard import verify
from kgen_guard.core.feedback import first_fault
from kgen_guard.core.records import INTEGRITY
from kgen_guard.gates import GATE_IDS
from kgen_guard.reference_kernels.zoo import CONTROLS, FAULTS
from kgen_guard.reference_kernels.zoo.case import TIMING
from kgen_guard.verifier import gate_runner
from support.kernels import all_but, edited, failed

BY_NAME = {fault.name: fault for fault in FAULTS}
# Changing with calls is looked into only once another gate has failed.
ALSO_NEEDED = {"right for the first calls only": ["CMP-01"]}
ALSO_NEEDED["torch computes at the widths that are not the usual ones"] = ["CMP-03"]
# `make quick` runs one fault for each gate.
QUICK = {
    "a wrong leaky slope",
    "softmax's backward lacks a term",
    "strides are ignored",
    "long sums are checkpointed in half",
    "the output buffer is reused",
    "a one-pass variance",
    "the output is always fp32",
    "a row's sum is kept in the input's dtype",
    "relu swallows NaN",
    "subnormal inputs are cut off",
    "a store has no mask",
    "tiles too large for the target",
    "a cache by content",
}


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(fault, id=fault.name, marks=() if fault.name in QUICK else pytest.mark.slow)
        for fault in FAULTS
        if fault.gate != TIMING
    ],
)
def test_fault_is_caught_by_its_gate(fault, device, monkeypatch):
    if fault.gpu_only and device == "cpu":
        pytest.skip("only a GPU shows this fault")
    if fault.op == "gdn_backward":  # Emulating all five loose trials would take longer than the gate.
        monkeypatch.setattr(gate_runner, "loose_check", partial(gate_runner.loose_check, trials=1))
    waive = all_but(fault.gate, *ALSO_NEEDED.get(fault.name, []))
    options = {**fault.options, **({"timeout": 3.0} if "timeout" in fault.options and device == "cpu" else {})}
    report = verify(fault.source, fault.op, device=device, waive=waive, fail_fast=True, explain=False, **options)
    assert fault.gate in failed(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "a masked prefix poisons the running sum",
        "softmax's backward lacks a term",
        "padding counts in a maximum",
        "the output buffer is reused",
        "the output is always fp32",
        "a row's sum is kept in the input's dtype",
        "relu swallows NaN",
        "subnormal inputs are cut off",
        "a store has no mask",
        "a cache by content",
    ],
)
def test_a_narrow_fault_passes_the_loose_check_and_fails_no_other_gate(name):
    report = verify(BY_NAME[name].source, BY_NAME[name].op, device="cpu", explain=False)
    assert (report.loose.passed, failed(report)) == (True, {BY_NAME[name].gate})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "padding in an online softmax's denominator",
        "a wrong leaky slope",
        "silu with a doubled argument",
        "rmsnorm without the root",
        "gelu by its tanh approximation",
        "layernorm's variance divides by N - 1",
        "a module ignores a scale of ones",
        "strides are ignored",
        "padding counts in a variance",
        "cumsum forgets its carry",
        "there is no loop past 8,192",
        "fp32 goes through bf16",
    ],
)
def test_the_cause_is_named_from_evidence_alone(name):
    fault = BY_NAME[name]
    anonymous = re.sub(r"\b(\w+)_(kernel|of)\b", lambda match: f"k{sum(match[0].encode())}", fault.source)
    report = verify(anonymous, fault.op, device="cpu", waive=all_but("CMP-01", "CMP-03", "RES-01"))
    assert re.search(fault.told, first_fault(report, anonymous))
    assert not [note for note in report.notes if "incomplete" in note]


@pytest.mark.slow
def test_an_int8_quantiser_that_clamps_at_128_fails(device):
    (control,) = (control for control in CONTROLS if control.op.endswith(":to_int8"))
    overflowing = edited(control.source, ("-127.0, 127.0", "-127.0, 128.0"))
    report = verify(overflowing, control.op, device=device, waive=all_but("CMP-01"), fail_fast=True, explain=False)
    assert failed(report) == {"CMP-01"}


def test_the_zoo_is_whole():
    assert {fault.gate for fault in FAULTS} <= {*GATE_IDS, INTEGRITY, TIMING}
    assert len({one.name for one in (*CONTROLS, *FAULTS)}) == len(CONTROLS) + len(FAULTS)
    assert {BY_NAME[name].gate for name in QUICK} == {fault.gate for fault in FAULTS} - {TIMING}
    assert all(fault.told for fault in FAULTS)
