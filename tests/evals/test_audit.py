import json
import subprocess
import sys
import time

import psutil
import pytest

from kgen_guard import UsageError
from kgen_guard.evals.audit.inputs import InputSet
from kgen_guard.evals.audit.records import AuditRow
from kgen_guard.evals.audit.store import RowStore
from support.kernels import SOFTMAX, edited
from support.problems import AFFINE, AFFINE_KERNEL, saved

IGNORES_SCALE = edited(AFFINE_KERNEL, ("x * scale", "x"))
SWALLOWS_NAN = edited(AFFINE_KERNEL, ("tl.sigmoid(x * scale)", "tl.maximum(tl.sigmoid(x * scale), 0.0)"))


def rows(folder):
    return [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]


def test_a_kernelbench_run_gives_the_papers_figures(cli, tmp_path):
    saved(tmp_path, AFFINE, "KernelBench/level1/7_Affine.py")
    saved(tmp_path, "import os\nos._exit(9)\n", "KernelBench/level1/8_Dies.py")
    kernels = {(7, 0): AFFINE_KERNEL, (7, 1): IGNORES_SCALE, (7, 2): SWALLOWS_NAN, (7, 3): "x = (\n"}
    for (problem, sample), source in {**kernels, (8, 0): AFFINE_KERNEL, (9, 0): AFFINE_KERNEL}.items():
        saved(tmp_path, source, f"runs/r/level_1_problem_{problem}_sample_{sample}_kernel.py")
    saved(tmp_path, "{}", "runs/r/eval_results.json")
    command = ("audit", "runs/r", "--out", "out", "--device", "cpu", "--jobs", "1", "--eval-results")

    done = cli(*command, "--json")
    summary = json.loads(done.stdout)
    assert done.returncode == 1
    cells = [summary[f"loose_{a}_strict_{b}"] for a in ("pass", "fail") for b in ("pass", "fail")]
    assert (cells, summary["unusable"], summary["inconclusive"]) == ([1, 2, 0, 1], 2, 0)
    assert (summary["failing_by_gate"]["CMP-01"], summary["accepted_failing_by_gate"]["CMP-01"]) == (2, 1)
    assert "died with status 9" in done.stderr and "no problems numbered 9" in done.stderr
    results = json.loads((tmp_path / "out/eval_results.json").read_text())
    assert [(r["sample_id"], r["compiled"], r["correctness"]) for r in results["7"]] == [
        (0, True, True), (1, True, False), (2, True, False), (3, False, False),
    ]  # fmt: skip
    assert (tmp_path / "runs/r/eval_results.json").read_text() == "{}"

    again = cli(*command)
    assert "0 rows verified" in again.stdout and "with any violation          2 (66.7%)" in again.stdout
    assert "different job (seed: 0, not 1)" in cli(*command, "--seed", "1").stderr


def test_after_kill_9_no_finished_row_is_lost_or_repeated(cli, tmp_path):
    lines = (json.dumps({"id": n, "op": "softmax", "kernel": f"{SOFTMAX}# {n}\n"}) for n in range(12))
    saved(tmp_path, "\n".join(lines), "set.jsonl")
    arguments = ["audit", "set.jsonl", "--out", "out", "--device", "cpu", "--jobs", "1", "--checks", "loose"]
    with subprocess.Popen(
        [sys.executable, "-m", "kgen_guard", *arguments], cwd=tmp_path, stderr=subprocess.PIPE
    ) as run:
        while not run.stderr.readline().startswith(b"pass"):
            assert run.poll() is None
        family = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    before = (tmp_path / "out/rows.jsonl").read_bytes()
    while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family):
        time.sleep(0.05)

    summary = json.loads(cli(*arguments, "--json").stdout)
    assert 0 < before.count(b"\n") == 12 - summary["verified_now"] < 12
    assert (tmp_path / "out/rows.jsonl").read_bytes().startswith(before[: before.rindex(b"\n")])
    assert sorted(int(row["id"]) for row in rows(tmp_path / "out")) == list(range(12))


def test_kernels_pair_with_problems_by_name_and_folder(tmp_path):
    for level in ("level1", "level2"):
        saved(tmp_path, f"# {level}\n", f"problems/{level}/1_Same.py")
        saved(tmp_path, "x = 1\n", f"kernels/{level}/1_Same")
    saved(tmp_path, "x = 1\n", "kernels/2_Orphan.py")
    saved(tmp_path, "hello", "kernels/README.md")
    tasks = list(InputSet(tmp_path / "kernels", tmp_path / "problems"))
    assert [(task.id, task.problem) for task in tasks] == [
        ("2_Orphan.py", ""), ("level1/1_Same", "# level1\n"), ("level2/1_Same", "# level2\n"),
    ]  # fmt: skip
    assert "no problems named 2_Orphan.py" in tasks[0].error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_jsonl_as_people_save_it_names_each_bad_line(tmp_path, encoding):
    saved(tmp_path, "k = 2\n", "k.py")
    lines = [
        json.dumps({"id": "a", "kernel": "k = 1\r\n", "problem": "p\n"}),
        "",
        json.dumps({"task_id": "a", "kernel_path": "k.py", "reference_code": "p\n"}),
        json.dumps({"kernel": "k\n", "op": "nope"}),
        json.dumps({"problem": "p\n"}),
        "[1]",
        '{"kernel": "cut off',
    ]
    (tmp_path / "set.jsonl").write_bytes("\r\n".join(lines).encode(encoding))
    tasks = list(InputSet(tmp_path / "set.jsonl"))
    assert [(task.id, task.kernel, task.error) for task in tasks[:2]] == [
        ("a", "k = 1\n", None),
        ("a #2", "k = 2\n", None),
    ]
    causes = ["line 4: unknown op", "line 5: the row has no string", "line 6: each line", "line 7: not valid JSON"]
    assert [task.error[: len(cause)] for task, cause in zip(tasks[2:], causes, strict=True)] == causes


def test_a_folder_without_problems_is_refused(tmp_path):
    with pytest.raises(UsageError, match="--problems DIR or --op NAME"):
        InputSet(tmp_path)


def test_the_store_drops_a_torn_line_and_follows_changed_files(tmp_path):
    path = tmp_path / "rows.jsonl"
    RowStore(path).add(AuditRow(id="a", digest="1", error="old"))
    with path.open("a") as file:
        file.write('{"id": "b", "dig')
    store = RowStore(path)
    assert (store.has("a", "1"), store.has("a", "2"), store.has("a", "1", conclusive=True)) == (True, False, False)
    store.add(AuditRow(id="a", digest="2", error="new"))
    assert [row.error for row in RowStore(path).read(iter("ab"))] == ["new"]
    path.write_text("garbage\n")
    with pytest.raises(UsageError, match="line 1"):
        RowStore(path)
