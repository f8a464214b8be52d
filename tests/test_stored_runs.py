"""Runs that a release left unfinished open and resume, under their default names and under `--out`."""

import hashlib
import json
import runpy
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from kgen_guard import Report
from kgen_guard.providers import resolve_model

STORED = Path(__file__).parent / "stored/v1"
WAIVED = ("CMP-02", "ORD-01", "ORD-02", "ORD-03", "PRC-01", "PRC-02", "EXC-01", "EXC-02", "RES-01", "RES-02")
WAIVERS = " ".join(f"--waive {gate}" for gate in WAIVED)
FEW_GATES = f"--device cpu --fuzz 0 {WAIVERS}"
# The commands that the release ran. The loops and the comparison had `--rounds 1`, and the audit lacked its last row.
COMMANDS = {
    "relu-scripted-e5332ce4": "loop --op relu --model scripted --device cpu",
    "problem-replay-replies-961e7c13": "loop --problem problem.py --model replay:replies --prompts prompts "
    f"--extra-gate gate.py:NeverNegative --allow tf32 --seed 3 --timeout 90 {FEW_GATES}",
    "audit-set.jsonl-77f2d07b": f"audit set.jsonl --jobs 1 {FEW_GATES}",
    "compare-dc2e6197": f"compare --model scripted:hasty --op relu --samples 1 --jobs 1 {FEW_GATES}",
}
SCRIPTED_LOOP, PROBLEM_LOOP, AUDIT, COMPARE = COMMANDS


@pytest.fixture(autouse=True)
def runs(tmp_path):
    shutil.copytree(STORED / "workdir", tmp_path, dirs_exist_ok=True)
    return tmp_path / "runs"


def first_rounds(folder):
    """The files of each first round, with their times, which show whether one was written again."""
    files = {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in folder.glob("**/round-01/*")}
    assert files
    return files


@pytest.mark.slow
@pytest.mark.parametrize("name", [SCRIPTED_LOOP, PROBLEM_LOOP])
def test_a_loop_resumes_in_its_default_folder(cli, runs, name):
    stored = first_rounds(runs / name)
    result = json.loads(cli(*COMMANDS[name].split(), "--json").stdout)
    assert result["folder"] == f"runs/{name}"
    assert [round["outcome"] for round in result["rounds"]] == ["fail", "pass"]
    assert first_rounds(runs / name) == stored


@pytest.mark.slow
def test_an_audit_resumes_in_its_default_folder(cli, runs, tmp_path):
    # The release's name for the folder depends on where the set is, so it has to be worked out for this place.
    job = json.dumps(json.loads((runs / AUDIT / "job.json").read_text()), separators=(",", ":"))
    digest = hashlib.sha256(f"{job}{tmp_path.resolve() / 'set.jsonl'}".encode()).hexdigest()
    folder = (runs / AUDIT).rename(runs / f"audit-set.jsonl-{digest[:8]}")
    stored = (folder / "rows.jsonl").read_bytes()
    summary = json.loads(cli(*COMMANDS[AUDIT].split(), "--json").stdout)
    assert (summary["folder"], summary["rows"], summary["verified_now"]) == (f"runs/{folder.name}", 3, 1)
    assert (summary["loose_pass_strict_pass"], summary["loose_pass_strict_fail"]) == (2, 1)
    assert (folder / "rows.jsonl").read_bytes().startswith(stored)


@pytest.mark.slow
def test_a_comparison_resumes_in_its_default_folder(cli, runs):
    stored = first_rounds(runs / COMPARE)
    summary = json.loads(cli(*COMMANDS[COMPARE].split(), "--rounds", 2, "--json").stdout)
    assert (summary["folder"], summary["complete"]) == (f"runs/{COMPARE}", True)
    assert [at["strict"]["value"] for at in summary["scores"][0]["by_round"]] == [0, 1]
    assert first_rounds(runs / COMPARE) == stored


@pytest.mark.parametrize("name", [SCRIPTED_LOOP, PROBLEM_LOOP, COMPARE])
def test_a_run_that_has_used_its_rounds_is_only_read_under_out(cli, runs, tmp_path, name):
    folder = (runs / name).rename(tmp_path / "moved")
    stored = first_rounds(folder)
    done = cli(*COMMANDS[name].split(), "--rounds", 1, "--out", "moved", "--json")
    assert json.loads(done.stdout)["folder"] == "moved"
    assert first_rounds(folder) == stored and not list(folder.glob("**/round-02"))


def test_an_audit_whose_rows_are_stored_is_only_read_under_out(cli, runs, tmp_path):
    rows = tmp_path / "set.jsonl"
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:2]))
    released = json.loads((runs / AUDIT / "summary.json").read_text())
    summary = json.loads(cli(*COMMANDS[AUDIT].split(), "--out", f"runs/{AUDIT}", "--json").stdout)
    assert summary.items() >= {**released, "verified_now": 0, "seconds": summary["seconds"]}.items()


@pytest.mark.parametrize("name", COMMANDS)
def test_report_opens_a_stored_run(cli, runs, name):
    done = cli("report", runs / name, "--format", "all", "--json")
    outcomes = [attempt["outcome"] for attempt in json.loads(done.stdout)["attempts"]]
    assert (done.returncode, outcomes) == (0, ["pass", "fail"] if name == AUDIT else ["fail"])
    assert {file.suffix for file in (runs / name).glob("report.*")} == {".html", ".json", ".csv", ".md", ".xml"}


def test_a_stored_replay_command_finds_the_same_fault(cli, tmp_path):
    found = Report.model_validate_json((tmp_path / "report.json").read_text()).findings[0]
    done = cli(*shlex.split(found.replay)[1:], "--json")
    (again,) = Report.model_validate_json(done.stdout).findings
    assert done.returncode == 1
    assert (again.gate, again.kind, again.probe) == (found.gate, found.kind, found.probe)
    assert (again.index, again.expected, again.observed) == (found.index, found.expected, found.observed)


def test_a_stored_pytest_file_fails_until_the_kernel_is_repaired(cli, tmp_path):
    written = runpy.run_path(str(tmp_path / "replayed.py"))

    def in_this_process(command, **_):
        assert command[1:3] == ["-m", "kgen_guard"]
        return cli(*command[3:])

    test = written["test_under_its_gate"]
    test.__globals__["subprocess"] = SimpleNamespace(run=in_this_process)
    with pytest.raises(AssertionError, match="strict verdict: FAIL"):
        test(["kernels/wrong.py"])
    test(["kernels/right.py"])


def test_scripted_models_keep_their_fingerprints():
    """Most cover the bundled kernels' text, so even a reworded comment there would orphan stored runs."""
    released = json.loads((STORED / "scripted_models.json").read_text())
    assert {name: resolve_model(*name.split()).fingerprint for name in released} == released
