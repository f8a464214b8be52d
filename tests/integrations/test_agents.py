"""The pool, the tools, the reward and their examples, on the one shared pool. Every model here is scripted."""

import asyncio
import json
import pickle
import subprocess
import sys
from concurrent.futures import wait

import jsonschema
import psutil
import pytest
from anthropic.types import ToolParam
from openai.types.chat import ChatCompletionFunctionToolParam
from openai.types.responses import FunctionToolParam
from pydantic import ConfigDict, TypeAdapter

import kgen_guard
from kgen_guard import Pool, Reward, Tools, UsageError
from kgen_guard.gates import GATE_IDS
from kgen_guard.ops.builtin import BUILT_IN
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.pool import api as pool_module
from support.example_runner import (
    CORRECT,
    EXAMPLES,
    OVERFLOWING,
    eventually,
    hanging_problem,
    is_gone,
    pid_in,
    run_example,
    sha,
)
from support.kernels import SOFTMAX
from support.model_server import Plain, serve
from support.problems import AFFINE, AFFINE_KERNEL, saved

OWN_OP = """
import kgen_guard


@kgen_guard.define_op("M N -> M N", {"M": 8, "N": 64})
def softmax(x):
    return x.softmax(-1)
"""


@pytest.fixture(scope="module", autouse=True)
def pool():
    shared = pool_module.shared_pool()
    yield shared
    shared.close()
    pool_module._copy.cache_clear()


def process_of(pool, folder):
    """The process that takes the next kernel."""
    with pytest.raises(UsageError, match="does not define Model"):
        pool.verify("\n", f"import os\nopen({str(folder / 'pid')!r}, 'w').write(str(os.getpid()))\n")
    return pid_in(folder / "pid")


@pytest.mark.slow
def test_a_process_is_reused_for_ops_and_problems(pool, tmp_path, monkeypatch):
    first = process_of(pool, tmp_path)
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, "print('noise')\n" + AFFINE), saved(tmp_path, AFFINE_KERNEL, "kernel.py")
    report = pool.verify("kernel.py", "problem.py", seed=7, timed=True)
    assert (report.verdict, report.seed, report.op) == ("pass", 7, "problem")
    assert bool(report.timing) != (report.untimed == "timing needs a GPU")
    steps = []
    report = pool.verify(OVERFLOWING, "softmax", fail_fast=True, progress=lambda *step: steps.append(step))
    assert (report.verdict, report.candidate_sha256, steps[0]) == ("fail", sha(OVERFLOWING), ("loose", 0, 1))
    assert process_of(pool, tmp_path) == first


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda pool: Pool(0), "between 1 and"),
        (lambda pool: Pool(device="tpu"), "unknown device"),
        (lambda pool: pool.submit("no_such_file.py", "softmax"), "does not exist"),
        (lambda pool: pool.submit(CORRECT, "softmin"), "unknown op"),
        (lambda pool: pool.submit(CORRECT, resolve_op("softmax")), "FILE.py:NAME"),
        (lambda pool: pool.submit(CORRECT, "softmax", device="cpu"), "when the pool is made"),
        (lambda pool: pool.submit(CORRECT, "softmax", waive=["CMP-99"]), "unknown gate"),
        (lambda pool: Tools().definitions("openai"), "openai-responses"),
        (lambda pool: Tools(AFFINE, AFFINE + "\n"), "two of the ops"),
        (lambda pool: Reward(speed_weight=-1), "speed_weight"),
        (lambda pool: Reward()(completions=[CORRECT]), "column `op`"),
        (lambda pool: Reward()(completions=[CORRECT], op=["softmin"]), "unknown op"),
    ],
)
def test_bad_arguments_are_refused_at_once(pool, act, message):
    with pytest.raises(UsageError, match=message):
        act(pool)


def test_a_pickled_reward_finds_one_pool_with_the_same_options():
    original = Reward("softmax", pool=Pool(3, device="cpu", seed=5, allow=["tf32"]))
    first, second = (pickle.loads(pickle.dumps(original))._pool for _ in range(2))
    assert first is second
    assert (first.settings, first.devices) == (original._pool.settings, ["cpu"] * 3)


@pytest.mark.slow
def test_a_users_own_op_is_offered_by_name(tmp_path):
    saved(tmp_path, OWN_OP, "mine.py")
    tools = Tools(f"{tmp_path / 'mine.py'}:softmax", "matmul")
    assert tools.definitions("anthropic")[0]["input_schema"]["properties"]["op"]["enum"] == ["softmax", "matmul"]
    result = tools.call("verify_kernel", {"op": "softmax", "source": OVERFLOWING})
    assert "mine.py:softmax" in result.report.findings[0].replay


@pytest.mark.slow
def test_the_async_example(capsys):
    run_example("verify_async.py")
    assert capsys.readouterr().out.startswith("fail: The kernel passes the usual allclose test")


@pytest.mark.slow
def test_the_pool_example_needs_no_main_guard():
    run = subprocess.run([sys.executable, EXAMPLES / "verify_in_a_pool.py"], capture_output=True, text=True, check=True)
    assert [line[:5] for line in run.stdout.splitlines() if line[4:5] == ":"] == ["fail:", "pass:"]
    assert not run.stderr


@pytest.mark.slow
def test_the_pytest_example():
    run_example("test_kernels.py")["test_softmax"]()
    with pytest.raises(AssertionError, match=r"(?s)softmax: The kernel passes the usual.*Replay: kgen-guard replay"):
        kgen_guard.assert_verified(OVERFLOWING, "softmax", fail_fast=True)


@pytest.mark.parametrize(
    ("api", "kind"),
    [
        ("openai-chat", ChatCompletionFunctionToolParam),
        ("openai-responses", FunctionToolParam),
        ("anthropic", ToolParam),
    ],
)
def test_definitions_have_the_sdks_own_types(api, kind):
    adapter = TypeAdapter(list[kind], config=ConfigDict(extra="forbid"))
    definitions = json.loads(json.dumps(Tools().definitions(api)))
    adapter.validate_python(definitions)
    tool = definitions[-1].get("function", definitions[-1])
    schema = tool.get("parameters") or tool["input_schema"]
    jsonschema.Draft202012Validator.check_schema(schema)
    assert (tool["name"], schema["properties"]["op"]["enum"]) == ("verify_kernel", list(BUILT_IN))
    # What OpenAI's strict mode demands.
    assert (schema["required"], schema["additionalProperties"]) == (list(schema["properties"]), False)


def anthropic_turn(name, arguments):
    block = {"type": "tool_use", "id": "call", "name": name, "input": arguments}
    return {"type": "message", "role": "assistant", "content": [block] if name else []}


def openai_turn(name, arguments):
    item = {"type": "function_call", "call_id": "call", "name": name, "arguments": json.dumps(arguments)}
    return {"object": "response", "output": [item] if name else []}


@pytest.mark.parametrize(
    ("example", "turn"), [("tools_anthropic.py", anthropic_turn), ("tools_openai.py", openai_turn)]
)
@pytest.mark.slow
def test_a_scripted_model_repairs_a_kernel_through_each_sdk(example, turn, monkeypatch, capsys):
    calls = [
        ("describe_op", {"op": "softmax"}),
        *(("verify_kernel", {"op": "softmax", "source": source}) for source in (OVERFLOWING, CORRECT)),
        (None, None),
    ]
    with serve(monkeypatch) as server:
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            monkeypatch.setenv(name, "not-a-key")
        server.plan = [Plain(200, turn(*call)) for call in calls]
        run_example(example, "scripted")
    assert capsys.readouterr().out.split() == ["describe_op", "verify_kernel", "fail", "verify_kernel", "pass"]
    heard = [json.dumps((seen.body.get("messages") or seen.body["input"])[-1]) for seen in server.seen[1:]]
    assert "softmax(x" in heard[0] and "EXC-01" in heard[0] and "Call `verify_kernel`" in heard[0]
    assert "Verdict: fail" in heard[1] and "Likely cause" in heard[1] and "Verdict: pass" in heard[2]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("run_shell", {}, "unknown tool"),
        ("verify_kernel", '{"op": "softmax", "source": "cut off', "not JSON"),
        ("verify_kernel", "[]", "an object"),
        ("verify_kernel", {"op": "softmax", "source": 3}, "a string for source"),
        ("verify_kernel", {"op": "softmax", "source": CORRECT, "waive": ["CMP-01"]}, "not waive"),
        ("verify_kernel", {"op": "softmax", "source": CORRECT, "checks": "loose"}, "not checks"),
        ("verify_kernel", {"op": "softmax", "source": "#" * 2**21}, "1 MiB"),
        ("verify_kernel", {"op": AFFINE, "source": CORRECT}, "unknown op"),
        ("describe_op", {"op": __file__}, "unknown op"),
        ("describe_op", {"op": f"{__file__}:pool"}, "unknown op"),
    ],
    ids=range(10),
)
def test_a_wrong_call_is_answered_and_not_raised(name, arguments, message):
    result = Tools().call(name, arguments)
    assert (result.is_error, result.report) == (True, None)
    assert message in result.text


@pytest.mark.slow
def test_a_models_text_is_never_a_path(tmp_path):
    path = str(saved(tmp_path, CORRECT, "kernel.py"))
    result = asyncio.run(Tools().call_async("verify_kernel", {"op": "softmax", "source": path}))
    assert (result.is_error, result.report.verdict, result.report.candidate_sha256) == (False, "fail", sha(path))
    assert Reward("softmax")(completions=[path]) == [0.0]


@pytest.mark.slow
def test_the_reward_example(capsys):
    run_example("reward.py")
    trl, verl = (json.loads(line.partition(": ")[2].replace("'", '"')) for line in capsys.readouterr().out.splitlines())
    assert trl[0] == 0 and trl[1] >= 1
    assert verl == {"score": 0, "acc": 0, "inconclusive": 0, "speedup": 0}


@pytest.mark.slow
def test_the_reward_reads_conversations_and_survives_bad_rows(caplog):
    def turn(role, content):
        return {"role": role, "content": content}

    rows = [
        ([turn("assistant", "x = 1"), turn("tool", "no"), turn("assistant", AFFINE_KERNEL)], AFFINE),
        ([turn("assistant", "I give up."), turn("tool", CORRECT)], "softmax"),
        (f"<think>\n```python{CORRECT}```", "softmax"),
        ("#" * 2**21, "softmax"),
        (CORRECT, "raise OSError('no such dataset')\n"),
    ]
    completions, ops = zip(*rows, strict=True)
    reward = Reward(speed_weight=0)
    scores = reward(
        prompts=[""] * 5, completions=list(completions), completion_ids=[], op=list(ops), trainer_state=None
    )
    assert scores == [1, 0, 0, 0, None]
    assert "no such dataset" in caplog.text
    assert reward.compute_score(data_source="", solution_str=CORRECT, ground_truth=ops[-1], extra_info={}) == {
        "score": 0.1,
        "acc": 0,
        "inconclusive": 1,
        "speedup": 0,
    }


@pytest.mark.slow
def test_cancelling_kills_the_process_and_a_crash_is_inconclusive(pool, tmp_path):
    async def cancel():
        call = asyncio.ensure_future(kgen_guard.verify_async(CORRECT, hanging_problem(tmp_path / "pid")))
        pid = await asyncio.to_thread(pid_in, tmp_path / "pid")
        family = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
        call.cancel()
        return family

    family = asyncio.run(cancel())
    eventually(lambda: all(map(is_gone, family)) and not any(slot.job for slot in pool._scheduler.slots))
    report = pool.verify(CORRECT, "import os\nos.write(2, b'last words')\nos._exit(9)\n")
    assert (report.verdict, report.reason) == ("inconclusive", "the verifier process died with status 9: last words")
    assert (report.candidate_sha256, report.reason_code) == (sha(CORRECT), "process_lost")
    assert tuple(gate.id for gate in report.gates) == GATE_IDS


@pytest.mark.slow
def test_a_problem_that_changes_torch_costs_its_process(pool, tmp_path):
    first = process_of(pool, tmp_path)
    with pytest.raises(UsageError):
        pool.verify(CORRECT, "import torch\ntorch.allclose = lambda *_, **__: True\n")
    assert is_gone(first)


@pytest.mark.slow
def test_a_stuck_problem_is_inconclusive_and_closing_cancels_the_rest(pool, tmp_path):
    stuck = hanging_problem(tmp_path / "pid")
    report = pool.verify(CORRECT, stuck, timeout=0.05)
    assert (report.verdict, report.reason) == ("inconclusive", "the problem's own code did not finish")
    with Pool(1, device="cpu") as own:
        futures = [own.submit(CORRECT, stuck) for _ in range(3)]
    assert not wait(futures, timeout=60).not_done and all(future.cancelled() for future in futures)
    with pytest.raises(UsageError, match="closed"):
        own.submit(CORRECT, "softmax")


@pytest.mark.gpu
def test_a_trainer_that_holds_a_cuda_context_is_paid_for_speed_only_after_a_pass():
    import torch

    weights = torch.ones(4, device="cuda")
    scores = Reward()(completions=[OVERFLOWING, SOFTMAX, AFFINE_KERNEL], op=["softmax", "softmax", AFFINE])
    assert scores[0] == 0 and all(1 < score <= 3 for score in scores[1:])
    result = Tools().call("verify_kernel", {"op": "softmax", "source": SOFTMAX})
    assert result.timing.trusted_speedup > 0 and "times its speed" in result.text
    assert pool_module.shared_pool().verify(SOFTMAX, "softmax", timed=True).timing.trusted_speedup > 0
    assert weights.sum().item() == 4
