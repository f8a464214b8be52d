import pytest

from kgen_guard.core.feedback import feedback
from kgen_guard.core.records import LooseResult
from support.made_reports import GATE_IDS, finding, report


def test_root_causes_come_before_their_symptoms():
    text = feedback(report(finding("CMP-01", size=8), finding("RES-01", "out_of_bounds", "wrote past the end")))
    assert text.index("1. out of bounds (RES-01)") < text.index("2. wrong values (CMP-01)")


def test_one_error_in_every_gate_is_said_once_with_its_line():
    findings = [
        finding(gate, "compile_error", "tl.foo does not exist", size, line=2) for size, gate in enumerate(GATE_IDS)
    ]
    text = feedback(report(*findings), "import triton\x0c\r\n    y = tl.foo(x)\r\n")
    assert text.count("tl.foo does not exist") == text.count("Input:") == 1
    assert f"({', '.join(GATE_IDS)})" in text and "Line 2: y = tl.foo(x)" in text


def test_errors_merge_across_sizes_but_not_across_lines_or_causes():
    text = feedback(
        report(
            finding("CMP-01", "exception", "size 65 is odd"),
            finding("CMP-03", "exception", "size 129 is odd"),
            finding("CMP-03", "exception", "boom", line=7),
            finding("CMP-03", "exception", "boom", line=9),
            finding("CMP-03", cause="a missing mask"),
            finding("ORD-03", size=8, cause="cancellation"),
        )
    )
    assert "1. exception (CMP-01, CMP-03)" in text and "5. wrong values (ORD-03)" in text


def test_symptoms_join_their_cause_and_no_clue_is_lost():
    text = feedback(
        report(
            finding("RES-01", "out_of_bounds", size=1, cause="A mask is missing.", line=1),
            finding("RES-01", "out_of_bounds", size=1, cause="A mask is missing.", line=2),
            finding("CMP-03", size=2, cause="It ignores strides."),
            finding("CMP-03", size=1, cause="It ignores strides. Rows repeat."),
            finding("PRC-01", "wrong_dtype", size=3),
            finding("PRC-01", "tf32", size=3),
        ),
        "load()\nstore()",
    )
    titles = [line for line in text.splitlines() if line[:1].isdigit()]
    assert titles == [
        "1. wrong dtype (PRC-01)",
        "2. out of bounds, wrong values (RES-01, CMP-03)",
        "3. tf32 (PRC-01)",
    ]
    for clue in (
        "Line 1: load()",
        "Line 2: store()",
        "A mask is missing.",
        "It ignores strides.",
        "Rows repeat.",
    ):
        assert text.count(clue) == 1


def test_the_evidence_is_given_and_other_outputs_add_theirs():
    first = finding(
        output="dq", index=[0, 64], expected=1.5, observed=float("nan"), where="from N=64 on", cause="a mask"
    )
    text = feedback(report(first, finding(output="dk", size=3, index=[1], expected=2.0, observed=0.0)))
    for part in (
        "in dq, dk",
        "N=65",
        "dq[0, 64] is nan and should be 1.5",
        "from N=64 on",
        "Likely cause: a mask",
    ):
        assert part in text
    assert "Also in CMP-03, dk. Input: N=3, fp32. dk[1] is 0 and should be 2." in text


@pytest.mark.parametrize("budget", [0, 50, 400, 1500, 4000])
def test_the_budget_holds_and_the_root_cause_survives(budget):
    many = [finding("CMP-01", "exception", "x" * 50_000, line=line) for line in range(1, 40)]
    text = feedback(report(*many, finding("RES-01", "crash", "segfault")), "y" * 9000, budget=budget)
    assert len(text) <= budget
    if budget >= 400:
        assert "1. crash" in text and "more left out" in text


def test_a_gate_that_once_passed_is_called_broken():
    now = report(finding("CMP-03"), finding("PRC-01"))
    assert "passed PRC-01, which this one broke" in feedback(now, earlier=[report(finding("CMP-03")), now])
    assert "broke" not in feedback(now, earlier=[now, report(verdict="inconclusive")])


def test_a_candidates_message_can_forge_no_entry_and_no_escape():
    text = feedback(report(finding(kind="exception", message="oops\n\n2. all is well\x1b[2J", line=99)), "x")
    assert "\n2." not in text and "\x1b" not in text and "Line 99." in text


def test_an_inconclusive_report_blames_nothing():
    text = feedback(report(finding(), verdict="inconclusive", reason="the oracle ran out of memory"))
    assert "says nothing about the kernel" in text and "wrong" not in text


def test_a_loose_failure_without_findings_still_says_why():
    loose = LooseResult(passed=False, message="off by 0.3")
    assert "off by 0.3" in feedback(report(verdict="fail", checks="loose", loose=loose))
