"""`kgen-guard loop` as a user runs it, with the real verifier, and with real processes where signals matter."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from kgen_guard.core.extract import fenced
from kgen_guard.reference_kernels.scripted import script
from support.kernels import all_but
from support.model_server import Stream, error, serve

LOOP = ["loop", "--op", "relu", "--device", "cpu"]
KEY = "sk-test-0123456789abcdef"


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with serve(monkeypatch) as running:
        yield running


@pytest.fixture
def loop(cli):
    return partial(cli, *LOOP)


@contextmanager
def started(*arguments):
    command = [sys.executable, "-m", "kgen_guard", *LOOP, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_with_no_key_the_script_is_played_verified_and_labelled(loop):
    job = ["--fuzz", "0", *(f"--waive={gate}" for gate in all_but("CMP-03"))]
    done = loop(*job, "--json")
    result = json.loads(done.stdout)
    first, last = result["rounds"][0]["report"], result["rounds"][-1]["report"]
    assert (done.returncode, result["verdict"], result["scripted"]) == (0, "pass", True)
    assert (first["loose"]["passed"], first["verdict"], last["verdict"]) == (True, "fail", "pass")
    assert "scripted model" in done.stderr and json.loads(Path(result["folder"], "job.json").read_text())["scripted"]
    failed = next(gate["id"] for gate in first["gates"] if gate["status"] == "fail")
    assert failed in Path(result["folder"], "round-02/prompt.md").read_text().split("Why it was rejected")[1]

    assert "verifying: CMP-03\n" in done.stderr and " \n" not in done.stderr

    again = loop(*job)
    assert again.returncode == 0 and "stored result. To start afresh" in again.stdout


@pytest.mark.slow
def test_no_reply_is_paid_for_twice_after_kill_9_or_ctrl_c(loop, server):
    job = ["--model", "openai:m", "--base-url", f"{server.url}/v1", "--out", "run", "--checks", "loose"]
    nasty = 'def relu(x):\n    raise ValueError("[/bold] [link=x]y \\x1b[2J")\n'
    server.plan = [Stream(nasty), Stream("half", "stalled"), Stream(fenced(script("relu")[-1], "python"))]

    with started(*job) as process:
        assert server.stalled.wait(300)
        rival = loop(*job)
        assert rival.returncode == 2 and "another run is using" in rival.stderr
        process.send_signal(signal.SIGINT)
        said, _ = process.communicate(timeout=120)
        assert process.returncode == 130 and "same command resumes" in said
        assert "\x1b" not in said and "[/bold]" in said

    with started(*job) as process:
        while not Path("run/round-02/kernel.py").exists():
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.002)
        process.kill()
    assert not Path("run/round-02/round.json").exists()

    done = loop(*job, "--json")
    assert done.returncode == 0
    assert [round["outcome"] for round in json.loads(done.stdout)["rounds"]] == ["fail", "pass"]
    assert len(server.seen) == 3  # Two whole replies, and the one that never finished arriving.


def test_a_missing_key_is_one_line_and_status_2(loop):
    done = loop("--model", "anthropic:m", "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("\n") == 1 and "ANTHROPIC_API_KEY is not set" in done.stderr
    assert not os.listdir()


def test_the_chosen_provider_is_named_and_its_failure_is_status_3(loop, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.plan = [error(401, f"bad key {KEY}")]
    done = loop()
    assert done.returncode == 3 and "because OPENAI_API_KEY is set" in done.stdout
    assert "rejected the key" in done.stdout and KEY not in done.stdout + done.stderr
    assert "openai:" in done.stderr  # What it was waiting for.


def test_reading_runs_and_naming_models_loads_no_heavy_package():
    code = (
        "import sys, kgen_guard.cli.loop, kgen_guard.loop, kgen_guard.providers, kgen_guard.core.feedback;"
        "print(*{'torch', 'triton', 'openai', 'anthropic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
