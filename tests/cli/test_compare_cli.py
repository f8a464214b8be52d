"""`kgen-guard compare` on the scripted models, with the real verifier."""

import json

import pytest
from typer.testing import CliRunner

from kgen_guard.cli import app
from support.problems import saved

# Worked out from the scripts: of four samples, how many pass the loose check and the gates after each round.
PASSES = {
    "scripted:careful, strict feedback": [(4, 3), (4, 4), (4, 4)],
    "scripted:careful, loose feedback": [(4, 3), (4, 3), (4, 3)],
    "scripted:hasty, strict feedback": [(3, 0), (4, 1), (4, 3)],
    "scripted:hasty, loose feedback": [(3, 0), (4, 0), (4, 0)],
    "scripted:erratic, strict feedback": [(1, 1), (2, 2), (3, 2)],
    "scripted:erratic, loose feedback": [(1, 1), (2, 2), (3, 2)],
}


@pytest.mark.slow
def test_the_demo_gives_exactly_the_rates_of_its_scripts(cli, tmp_path, device):
    done = cli("compare", "--out", "demo", "--device", device, "--json")
    summary = json.loads(done.stdout)
    assert done.returncode == 0 and summary == json.loads((tmp_path / "demo/summary.json").read_text())
    assert [score["label"] for score in summary["scores"]] == list(PASSES)
    for score in summary["scores"]:
        passes = PASSES[score["label"]]
        assert [(4 * at["loose"]["value"], 4 * at["strict"]["value"]) for at in score["by_round"]] == passes
        loose, strict = passes[-1]
        assert [[at[name]["value"] for name in ("loose", "strict", "gap")] for at in score["pass_at_k"]] == [
            [loose / 4, strict / 4, (loose - strict) / 4],
            [1, strict > 0, strict == 0],
        ]
        assert score["scripted"] and (score["fast_p"] is None) == (device == "cpu")
        assert score["untimed"] == (score["outcomes"]["pass"] if device == "cpu" else 0)


def test_a_dry_run_takes_the_files_settings_unless_a_flag_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, 'models = "scripted"\nops = "softmax"\nsamples = 5\nverify.device = "tpu"\n', "study.toml")
    command = ["compare", "study.toml", "--dry-run"]
    assert "unknown device 'tpu'" in str(CliRunner().invoke(app, command).exception)
    done = CliRunner().invoke(app, [*command, "--device", "auto"])
    assert done.exit_code == 0 and "5 attempts and at most 10 kernels" in done.stdout
    assert not (tmp_path / "runs").exists()
