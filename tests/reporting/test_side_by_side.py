"""`kgen-guard report A B ...`, on made runs."""

import json
from xml.etree import ElementTree

import pytest

from kgen_guard.core.errors import UsageError
from kgen_guard.reporting import wording
from kgen_guard.reporting.readers import read_run, read_runs
from support import made_runs


@pytest.fixture
def folder(tmp_path):
    def make(name):
        (tmp_path / name).mkdir(parents=True)
        return tmp_path / name

    return make


def rates(study):
    return {tally.label: (tally.rates.loose.value, tally.rates.strict.value) for tally in study.tallies}


def test_each_audit_keeps_its_own_figures(folder):
    first = made_runs.audit(folder("ada"), {"1": "pass", "2": "missed", "3": "fail", "4": "hard", "5": "unusable"})
    second = made_runs.audit(folder("audit-bo-0123abcd"), {"1": "pass", "2": "inconclusive"}, source="bo")
    study = read_runs([first, second, first / "."])
    assert rates(study) == {"ada": (0.75, 0.25), "bo": (1, 1)} and study.notices == []
    assert study.tallies[0] == read_run(first).tallies[0].model_copy(update={"label": "ada"})


def test_loops_are_pooled_by_model_and_an_attempt_without_a_kernel_has_not_passed(folder):
    loops = [made_runs.loop(folder(f"loop{at}"), rounds) for at, rounds in enumerate([["fail", "pass"], ["missed"]])]
    study = read_runs([*loops, made_runs.two_models(folder("both"))])
    assert rates(study) == {"scripted": (1, 0.5), "careful (scripted)": (0.75, 0.75), "hasty (scripted)": (1, 0)}
    assert [attempt.name for attempt in study.attempts_of(study.tallies[0])] == ["softmax", "softmax #2"]


def test_runs_and_models_of_one_name_stay_apart(folder):
    audits = [made_runs.audit(folder(f"{name}/out"), {"1": "pass"}) for name in "ab"]
    assert list(rates(read_runs(audits))) == ["out", "out #2"]
    study = read_runs([made_runs.two_models(folder(name)) for name in ("old", "new")])
    assert list(rates(study))[::2] == ["careful (scripted) in old", "careful (scripted) in new"]


def test_what_makes_runs_unlike_is_said_in_the_notices_and_in_each_caption(folder):
    other = made_runs.REPORTS["pass"].model_copy(update={"op": "matmul"})
    first = made_runs.audit(folder("a"), {"1": "pass", "2": other}, allow=["tf32"], hardware="H200")
    study = read_runs([first, made_runs.audit(folder("b"), {"1": "pass"}, ended=False)])
    assert study.notices == [
        "The runs differ in hardware: H200 in a, emulated in b.",
        "The runs differ in allowances: tf32 in a, none in b.",
        "The models' kernels are not for the same tasks. Each rate is over that model's own kernels.",
        "b: The audit has not ended. These are its rows so far.",
    ]
    assert "The runs differ in hardware, allowances. Unfinished run." in wording.provenance(study)
    with pytest.raises(UsageError, match="a is strict, c is loose"):
        read_runs([first, made_runs.audit(folder("c"), {"1": "pass"}, checks="loose")])


def test_a_notice_that_every_run_has_is_given_once(folder):
    runs = [made_runs.audit(folder(name), {"1": "pass"}, ended=False) for name in "ab"]
    assert read_runs(runs).notices == ["All runs: The audit has not ended. These are its rows so far."]


def test_the_command_writes_every_format_and_leaves_the_runs_alone(cli, folder, tmp_path):
    runs = [made_runs.hostile(folder(kind), kind) for kind in ("audit", "loop", "compare")]
    runs.append(made_runs.audit(folder("empty"), {}, ended=False))
    assert cli("report", *runs, "--format", "all").returncode == 0
    out = tmp_path / "runs/side-by-side"
    assert len(list(out.iterdir())) == 5 and not any(list(run.glob("report.*")) for run in runs)
    study = json.loads((out / "report.json").read_text())
    assert (study["kind"], len(study["tallies"])) == ("runs", 4)
    assert ElementTree.parse(out / "report.xml").getroot().get("failures") == "3"
