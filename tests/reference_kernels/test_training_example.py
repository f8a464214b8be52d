"""examples/train.py, at a size that the emulator can afford."""

import json

import pytest

from support.example_runner import run_example

MEMBERS = ["linear_attention", "ssd", "gla", "gdn", "kda", "gdn2"]


@pytest.mark.slow
def test_every_member_follows_the_reference_and_is_plotted(tmp_path, device):
    size = ["--steps", "2", "--batch", "1", "--heads", "1", "--pairs", "3"]
    run_example("train.py", "--device", device, "--out", str(tmp_path), "--no-plot", *size)
    for member in MEMBERS:
        record = json.loads((tmp_path / f"{member}.json").read_text())
        assert (record["schema_version"], record["device"] == "emulated") == (1, device == "cpu")
        assert len(record["kernels"]["losses"]) == 2
        assert record["kernels"]["losses"] == pytest.approx(record["reference"]["losses"], rel=1e-2)

    pytest.importorskip("matplotlib")
    run_example("train.py", "--out", str(tmp_path), "--plot-only")
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("option", "message"), [("--steps=0", "must be positive"), ("--device=tpu", "not available")])
def test_a_bad_option_is_named(option, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example("train.py", "--no-plot", option)
    assert message in capsys.readouterr().err
