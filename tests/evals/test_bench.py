"""`kgen-guard bench`: its options, its handling of the peers, and its output."""

import json
import math
import os
import subprocess
import sys
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import pytest
import torch
import typer
from torch import Tensor

from kgen_guard import reference_kernels
from kgen_guard.cli.bench import bench
from kgen_guard.core.errors import UsageError
from kgen_guard.evals.bench import contenders, meters, run, workload
from kgen_guard.evals.bench.records import Measurement, Plan
from kgen_guard.ops.builtin import recurrence_math
from kgen_guard.ops.builtin.recurrence import MEMBERS

FLA_NAMES = dict(zip(("linear_attn", "simple_gla", "gla", "gated_delta_rule", "kda", "gdn2"), MEMBERS, strict=True))
SMALL = {"head_size": 8, "dtype": "fp32"}
PLAN = Plan(ops=["gdn_backward"], shapes=[(1, 5, 2)], backends=["auto"], decay=0.05, peers=True, **SMALL)


class FakeBench:
    """A GPU, gold, fla and FlashQLA, all pretended. Gold's backward takes 2 ms, and a peer's as many as T."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch) -> None:
        self.installed = {"fla"}
        self.complaint = ""
        """What fla's backward raises until its guard is lifted."""
        self.guard = SimpleNamespace(TRITON_ABOVE_3_7_1=False)
        self.ms = 0.0
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Stand-in")
        monkeypatch.setattr(run, "_DEVICE", "cpu")
        monkeypatch.setattr(meters, "called_ms", self.time)
        monkeypatch.setattr(meters, "gpu_ms", lambda call: self.time(call) - 1)
        monkeypatch.setattr(meters, "peak_bytes", lambda call: 3 << 20)
        monkeypatch.setattr(meters, "copy_bandwidth", lambda: 1e6)
        monkeypatch.setattr(contenders, "find_spec", lambda name: name in self.installed)
        monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__version__="1.2"))
        monkeypatch.setitem(sys.modules, "fla.ops.common.chunk_o", self.guard)
        qla = SimpleNamespace(chunk_gated_delta_rule=partial(self.peer, "gdn_backward"))
        monkeypatch.setitem(sys.modules, "flash_qla", qla)
        for name, op in FLA_NAMES.items():
            module = SimpleNamespace(**{f"chunk_{name}": partial(self.fla, op)})
            monkeypatch.setitem(sys.modules, f"fla.ops.{name}", module)
            monkeypatch.setitem(vars(reference_kernels), f"chunk_{name}", partial(self.gold, op))

    def time(self, call: Any) -> float:
        self.ms = 0.0
        call()
        return self.ms

    def spend(self, ms: float) -> None:
        self.ms += ms

    def forward(self, op: str, ms: float, normalize: bool = True, **inputs: Tensor) -> tuple[Tensor, None]:
        assert normalize == (op != "linear_attention_backward")
        output, _ = MEMBERS[op].forward(**inputs)
        self.spend(1)
        output.register_hook(lambda gradient: self.spend(ms))
        return output, None

    def gold(self, op: str, backend: str, **inputs: Any) -> tuple[Tensor, None]:
        if backend == "native" and op != "gdn_backward":
            raise ValueError("no native kernel")
        return self.forward(op, 2, **inputs)

    def peer(self, op: str, **inputs: Any) -> tuple[Tensor, None]:
        return self.forward(op, inputs["q"].shape[1], **inputs)

    def fla(self, op: str, **inputs: Any) -> tuple[Tensor, None]:
        def refuse(gradient: Tensor) -> None:
            if self.complaint and not self.guard.TRITON_ABOVE_3_7_1:
                raise RuntimeError(self.complaint)

        assert (os.environ["FLA_FLASH_QLA"], os.environ["FLA_TILELANG"]) == ("0", "0")
        output, _ = self.peer(op, **inputs)
        output.register_hook(refuse)
        return output, None


@pytest.fixture
def fake(monkeypatch: pytest.MonkeyPatch) -> FakeBench:
    return FakeBench(monkeypatch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": ["8,2048"]}, "three integers"),
        ({"shape": ["a,b,c"]}, "three integers"),
        ({"shape": ["1,0,1"]}, "positive"),
        ({"op": ["softmax"]}, "op must be one of linear_attention_backward, .* not 'softmax'"),
        ({"backend": ["cuda"]}, "auto, triton, native"),
        ({"head_size": 257}, "from 1 to 256"),
        ({"dtype": "int8"}, "fp32, fp16, bf16"),
        ({"decay": -1.0}, "from 0 up"),
        ({"decay": math.nan}, "from 0 up"),
        ({"peer": ["torch"]}, "fla, flashqla, cudnn"),
        ({"group": 3}, "divisor of every H"),
        ({"group": 0}, "divisor of every H"),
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


@pytest.mark.parametrize("op", MEMBERS)
def test_the_floor_counts_each_input_and_gradient_once(op: str) -> None:
    work = workload.Workload.draw(op, (1, 5, 2), PLAN, "cpu")
    moved = (*work.inputs.values(), work.do, *work.both(MEMBERS[op].forward))
    assert work.least_traffic == sum(x.nbytes for x in moved)


def test_the_decay_has_the_strength_asked_for() -> None:
    weak, strong = (
        workload.Workload.draw("gla_backward", (1, 50, 2), PLAN.model_copy(update={"decay": decay}), "cpu").inputs["g"]
        for decay in (0.1, 10.0)
    )
    torch.testing.assert_close(strong, (100 * weak).clamp(min=-20))
    assert strong.min() == -20


def test_errors_are_those_of_the_first_tokens_of_the_timed_shape(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(workload, "COMPARED", (slice(2), slice(4)))
    work, forward = workload.Workload.draw("kda_backward", (3, 9, 2), PLAN, "cpu"), MEMBERS["kda_backward"].forward
    assert max(work.errors(forward).values()) < 1e-5
    expected = dict.fromkeys(("o", "dq", "dk", "dv", "dg", "dbeta"), 0.1)
    assert work.errors(lambda **x: [1.1 * forward(**x)[0]]) == pytest.approx(expected, rel=1e-3)
    assert set(work.errors(lambda **x: [math.nan * forward(**x)[0]]).values()) == {math.inf}


def test_every_member_is_measured_beside_its_peers(fake: FakeBench, capsys: pytest.CaptureFixture[str]) -> None:
    fake.installed.add("flash_qla")
    bench(["all"], ["1,4,2", "2,16,1"], as_json=True, **SMALL)
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert (result["schema_version"], result["complete"], result["notes"]) == (1, True, [])
    assert result["versions"]["fla"] == "1.2"
    assert result["measurements"][0]["ms"] == {"backward": 2, "gpu_backward": 1, "both": 3, "gpu_both": 2}
    assert max(max(one["errors"].values()) for one in result["measurements"]) < 1e-5
    assert [one["ratio"]["backward"] for one in result["speedups"][:2]] == [2, 8]
    means = {(one["op"], one["peer"]): one["ratio"]["backward"] for one in result["mean_speedups"]}
    assert means == pytest.approx({("gdn_backward", "FlashQLA"): 4} | {(op, "fla"): 4 for op in MEMBERS})
    assert "4.00x" in printed.err


def test_the_hopper_guard_is_lifted_reported_and_put_back(fake: FakeBench) -> None:
    fake.complaint, environment = "Triton on Hopper GPUs produces incorrect results", dict(os.environ)
    result = run.run(PLAN)
    assert [one.contender for one in result.measurements] == ["gold auto", "fla"]
    assert (fake.guard.TRITON_ABOVE_3_7_1, dict(os.environ)) == (False, environment)
    assert ["guard was lifted" in note for note in result.notes] == [True]


def test_a_peers_failure_is_a_note_and_the_others_are_measured(fake: FakeBench) -> None:
    fake.complaint, fake.installed = "unsupported dtype", {"fla", "flash_qla"}
    events: list[run.Event] = []
    result = run.run(PLAN, events.append)
    assert result.notes == ["fla failed on gdn_backward at B, T, H = (1, 5, 2): RuntimeError: unsupported dtype"]
    assert events == [*result.notes, *result.measurements, *result.speedups]
    assert (result.complete, result.speedups[0].peer) == (True, "FlashQLA")


def test_golds_failure_sets_the_exit_status_after_the_rest(fake: FakeBench, capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(typer.Exit) as stop:
        bench(["ssd_backward", "gdn_backward"], ["1,5,2"], ["triton", "native"], peers=False, **SMALL)
    lines = capsys.readouterr().out.splitlines()
    assert stop.value.exit_code == 1
    assert [line.split()[1] for line in lines if line.startswith("gold")] == ["triton", "triton", "native"]
    assert ["no native kernel" in line for line in lines if line.startswith("Note")] == [True]
    assert not any("fla" in line for line in lines)


def test_the_contenders_take_turns(fake: FakeBench, monkeypatch: pytest.MonkeyPatch) -> None:
    timed = []
    monkeypatch.setattr(meters, "called_ms", lambda call: timed.append(fake.time(call)) or timed[-1])
    run.run(PLAN)
    assert timed == [3, 2, 6, 5] * 3


@pytest.mark.parametrize("op", ["gdn_backward", "kda_backward"])
@pytest.mark.parametrize("packed", [False, True])
def test_cudnn_gets_flat_tokens_and_grouped_heads(op, packed, fake: FakeBench, monkeypatch: pytest.MonkeyPatch) -> None:
    offsets = []

    def function(q, k, v, g, beta, cu_seqlens):
        offsets[:] = cu_seqlens.tolist()
        tokens = (q.repeat_interleave(2, 1), k.repeat_interleave(2, 1), v, g, beta)
        pieces = [recurrence_math.forward(*(x[None, a:b] for x in tokens), None)[0][0] for a, b in pairwise(offsets)]
        fake.spend(2)
        return torch.cat(pieces), None

    name = "gated_delta_net" if op == "gdn_backward" else "kimi_delta_attention"
    monkeypatch.setitem(sys.modules, "cudnn.linear_attention", SimpleNamespace(**{name: function}))
    fake.installed.add("cudnn")
    changes = {"ops": [op], "shapes": [(2, 5, 4)], "backends": [], "only_peers": ["cudnn"], "group": 2}
    result = run.run(PLAN.model_copy(update=changes | {"packed": packed}))
    assert not result.notes
    (measured,) = result.measurements
    assert offsets == ([0, 3, 6, 7, 8, 9, 10] if packed else [0, 5, 10])
    assert measured.contender == "cuDNN" and max(measured.errors.values()) < 1e-5


def test_output_without_fla(fake: FakeBench, capsys: pytest.CaptureFixture[str]) -> None:
    fake.installed.clear()
    bench(shape=["1,5,2"], **SMALL)
    text = " ".join(capsys.readouterr().out.split())
    assert "gold auto 2.000 1.000 3.000 2.000 3 " in text
    assert "floor 2.400 ms" in text
    assert "fla is not installed" in text


@pytest.mark.gpu
def test_gold_is_timed_and_accurate() -> None:
    changes = {"shapes": [(2, 512, 4)], "head_size": 128, "dtype": "bf16", "peers": False}
    events: list[run.Event] = []
    run.run(PLAN.model_copy(update=changes), events.append)
    (gold,) = events
    assert isinstance(gold, Measurement), gold
    assert 0 < gold.floor_ms < gold.ms.gpu_backward < min(2 * gold.ms.backward, gold.ms.gpu_both)
    assert gold.peak_bytes > 0
    assert max(gold.errors.values()) < 5e-3
