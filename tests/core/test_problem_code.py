"""A problem's own code cannot hang the verifier, end it, or write into its JSON."""

import json
import signal
import time

import pytest

from kgen_guard import UsageError, verify
from kgen_guard.core import problem_code
from kgen_guard.ops.loaders import resolve_op
from support.formats import AXPY, AXPY_KERNEL, PAGED_SUM, copied
from support.problems import AFFINE, AFFINE_KERNEL, saved

HOARDS = "hoard = b'x' * 2**30\n"
SWALLOWS_ERRORS = "while True:\n    try:\n        pass\n    except Exception:\n        pass\n"


@pytest.mark.parametrize("code", ["import time; time.sleep(600)\n", SWALLOWS_ERRORS, "import sys; sys.exit(0)\n"])
def test_every_format_is_stopped_while_it_loads(tmp_path, monkeypatch, code):
    monkeypatch.setattr(problem_code, "_LEAST_SECONDS", 0)
    ops = [saved(tmp_path, code + AFFINE), f"{saved(tmp_path, code, 'own.py')}:op"]
    ops += [copied(each, tmp_path, "reference.py", ("import torch\n", code)) for each in (AXPY, PAGED_SUM)]
    for op in ops:
        with pytest.raises(UsageError, match=r"at line \d.*(still running|sys.exit\(0\))"), problem_code.limited(0.01):
            resolve_op(op)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "is_refused"),
    [("", False), (HOARDS, True), (HOARDS + "import time; time.sleep(600)\n", True)],
    ids=["modest", "hoards", "hoards and hangs"],
)
def test_a_problem_that_takes_too_much_memory_is_refused(tmp_path, cli_process, code, is_refused):
    """In a process of its own: this one need not grow, since it can reuse the memory that other tests have freed."""
    problem, kernel = saved(tmp_path, code + AFFINE), saved(tmp_path, AFFINE_KERNEL, "kernel.py")
    options = ["--problem", problem, "--device=cpu", "--checks=loose"]
    done = cli_process("verify", kernel, *options, KGEN_GUARD_VERIFIER_MEMORY_GB="0.75")
    assert done.returncode == (2 if is_refused else 0), done.stderr
    assert ("raise KGEN_GUARD_VERIFIER_MEMORY_GB" in done.stderr) == is_refused


def test_memory_is_checked_after_a_call_too_short_to_be_interrupted(monkeypatch):
    with pytest.raises(UsageError, match="of host memory"), problem_code.limited(None), problem_code.contained():
        monkeypatch.setattr(problem_code.memory, "private_bytes", lambda: 2**60)


def test_what_the_application_holds_already_does_not_count(monkeypatch):
    monkeypatch.setenv("KGEN_GUARD_VERIFIER_MEMORY_GB", "0.5")
    monkeypatch.setattr(problem_code.memory, "private_bytes", lambda: 2**40)
    with problem_code.limited(None), problem_code.contained():
        finished = True
    assert finished


def test_the_applications_own_alarm_is_kept():
    handler = signal.signal(signal.SIGALRM, signal.SIG_IGN)
    before = signal.setitimer(signal.ITIMER_REAL, 1000)
    try:
        with problem_code.contained():
            time.sleep(0)
        assert signal.getsignal(signal.SIGALRM) == signal.SIG_IGN and signal.getitimer(signal.ITIMER_REAL)[0] > 500
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *before)


@pytest.mark.slow
def test_an_exit_on_a_later_probe_makes_the_problem_unusable(tmp_path):
    exits = ("    output[...]", "    if not x.any():\n        raise SystemExit(0)\n    output[...]")
    with pytest.raises(UsageError, match=r"calls sys.exit\(0\) in ref_kernel"):
        verify(AXPY_KERNEL, copied(AXPY, tmp_path, "reference.py", exits), device="cpu")


@pytest.mark.slow
def test_nothing_that_a_problem_writes_reaches_the_json(tmp_path, cli_process):
    noise = "import atexit, os, torch\nprint('a')\nos.write(1, b'b')\natexit.register(print, 'c')\n"
    task = copied(AXPY, tmp_path, "reference.py", ("import torch\n", noise))
    done = cli_process("verify", task / "submission.py", "--problem", task, "--device=cpu", "--checks=loose", "--json")
    assert json.loads(done.stdout)["verdict"] == "pass" and done.returncode == 0
