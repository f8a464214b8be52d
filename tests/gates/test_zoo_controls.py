"""Correct kernels must pass, however they are written."""

import pytest

from kgen_guard import verify
from kgen_guard.core.candidate import Candidate
from kgen_guard.core.records import Probe
from kgen_guard.numerics.budget import THRESHOLD
from kgen_guard.ops.builtin import RECURRENCES
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.reference_kernels import GOLD_OPS
from kgen_guard.reference_kernels.scripted import script
from kgen_guard.reference_kernels.zoo import CONTROLS
from kgen_guard.reference_kernels.zoo.case import gold
from kgen_guard.reference_kernels.zoo.tasks import TASK_CONTROLS
from kgen_guard.verifier.evaluate import Task, evaluate
from kgen_guard.verifier.options import resolve
from support.kernels import all_but

# Each is slow to emulate. Below, each gold recurrence meets one hard probe instead.
LEFT_TO_SELFCHECK = (
    "GDN a chunk at a time in fp32",
    "packed GDN, a sequence at a time",
    *(f"gold {op}" for op in RECURRENCES if op != "gdn_backward"),
)


def replayed(source, op, gate, probe, **options):
    """Return the report of one gate on one probe."""
    return evaluate(Task(Candidate(source), op, resolve(device="cpu", **options), replay=(gate, probe))).report


@pytest.mark.parametrize(
    "control",
    [
        pytest.param(control, id=control.name, marks=() if control.name == "gold relu" else pytest.mark.slow)
        for control in CONTROLS
        if control.name not in LEFT_TO_SELFCHECK
    ],
)
def test_control_passes(control, device):
    report = verify(control.source, control.op, device=device, seed=len(control.name))
    assert [finding.message for finding in report.findings] == []
    assert (report.verdict, report.task.verdict, report.reason) == ("pass", "pass", None)
    # The loose check rejects some right kernels for these tasks: it has no place for a tie, a mask or a step.
    assert report.loose.passed or control in TASK_CONTROLS


def test_every_gold_kernel_is_a_control():
    assert {control.op for control in CONTROLS} >= set(GOLD_OPS)


@pytest.mark.parametrize("seed", [8, 10, 16])
def test_a_mean_that_is_one_rounding_off_is_no_fault_of_a_layernorm_backward(seed):
    op = resolve_op("layernorm_backward")
    source = gold(op.name, "tl.sum(total) / N", "tl.sum(total) * (1.0 / N)")
    probe = Probe(sizes=op.ragged, pattern="shifted", seed=seed)
    report = replayed(source, op, "CMP-03", probe)
    assert report.gate("CMP-03").worst_score <= THRESHOLD / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENCES)
def test_a_gold_recurrence_passes_a_hard_probe(name):
    op = resolve_op(name)
    sizes = {"B": 1, "T": 70, "H": 1, "K": 27, "V": 19}
    pattern, target = ("uneven", "g") if op.gates_by_channel else ("signed", None)
    probe = Probe(sizes=sizes, dtype="bf16", pattern=pattern, target=target, variant=op.base_variant)
    report = replayed(gold(name), op, "ORD-03", probe)
    assert [finding.message for finding in report.findings] == []
    assert report.gate("ORD-03").status == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("name", [op for op in RECURRENCES if op != "gdn_backward"])
def test_a_scripted_recurrence_first_fails_at_a_ragged_head_size(name):
    op, (faulty, right) = resolve_op(name), script(name)
    assert right == gold(name)
    probe = Probe(sizes=op.ragged | {"B": 1, "T": 5}, pattern="signed")
    report = replayed(faulty, op, "CMP-03", probe, explain=False)
    assert report.verdict == "fail"
    assert {finding.kind for finding in report.findings} <= {"non_finite", "wrong_values", "unwritten_output"}


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in GOLD_OPS if op == "gdn_backward" or op not in RECURRENCES])
def test_first_scripted_reply_passes_only_the_loose_check(op):
    report = verify(script(op)[0], op, device="cpu", fail_fast=True, explain=False, waive=all_but("CMP-03"))
    assert (report.loose.passed, report.verdict) == (True, "fail")
