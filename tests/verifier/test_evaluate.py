import pytest

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import Probe, Timing
from kgen_guard.core.settings import Settings
from kgen_guard.ops.loaders import OpRef, resolve_op
from kgen_guard.ops.loaders.kernelbench import load_problem
from kgen_guard.verifier.evaluate import Evaluation, Task, evaluate
from kgen_guard.verifier.options import resolve
from kgen_guard.verifier.timing import baseline_of
from support.kernels import all_but, edited
from support.made_reports import finding, report
from support.problems import AFFINE, AFFINE_KERNEL

PASSED, FAILED = report(), report(finding("CMP-01"))
NO_ROOM = report(verdict="inconclusive", reason="any words", reason_code="out_of_memory")
TWICE = Timing(device="G", probe=Probe(sizes={}), baseline="gold", candidate_ms=1, baseline_ms=2)
CHEATED = TWICE.model_copy(update={"suspect": "wrong when timed", "findings": [finding("integrity")]})


class ScriptedRunner:
    def __init__(self, answers, shares_device=True):
        self.answers, self.shares_device, self.alone = list(answers), shares_device, []

    def run(self, step, task, alone):
        self.alone.append(alone)
        answer = self.answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return answer if isinstance(answer, Timing) else Evaluation(task.candidate, answer)


def task(verified=None, **settings):
    return Task(Candidate(""), OpRef.of("softmax"), Settings(device="cuda:0", timed=True, **settings), verified)


@pytest.mark.parametrize(
    ("answers", "alone", "verdict", "speedup", "untimed"),
    [
        ([PASSED, TWICE], [False, True], "pass", 2, None),
        ([PASSED, VerifierError("lost")], [False, True], "pass", 0, "lost"),
        ([PASSED, CHEATED], [False, True], "fail", 0, None),
        ([FAILED], [False], "fail", 0, None),
        ([NO_ROOM, PASSED, TWICE], [False, True, True], "pass", 2, None),
        ([PASSED.model_copy(update={"crowded": True}), FAILED], [False, True], "fail", 0, None),
        ([NO_ROOM, NO_ROOM], [False, True], "inconclusive", 0, None),
    ],
)
def test_timing_and_a_retry_for_memory_run_alone(answers, alone, verdict, speedup, untimed):
    runner = ScriptedRunner(answers)
    result = evaluate(task(), runner).report
    assert (runner.alone, result.verdict, result.speedup, result.untimed) == (alone, verdict, speedup, untimed)


def test_there_is_no_retry_on_a_gpu_that_is_not_shared():
    assert evaluate(task(), ScriptedRunner([NO_ROOM], shares_device=False)).report == NO_ROOM


def test_a_loose_pass_is_not_timed():
    assert evaluate(task(checks="loose"), ScriptedRunner([PASSED])).report.untimed == "only a strict pass is timed"


def test_a_task_with_a_report_is_only_timed():
    assert evaluate(task(PASSED), ScriptedRunner([TWICE])).report.timing == TWICE


def test_an_op_without_a_gold_kernel_is_timed_against_its_reference(monkeypatch):
    relu = resolve_op("relu")
    assert baseline_of(relu)[0] == "gold"
    monkeypatch.setattr("kgen_guard.verifier.timing.GOLD_OPS", ())
    name, baseline = baseline_of(relu)
    scope = {}
    exec(baseline.source, scope)
    assert (name, scope["relu"]) == ("the PyTorch reference", relu.function)


@pytest.mark.parametrize(
    ("edit", "verdict", "task", "loose_ran"),
    [
        (("tl.sigmoid(x * scale)", "tl.sigmoid(x + scale)"), "fail", "fail", False),
        (("x * scale)", "x * scale) + (n == BASE_ELEMENTS)"), "fail", "pass", True),
        (("        y = torch", "        assert x.numel() != BASE_ELEMENTS\n        y = torch"), "fail", "pass", True),
        (("import torch\n", "import nothing_of_this_name\n"), "fail", "fail", False),
    ],
    ids=["wrong everywhere", "wrong only when small", "raises only when small", "does not import"],
)
def test_a_small_probe_spares_the_loose_check_only_if_the_kernel_is_wrong_on_the_task(edit, verdict, task, loose_ran):
    op = load_problem(AFFINE, None, None)
    source = edited(AFFINE_KERNEL, edit).replace(
        "BASE_ELEMENTS", str(op.aligned["batch_size"] * op.aligned["out_features"])
    )
    settings = resolve(device="cpu", fail_fast=True, explain=False, waive=all_but("CMP-01", "CMP-03"), fuzz=0)
    report = evaluate(Task(Candidate(source), op, settings, small_first=True)).report
    assert (report.verdict, report.task.verdict, report.loose.passed) == (verdict, task, loose_ran)
    assert ("did not run" not in (report.loose.message or "")) == loose_ran
