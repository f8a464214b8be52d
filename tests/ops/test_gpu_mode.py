"""GPU MODE's tasks as ops."""

import sys

import pytest
import torch

from kgen_guard import UsageError, repair_loop
from kgen_guard.core.records import Probe
from kgen_guard.numerics.oracle import Oracle
from kgen_guard.ops.loaders import OpRef, resolve_op
from kgen_guard.probing.comparison import against_oracle
from support.formats import AXPY, AXPY_KERNEL, copied
from support.kernels import all_but, edited

CPU = torch.device("cpu")


def packed(op, **fields):
    case = op.build(Probe(**fields), CPU)
    return case.packing.pack(case.inputs)


def test_the_listed_sizes_are_the_tasks_and_keep_their_other_arguments():
    op = resolve_op(AXPY / "task.yml")
    assert op.task_sizes == [{"size": 4096}, {"size": 127}, {"size": 1024}]
    alpha, x, y, output = packed(op, sizes={"size": 1024})
    assert alpha == -0.5 and x.shape == (1024,) and not torch.equal(x, y) and output.isnan().all()
    assert "task" not in sys.modules and "reference" not in sys.modules


def test_a_pattern_replaces_the_tasks_own_draws():
    _, x, y, _ = packed(resolve_op(AXPY), sizes={"size": 50}, pattern="zero", target="data[2]")
    assert x.all() and not y.any()


def test_a_size_that_the_task_needs_to_be_a_multiple_stays_one(tmp_path):
    folder = copied(AXPY, tmp_path, "reference.py", ("    generator =", "    assert size % 8 == 0\n    generator ="))
    (folder / "task.yml").write_text(edited((folder / "task.yml").read_text(), ("127", "120")))
    op = resolve_op(folder)
    assert op.ragged["size"] % 8 == 0 and op.resized(op.aligned, {"size": 65}) == {"size": 72}


def test_a_task_that_checks_properties_judges_values_itself(tmp_path):
    check = "def check_implementation(d, y): return y.abs().equal((d[0] * d[1] + d[2]).abs()), 'size'\n"
    folder = copied(AXPY, tmp_path, "reference.py", ("    return output\n", f"    return output\n{check}"))
    op = resolve_op(folder)
    case = op.build(Probe(sizes={"size": 9}), CPU)
    right = op.reference(case)["output"]
    assert [op.checker(case, {"output": y}) for y in (-right, 2 * right)] == [None, "the task's check says: size"]


def test_a_cast_that_the_reference_makes_in_any_dtype_is_within_budget_in_fp32(tmp_path):
    changes = ('"cuda", generator', '"cuda", dtype=torch.bfloat16, generator'), ("x + y", "x.float().bfloat16() + y")
    op = resolve_op(copied(AXPY, tmp_path, "reference.py", *changes))
    oracle = Oracle(op, "cpu")
    case = oracle.case(Probe(sizes={"size": 127}, dtype="fp32"))
    assert against_oracle(oracle, case, op.reference(case), False, 1e-2).finding is None


def test_a_task_as_windows_saves_it_is_the_same_task(tmp_path):
    folder = copied(AXPY, tmp_path, "task.yml", ('"size": 127, "alpha": 2.0', '"alpha": 2.0, "size": 127'))
    for file in folder.glob("*.*"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert OpRef.of(folder).files.digest == OpRef.of(AXPY).files.digest


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("task.yml", 'lang: "py"', "multi_gpu: true", "multi_gpu: a task on several GPUs"),
        ("task.yml", "tests:\n", "tests:\n\t", "line 8: not valid YAML"),
        ("task.yml", '"size": 1024', '"length": 1024', "tests.1 does not suit generate_input"),
        ("task.yml", '"source": "task.py"', '"source": "gone.py"', "files.1.source: .*gone.py does not exist"),
        ("task.yml", '{"name": "task.py", "source": "task.py"}', "task.py", "files.1: it must hold named fields"),
        ("reference.py", "def ref_kernel", "def kernel", "does not define ref_kernel"),
        ("reference.py", "import torch", "import aiter", "line 1 of reference.py: ModuleNotFoundError"),
        ("reference.py", "return alpha, x", "return object(), x", r"data\[0\] is a object"),
    ],
)
def test_an_unusable_task_is_refused_with_its_place_and_cause(tmp_path, file, old, new, message):
    with pytest.raises(UsageError, match=message):
        resolve_op(copied(AXPY, tmp_path, file, (old, new)))


def test_a_task_without_tests_says_so(tmp_path):
    misspelt = resolve_op(copied(AXPY, tmp_path, "task.yml", ("tests:", "test:")))
    assert "nothing under `tests`" in misspelt.warnings[-1] and not resolve_op(AXPY).warnings


@pytest.mark.parametrize(
    ("name", "message"),
    [("task.yml", "is empty"), ("calls.jsonl", "give their definition"), ("", "holds no definition.json or task.yml")],
)
def test_what_is_no_problem_is_refused_as_what_it_is(tmp_path, name, message):
    if name:
        (tmp_path / name).touch()
    with pytest.raises(UsageError, match=message):
        resolve_op(tmp_path / name)


@pytest.mark.slow
def test_the_loop_repairs_a_submission_that_builds_one_tests_alpha_in(tmp_path, device):
    replies, prompts = [edited(AXPY_KERNEL, ("alpha * x", "2.0 * x")), AXPY_KERNEL], []

    def model(prompt):
        prompts.append(prompt)
        return f"```python\n{replies.pop(0)}```"

    result = repair_loop(AXPY, model, out=tmp_path, device=device, waive=all_but("CMP-01", "integrity"), fuzz=0)
    assert [each.outcome for each in result.rounds] == ["fail", "pass"]
    assert "custom_kernel(data)" in prompts[0] and "alpha=-0.5" in prompts[1]
