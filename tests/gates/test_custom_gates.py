"""Gates that users write, alone and with an op of their own."""

import json
from pathlib import Path

import pytest

from kgen_guard import CustomGate, verify
from kgen_guard.gates import GATE_IDS
from kgen_guard.reference_kernels.zoo.case import gold
from support.kernels import HEADER, all_but, edited, failed

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_op.py"
SWIGLU = f"""{HEADER}
@triton.jit
def kernel(a_ptr, b_ptr, y_ptr, n):
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    a, b = tl.load(a_ptr + at, mask=at < n).to(tl.float32), tl.load(b_ptr + at, mask=at < n)
    tl.store(y_ptr + at, a * tl.sigmoid(a) * b, mask=at < n)


def swiglu(a, b):
    y = a.new_empty(a.shape)
    kernel[(triton.cdiv(a.numel(), 1024),)](a.contiguous(), b.contiguous(), y, a.numel())
    return y
"""


@pytest.mark.slow
def test_the_example_op_and_gate_pass_a_correct_kernel(cli, tmp_path, device):
    (tmp_path / "kernel.py").write_text(SWIGLU, encoding="utf-8")
    own = "--op", f"{EXAMPLE}:swiglu", "--extra-gate", f"{EXAMPLE}:ZeroStaysZero"
    result = cli("verify", "kernel.py", *own, "--device", device, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, len(report["gates"])) == (0, len(GATE_IDS) + 1)
    assert [report["gates"][-1][key] for key in ("id", "status", "probes")] == ["ZERO", "pass", 2]


@pytest.mark.slow
def test_a_users_gate_catches_what_the_twelve_allow_and_can_be_waived():
    source = edited(SWIGLU, ("(a) * b,", "(a) * b + 1e-30,"))
    options = {"device": "cpu", "extra_gates": [f"{EXAMPLE}:ZeroStaysZero"]}
    report = verify(source, f"{EXAMPLE}:swiglu", waive=all_but("CMP-01"), **options)
    assert failed(report) == {"ZERO"}
    assert "--extra-gate" in report.findings[0].replay and "own_op.py:swiglu" in report.findings[0].replay
    assert verify(source, f"{EXAMPLE}:swiglu", waive=[*all_but("CMP-01"), "zero"], **options).passed


def test_a_gate_that_only_varies_is_judged_by_the_oracle_and_a_broken_one_gives_no_verdict():
    class Odd(CustomGate):
        id = "ODD"

        def vary(self, base):
            return [base.but(sizes={"M": 2, "N": 333})]

    class Broken(CustomGate):
        id = "BROKEN"

        def check(self, inputs, outputs):
            return outputs["z"]

    wrong = gold("sum", "row, total)", "row, total + (N == 333))")
    assert failed(verify(wrong, "sum", device="cpu", waive=all_but(), extra_gates=[Odd])) == {"ODD"}
    report = verify(gold("sum"), "sum", device="cpu", waive=all_but(), extra_gates=[Broken()])
    assert (report.verdict, "Broken.check raises KeyError" in report.reason) == ("inconclusive", True)


@pytest.mark.slow
def test_an_audit_counts_a_users_op_and_gate(cli, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "a.py").write_text(edited(SWIGLU, ("(a) * b,", "(a) * b + 1e-30,")), encoding="utf-8")
    own = "--op", f"{EXAMPLE}:swiglu", "--extra-gate", f"{EXAMPLE}:ZeroStaysZero", "--waive", ",".join(all_but())
    summary = json.loads(cli("audit", "set", *own, "--device", "cpu", "--out", "set/out", "--json").stdout)
    assert (summary["rows"], summary["failing_by_gate"]["ZERO"]) == (1, 1)
