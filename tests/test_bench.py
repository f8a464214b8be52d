"""`kgen-guard bench`: its options, its handling of fla, and its output."""

import json
import subprocess
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import pytest
import torch
from torch import Tensor

from kgen_guard.cli.bench import bench
from kgen_guard.errors import UsageError
from kgen_guard.ops import gdn_math
from kgen_guard.studies import bench as study

INPUTS = study.draw((1, 5, 2), 8, torch.float32, "cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": ["8,2048"]}, "three integers"),
        ({"shape": ["a,b,c"]}, "three integers"),
        ({"shape": ["1,0,1"]}, "positive"),
        ({"head_size": 129}, "from 1 to 128"),
        ({"dtype": "int8"}, "bf16, fp16, fp32"),
        ({}, "needs a CUDA GPU"),
    ],
)
def test_usage_errors(options: dict[str, Any], message: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match=message):
        bench(**options)


def test_the_command_loads_without_torch() -> None:
    code = "import sys, kgen_guard.cli.bench; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_floor_counts_each_input_and_gradient_once() -> None:
    gradients = gdn_math.backward(*INPUTS)[:5]
    assert study.least_traffic(INPUTS) == sum(x.nbytes for x in (*INPUTS, *gradients))


def install_fla(monkeypatch: pytest.MonkeyPatch, complaint: str) -> SimpleNamespace:
    """A stand-in for fla whose backward raises `complaint` until the guard is lifted."""
    guard = SimpleNamespace(TRITON_ABOVE_3_7_1=False)

    def refuse(gradient: Tensor) -> None:
        if not guard.TRITON_ABOVE_3_7_1:
            raise RuntimeError(complaint)

    def forward(**inputs: Any) -> tuple[Tensor, None]:
        output, _ = gdn_math.forward(**inputs)
        output.register_hook(refuse)
        return output, None

    monkeypatch.setattr(study, "find_spec", lambda name: object())
    monkeypatch.setitem(sys.modules, "fla", ModuleType("fla"))
    monkeypatch.setitem(sys.modules, "fla.ops.common.chunk_o", guard)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=forward))
    return guard


def test_the_hopper_guard_is_lifted_reported_and_put_back(monkeypatch: pytest.MonkeyPatch) -> None:
    guard = install_fla(monkeypatch, "Triton on Hopper GPUs produces incorrect results")
    peer = study.Peer()
    with peer.backward(INPUTS) as call:
        assert call is not None
        assert max(study.errors(call(), INPUTS).values()) < 1e-5
    assert not guard.TRITON_ABOVE_3_7_1
    assert ["guard was lifted" in note for note in peer.notes] == [True]


def test_another_failure_of_fla_is_a_note(monkeypatch: pytest.MonkeyPatch) -> None:
    install_fla(monkeypatch, "unsupported dtype")
    peer = study.Peer()
    with peer.backward(INPUTS) as call:
        assert call is None
    assert peer.notes == ["fla failed at B, T, H = (1, 5, 2): unsupported dtype"]


def test_output_without_fla(monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]) -> None:
    draw = study.draw
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Stand-in")
    monkeypatch.setattr(study, "find_spec", lambda name: None)
    monkeypatch.setattr(study, "draw", lambda shape, size, dtype, device: draw(shape, size, dtype, "cpu"))
    monkeypatch.setattr(study, "gdn_backward", gdn_math.backward)
    monkeypatch.setattr(study, "_median_ms", lambda call: 2.0)
    monkeypatch.setattr(study, "_device_ms", lambda call: 1.5)
    monkeypatch.setattr(study, "_copy_bandwidth", lambda: 1e6)

    bench(["1,5,2", "2,3,1"], head_size=8, dtype="fp32", json=True)
    result = json.loads(capsys.readouterr().out)
    assert result["schema_version"] == 1
    assert [(row["shape"], row["ratio"]) for row in result["timings"]] == [
        ([1, 5, 2], None),
        ([2, 3, 1], None),
    ]
    assert result["timings"][0]["floor_ms"] == pytest.approx(study.least_traffic(INPUTS) / 1e3)

    bench(["1,5,2"], head_size=8, dtype="fp32")
    text = capsys.readouterr().out
    assert "2.000" in text
    assert "1.500" in text
    assert "fla is not installed" in text


@pytest.mark.gpu
def test_gold_is_timed_and_accurate(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(study, "find_spec", lambda name: None)
    result = study.run([(2, 512, 4)])
    (timing,) = result.timings
    assert 0 < timing.floor_ms < timing.device_gold_ms < 2 * timing.gold_ms
    assert max(result.accuracy.gold.values()) < 5e-3
