"""What every command does alike: help, output into a pipe, and `--debug`."""

import io
import json
import logging
from importlib import metadata

import pytest
import torch
import triton
import typer

from kgen_guard.cli import app
from kgen_guard.cli.console import Console, gate_progress
from kgen_guard.core import debug
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import Probe, Timing
from kgen_guard.reference_kernels import gold_source
from kgen_guard.verifier import api
from support.kernels import all_but
from support.made_reports import finding, report

COMMANDS = list(typer.main.get_command(app).commands)
BROKEN_GATE = """
import kgen_guard

class Broken(kgen_guard.CustomGate):
    id = "BROKEN"

    def probes(self, context):
        raise RuntimeError("planted \\x1b[2J")
"""


@pytest.fixture(autouse=True)
def restored_log(monkeypatch):
    monkeypatch.setattr(debug.log, "handlers", [])
    yield
    debug.log.setLevel(logging.NOTSET)


@pytest.fixture
def faulty_job(tmp_path):
    """The options of a verification in which the verifier itself raises."""
    (tmp_path / "set").mkdir()
    (tmp_path / "set/k.py").write_text(gold_source("relu"))
    (tmp_path / "gate.py").write_text(BROKEN_GATE)
    waivers = [f"--waive={gate}" for gate in all_but()]
    return ["--op", "relu", "--device", "cpu", "--extra-gate", "gate.py:Broken", *waivers]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help(cli, command):
    done = cli(*command.split(), "-h")
    assert (done.returncode, done.stdout) == (0, cli(*command.split(), "--help").stdout)
    assert done.stdout.startswith(f"Usage: kgen-guard {command}") and "--debug " in done.stdout
    assert "bool" not in done.stdout.lower() and " \n" not in done.stdout


@pytest.mark.parametrize("arguments", ["ops", "gates", "verify --unknown"])
def test_piped_output_has_no_trailing_spaces(cli, arguments):
    done = cli(*arguments.split(), COLUMNS="60")
    assert done.stdout + done.stderr and " \n" not in done.stdout + done.stderr


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_lines_in_a_pipe_and_a_bar_in_a_terminal(terminal):
    console = Console(file=io.StringIO(), force_terminal=terminal)
    with gate_progress(console) as progress:
        for step in [("loose", 0, 1), ("CMP-01", 0, 2), ("CMP-01", 1, 2)]:
            progress(*step)
    if terminal:
        assert "verifying" not in console.file.getvalue()
    else:
        assert console.file.getvalue() == "verifying: loose\nverifying: CMP-01\n"


def test_debug_gives_the_traceback_behind_an_inconclusive_report(cli, faulty_job):
    plain = cli("verify", "set/k.py", *faulty_job)
    assert plain.returncode == 3 and "--debug" in plain.stdout and "Traceback" not in plain.stdout + plain.stderr
    done = cli("verify", "set/k.py", *faulty_job, "--json", "--debug")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (3, "inconclusive")
    assert 'gate.py", line 8, in probes' in done.stderr and r"RuntimeError: planted \x1b[2J" in done.stderr


def test_debug_gives_the_traceback_of_a_fault_that_ends_the_command(cli, monkeypatch):
    def lost(*_, **__):
        raise VerifierError("the worker process did not start")

    monkeypatch.setattr(api, "verify", lost)
    plain = cli("verify", "k.py", "--op", "relu")
    assert (plain.returncode, plain.stderr) == (3, "kgen-guard: the worker process did not start\n")
    done = cli("verify", "k.py", "--op", "relu", "--debug")
    assert done.returncode == 3 and ", in lost\n" in done.stderr and done.stderr.endswith(plain.stderr)


def timing(**fields):
    return Timing(device="H100", probe=Probe(sizes={"N": 8}), baseline="gold", baseline_ms=3, candidate_ms=2, **fields)


@pytest.mark.parametrize(
    ("result", "last_line"),
    [
        (report(timing=timing()), "2 ms against 3 ms for gold: 1.50 times its speed (H100; N=8"),
        (report(timing=timing(suspect="faster than memory")), "The time does not count: faster than memory"),
        (report(untimed="it raised \x1b[2J"), r"Not timed: it raised \x1b[2J"),
        (report(finding()), "Not timed: only a kernel that passes is timed"),
    ],
)
def test_timed_prints_the_timing_or_why_there_is_none(cli, monkeypatch, result, last_line):
    monkeypatch.setattr(api, "verify", lambda *_, **__: result)
    assert cli("verify", "k.py", "--op", "relu", "--timed").stdout.splitlines()[-1].startswith(last_line)


def test_triton_may_be_installed_under_another_name_as_with_nightly_torch(cli, monkeypatch):
    installed = metadata.Distribution.from_name

    def renamed(name):
        if name == "triton":
            raise metadata.PackageNotFoundError(name)
        return installed(name)

    monkeypatch.setattr(metadata.Distribution, "from_name", renamed)
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("triton")
    done = cli("loop", "--op", "relu", "--model", "scripted", "--device", "cpu", "--checks", "loose", "--json")
    versions = json.loads(done.stdout)["rounds"][0]["report"]["environment"]["versions"]
    assert (done.returncode, versions["triton"], versions["torch"]) == (0, triton.__version__, torch.__version__)
