"""Ops and gates that users write."""

import json
import re
from pathlib import Path

import pytest
import torch

from kgen_guard import CustomGate, UsageError, define_op, verify
from kgen_guard.ops.loaders import resolve_op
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


def test_the_example_op_and_gate_pass_a_correct_kernel(cli, tmp_path, device):
    (tmp_path / "kernel.py").write_text(SWIGLU, encoding="utf-8")
    own = "--op", f"{EXAMPLE}:swiglu", "--extra-gate", f"{EXAMPLE}:ZeroStaysZero"
    result = cli("verify", "kernel.py", *own, "--device", device, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, len(report["gates"])) == (0, 13)
    assert [report["gates"][-1][key] for key in ("id", "status", "probes")] == ["ZERO", "pass", 2]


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


def test_an_audit_counts_a_users_op_and_gate(cli, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "a.py").write_text(edited(SWIGLU, ("(a) * b,", "(a) * b + 1e-30,")), encoding="utf-8")
    own = "--op", f"{EXAMPLE}:swiglu", "--extra-gate", f"{EXAMPLE}:ZeroStaysZero", "--waive", ",".join(all_but())
    summary = json.loads(cli("audit", "set", *own, "--device", "cpu", "--out", "set/out", "--json").stdout)
    assert (summary["rows"], summary["failing_by_gate"]["ZERO"]) == (1, 1)


@pytest.mark.parametrize(
    ("shapes", "function", "reduced", "contained_by"),
    [
        ("M N -> M N", lambda x: x.tanh(), "", "M N"),
        ("M N -> M N", lambda x: x.cumsum(1), "N", "M"),
        ("M N -> M N", lambda x: x - x.amax(0), "M", "N"),
        ("M N -> M", lambda x: x.argmax(1), "N", "M"),
        ("M N -> ", lambda x: x.sum(), "M N", ""),
    ],
)
def test_reduced_and_independent_axes_are_found_from_the_function(shapes, function, reduced, contained_by):
    def named(x):
        return function(x)

    op = define_op(shapes, {"M": 64, "N": 300})(named)
    assert " ".join(name for name, axis in op.axes.items() if axis.reduced) == reduced
    assert op.contained_by == contained_by


def test_indices_and_domains_stay_valid():
    @define_op("M N, M -> M", {"M": 40, "N": 300}, indices={"target": "N"}, dtypes=["fp32"])
    def cross_entropy(logits, target):
        return torch.nn.functional.cross_entropy(logits, target, reduction="none")

    @define_op("M N -> M", {"M": 40, "N": 300}, domains={"x": torch.abs})
    def sum(x):
        return x.abs().sum(1)

    assert verify(gold("cross_entropy"), cross_entropy, device="cpu").passed
    assert verify(gold("sum"), sum, device="cpu", waive=all_but("CMP-01")).passed


def test_two_ops_with_one_source_do_not_share_results():
    def scaled(factor):
        def relu(x):
            return x.relu() * factor

        return define_op("M N -> M N", {"M": 8, "N": 8})(relu)

    verdicts = [verify(gold("relu"), scaled(f), device="cpu", waive=all_but("CMP-01")).verdict for f in (1, 2)]
    assert verdicts == ["pass", "fail"]


@pytest.mark.parametrize(
    ("shapes", "sizes", "options", "message"),
    [
        ("M N", {"M": 4, "N": 4}, {}, "must read like"),
        ("M N, N -> M", {"M": 4, "N": 4}, {}, "takes 1 tensors"),
        ("M N -> M", {"M": 4}, {}, "each of M, N"),
        ("M N -> N", {"M": 8, "N": 8}, {}, "its shapes say [6]"),
        ("M -> M", {"M": 4}, {}, "it raises IndexError"),
        ("M N -> M", {"M": 4, "N": 4}, {"dtypes": ["fp8"]}, "dtypes must be"),
        ("M N -> M", {"M": 4, "N": 4}, {"domains": {"y": abs}}, "no argument y"),
        ("M N -> M", {"M": 2**30, "N": 2**30}, {}, "more than"),
    ],
)
def test_a_wrong_definition_is_refused_with_its_cause(shapes, sizes, options, message):
    def total(x):
        return x.sum(1)

    with pytest.raises(UsageError, match=re.escape(message)):
        define_op(shapes, sizes, **options)(total)


@pytest.mark.parametrize(
    ("text", "message"),
    [("x = 1\n", "defines no mine"), ("mine = 1\n", "is not an op"), ("\n1 / 0\n", "at line 2: ZeroDivisionError")],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "ops.py").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    with pytest.raises(UsageError, match=message):
        resolve_op(f"{tmp_path / 'ops.py'}:mine")
