"""Runs the files in examples/, and holds what the tests of the pool and the servers share."""

import hashlib
import runpy
import sys
import time
from pathlib import Path

import psutil
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments):
    """In this process, so that the examples share one warm pool. Returns the example's globals."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        patch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


_SCRIPTED = run_example("scripted.py")
CORRECT, OVERFLOWING = _SCRIPTED["CORRECT"], _SCRIPTED["OVERFLOWING"]


def sha(source):
    return hashlib.sha256(source.encode()).hexdigest()


def eventually(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def hanging_problem(pid_file):
    """It writes the id of the process that runs it, and never ends."""
    return f"import os, pathlib, time\npathlib.Path({str(pid_file)!r}).write_text(str(os.getpid()))\ntime.sleep(9999)\n"


def pid_in(pid_file):
    eventually(lambda: pid_file.exists() and pid_file.read_text())
    return int(pid_file.read_text())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
