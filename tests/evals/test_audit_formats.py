"""Audits of trace folders and GPU MODE's tasks, and what they write for other tools."""

import json
import shutil

import pytest

from kgen_guard import UsageError, verify
from kgen_guard.core.candidate import CUDA_CPP, Candidate
from kgen_guard.core.records import LooseResult, Probe, Timing
from kgen_guard.core.settings import Settings
from kgen_guard.core.solution import Solution
from kgen_guard.evals.audit.inputs import InputSet
from kgen_guard.evals.audit.run import audit
from kgen_guard.evals.compare.experiment import Experiment
from kgen_guard.evals.compare.spec import Spec
from kgen_guard.evals.observer import Observer
from support.fake_pool import fake_scheduler
from support.formats import AXPY, EXAMPLES, PAGED_SUM, copied, definition, solution
from support.made_reports import finding, report
from support.problems import saved

SMALL = {"batch_size": 2, "num_pages": 8, "num_kv_indices": 5}
AT_THREE = finding().model_copy(update={"probe": Probe(sizes=SMALL | {"batch_size": 3})})
TIMING = Timing(device="H100", probe=Probe(sizes={}), baseline="reference", candidate_ms=0.5, baseline_ms=2)


def audited(inputs, out, settings=None, **options):
    """Audit kernels whose text says whether they are wrong. Returns the summary, and the steps that ran."""
    steps = []

    def answer(call, alone):
        steps.append(call)
        if call.task.report:
            return TIMING
        found = [AT_THREE] if "wrong" in call.task.candidate.source else []
        return report(*found, loose=LooseResult(passed=True, sizes=SMALL, max_abs_error=0.25))

    with fake_scheduler(answer, settings or Settings()) as scheduler:
        return audit(inputs, scheduler, Observer(), out=out, **options), steps


@pytest.fixture
def traces(tmp_path):
    root = tmp_path / "set"
    saved(root, json.dumps(definition()), "definitions/sum/paged_sum_ps4_d16.json")
    saved(root, (PAGED_SUM / "workload.jsonl").read_text(), "workloads/sum/paged_sum_ps4_d16.jsonl")
    statuses = {"right": ["PASSED"], "wrong": ["PASSED", "PASSED"], "wrong_too": ["PASSED", "TIMEOUT", "PASSED"]}
    lines = [{"definition": "paged_sum_ps4_d16", "solution": None, "evaluation": None}]
    for name, each in statuses.items():
        saved(root, solution(name, {"main.py": f"# {name}\n"}), f"solutions/me/{name}.json")
        lines += [lines[0] | {"solution": name, "evaluation": {"status": status}} for status in each]
    saved(root, "\r\n\r\n".join(map(json.dumps, lines)), "traces/sum/paged_sum_ps4_d16.jsonl")
    return root


def test_a_trace_folders_verdicts_are_compared_with_ours(traces, tmp_path):
    saved(traces, solution("lost", {"main.py": ""}).replace("ps4", "ps8"), "solutions/lost.json")
    lost, *found = InputSet(traces)
    assert "no problems named paged_sum_ps8_d16" in lost.error
    assert [row.recorded.status for row in found] == ["PASSED", "PASSED", "TIMEOUT"]
    summary, _ = audited(InputSet(traces), tmp_path / "out")
    assert (summary.recorded, summary.disagreements, summary.unusable) == (3, ["solutions/me/wrong.json"], 1)


def test_traces_name_the_workload_that_decided(traces, tmp_path):
    audited(InputSet(traces), tmp_path / "out", Settings(device="cuda:0", timed=True), traces=True)
    right, wrong, _ = map(json.loads, (tmp_path / "out/traces.jsonl").read_text().splitlines())
    assert (right["solution"], right["workload"]["uuid"], right["evaluation"]["status"]) == ("right", "small", "PASSED")
    assert right["evaluation"]["performance"] == {"latency_ms": 0.5, "reference_latency_ms": 2, "speedup_factor": 4}
    assert wrong["workload"]["axes"] == SMALL | {"batch_size": 3, "len_indptr": 4}
    assert wrong["evaluation"]["status"] == "INCORRECT_NUMERICAL" and "performance" not in wrong["evaluation"]


def test_a_damaged_trace_is_named(traces):
    saved(traces, "\n{", "traces/cut.jsonl")
    with pytest.raises(UsageError, match=r"cut\.jsonl, line 2: not valid JSON"):
        InputSet(traces)


def test_submissions_are_found_beside_and_below_their_task(tmp_path):
    saved(copied(AXPY, tmp_path), "# wrong\n", "solutions/wrong/empty.py")
    rows = [(row.id, row.op.name, row.recorded and row.recorded.passed) for row in InputSet(tmp_path)]
    assert rows == [("axpy/submission.py", "axpy", None), ("axpy/solutions/wrong/empty.py", "axpy", False)]


def test_plain_kernels_meet_definitions_and_tasks_by_name(tmp_path):
    for name in ("axpy/first.py", "paged_sum.py"):
        saved(tmp_path, "# kernel\n", name)
    assert [row.op.name for row in InputSet(tmp_path, EXAMPLES / "formats")] == ["paged_sum_ps4_d16", "axpy"]
    assert {row.op.name for row in InputSet(tmp_path, problem=AXPY)} == {"axpy"}


def test_a_comparison_takes_a_folder_of_them():
    spec = Spec(problems=[EXAMPLES / "formats"], models=["cmd:true"], feedback=["strict"])
    assert [task.record.name for task in Experiment(spec).tasks] == ["axpy", "paged_sum_ps4_d16"]


def test_an_id_that_looks_like_a_repeat_does_not_hide_a_failure(tmp_path):
    kernels = [("a", "right"), ("a", "wrong"), ("a #2", "right too"), ("line 5", "right")]
    lines = [json.dumps({"id": name, "kernel": kernel, "op": "softmax"}) for name, kernel in kernels]
    inputs = InputSet(saved(tmp_path, "\n".join([*lines, "{"]), "set.jsonl"))
    assert [row.id for row in inputs] == ["a", "a #2", "a #2 #2", "line 5", "line 5 #2"]
    summary, _ = audited(inputs, tmp_path / "out")
    assert (summary.loose_pass_strict_pass, summary.loose_pass_strict_fail, summary.unusable) == (3, 1, 1)


def test_stored_passes_are_timed_when_that_is_asked_for_and_the_time_is_kernelbenchs_runtime(tmp_path):
    lines = (json.dumps({"id": kernel, "kernel": kernel, "op": "softmax"}) for kernel in ("right", "wrong"))
    inputs, out = InputSet(saved(tmp_path, "\n".join(lines), "set.jsonl")), tmp_path / "out"
    audited(inputs, out, Settings(device="cuda:0"))
    timed = Settings(device="cuda:0", timed=True)
    assert [len(audited(inputs, out, timed, eval_results=True)[1]) for _ in range(2)] == [2, 0]
    results = json.loads((out / "eval_results.json").read_text())
    assert (results["right"][0]["runtime"], results["wrong"][0]["runtime"]) == (0.5, -1)


def test_a_solution_in_cuda_is_built_from_its_files_with_their_own_line_numbers():
    files = {
        "src/kernel.h": "#pragma once\nvoid launch();",
        "src/kernel.cu": '#include "kernel.h"\n#include <src/kernel.h>\nvoid launch() {}',
        "main.cpp": '#include <torch/extension.h>\n#include "src/kernel.h"\n// binds',
    }
    text = solution("cuda", files, "main.cpp::run", language="cuda", binding="torch")
    candidate = Candidate.of_solution(Solution.parse(text))
    assert candidate.unsupported is None and CUDA_CPP in candidate.languages()
    built = {}
    exec(candidate.source.partition("\n")[2].removesuffix(".run\n"), {"load_inline": built.update})
    assert built["cuda_sources"].count("void launch();") == built["cpp_sources"].count("void launch();") == 1
    assert '#line 3 "main.cpp"\n// binds' in built["cpp_sources"] and "<torch/extension.h>" in built["cpp_sources"]
    unbound = solution("cuda", files, "main.cpp::run", language="cuda")
    assert "from tvm_ffi.cpp import load_inline" in Candidate.of_solution(Solution.parse(unbound)).source
    other = solution("cuda", files, "main.cpp::run", language="cuda", binding="cffi")
    assert "bound with cffi" in Solution.parse(other).unsupported


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_a_solution_in_cuda_compiles_and_imports_without_a_gpu(tmp_path):
    binding = 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", launch); }'
    files = {
        "kernel.h": "#pragma once\n#define THREADS 32\nvoid launch();",
        "kernel.cu": '#include "kernel.h"\n__global__ void kernel() {}\nvoid launch() { kernel<<<1, THREADS>>>(); }',
        "main.cpp": f'#include <pybind11/pybind11.h>\n#include "kernel.h"\n{binding}',
    }
    text = solution("cuda", files, "main.cpp::forward", language="cuda", binding="torch")
    found = verify(saved(tmp_path, text, "solution.json"), PAGED_SUM, device="cpu")
    assert found.verdict == "inconclusive" and "compiles for sm_90, but only a GPU can run it" in found.reason
