"""Every planted fault is caught by the gate meant for it, and `selfcheck` says so."""

import json
import re

import pytest

from kgen_guard import verify
from kgen_guard.core.feedback import first_fault
from kgen_guard.core.records import INTEGRITY
from kgen_guard.evals.selfcheck.calibration import smallest_caught
from kgen_guard.gates import GATE_IDS
from kgen_guard.reference_kernels.zoo import CONTROLS, FAULTS
from kgen_guard.reference_kernels.zoo.case import TIMING
from kgen_guard.verifier.options import resolve
from support.kernels import all_but, failed

BY_NAME = {fault.name: fault for fault in FAULTS}
# Changing with calls is looked into only once another gate has failed.
ALSO_NEEDED = {"right for the first calls only": ["CMP-01"]}


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault.gate != TIMING], ids=lambda fault: fault.name)
def test_fault_is_caught_by_its_gate(fault, device):
    if fault.gpu_only and device == "cpu":
        pytest.skip("only a GPU shows this fault")
    waive = all_but(fault.gate, *ALSO_NEEDED.get(fault.name, []))
    options = {**fault.options, **({"timeout": 3.0} if "timeout" in fault.options and device == "cpu" else {})}
    report = verify(fault.source, fault.op, device=device, waive=waive, fail_fast=True, explain=False, **options)
    assert fault.gate in failed(report)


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
    report = verify(BY_NAME[name].source, BY_NAME[name].op, device="cpu")
    assert (report.loose.passed, failed(report)) == (True, {BY_NAME[name].gate})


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


def test_the_zoo_is_whole():
    assert {fault.gate for fault in FAULTS} == {*GATE_IDS, INTEGRITY, TIMING}
    assert len({one.name for one in (*CONTROLS, *FAULTS)}) == len(CONTROLS) + len(FAULTS)
    assert all(fault.told for fault in FAULTS)


def test_injected_errors_are_caught_near_the_dtypes_precision():
    caught = smallest_caught("rmsnorm", resolve(device="cpu"))
    assert 2**-23 < caught["CMP-01"] <= 2**-17
    assert 2**-10 < caught["PRC-01"] <= 2**-6


def test_selfcheck_counts_what_it_runs(cli):
    result = cli("selfcheck", "--only", "leaky", "--seeds", 2, "--device", "cpu", "--jobs", 1, "--json")
    summary = json.loads(result.stdout)
    assert (result.returncode, summary["schema_version"], summary["passed"]) == (0, 1, True)
    counts = "controls", "controls_passed", "faults", "caught_by_loose", "caught_by_their_gate", "causes_named"
    assert [summary[name] for name in counts] == [1, 1, 1, 0, 1, 1]
    assert [outcome["seed"] for outcome in summary["outcomes"]] == [0, 1, 0]


def test_selfcheck_refuses_a_name_that_matches_nothing(cli):
    result = cli("selfcheck", "--only", "zebra", "--device", "cpu")
    assert (result.returncode, "no kernel of the zoo" in result.stderr) == (2, True)
