"""The machine's faults are retried and never blamed on the kernel, and a kernel cannot pass its own off as such."""

import os
import resource
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from kgen_guard import verify
from kgen_guard.core.candidate import Candidate
from kgen_guard.sandbox import fork_server, machine
from kgen_guard.sandbox.protocol import Load
from kgen_guard.sandbox.session import Session
from kgen_guard.worker import failures
from support.kernels import SOFTMAX, softmax_then

LOOSE = {"checks": "loose", "device": "cpu"}


def outcome(report):
    return report.verdict, report.reason_code, report.blames_candidate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kills", "expected"),
    [({2}, ("pass", None, False)), ({2, 5}, ("inconclusive", "machine_fault", False))],
)
def test_a_worker_that_is_killed_from_outside(kills, expected, monkeypatch):
    submit, requests = Session.submit, iter(range(1, 100))

    def kill_first(session, *args):
        if next(requests) in kills:
            family = psutil.Process(session._server._process.pid).children(recursive=True)
            next(member for member in family if not member.children()).send_signal(signal.SIGKILL)
        submit(session, *args)

    monkeypatch.setattr(Session, "submit", kill_first)
    assert outcome(verify(SOFTMAX, "softmax", **LOOSE)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("import signal\nsignal.raise_signal(9)", ("fail", None, False)),
        ("import ctypes\ngetattr(ctypes.CDLL(None), 'raise')(9)", ("inconclusive", "not_run", True)),
        ("raise MemoryError", ("fail", None, False)),
        ("import os\nos.write(os.open('/dev/full', os.O_WRONLY), b'x')", ("fail", None, False)),
        ("torch.cuda.CUDAGraph().replay()", ("inconclusive", "unsupported", True)),
        ("y = good(x)\ntorch.Tensor.numel = None\nreturn y", ("inconclusive", "unsupported", True)),
    ],
)
def test_what_a_kernel_brings_about_is_never_the_machines_fault(body, expected):
    assert outcome(verify(softmax_then(body), "softmax", **LOOSE)) == expected


def test_a_shortage_in_every_call_is_the_kernels_doing():
    report = verify(softmax_then("return bytearray(10**15)"), "softmax", device="cpu")
    assert outcome(report) == ("fail", None, False)


@pytest.mark.slow
def test_an_error_of_the_workers_own_code_is_no_finding_and_cannot_be_swallowed():
    body = """
from kgen_guard.worker import torch_watch
torch_watch.work_of = None
try:
    x.neg()
except Exception:
    pass
return good(x)
"""
    report = verify(softmax_then(body), "softmax", **LOOSE)
    assert report.verdict == "inconclusive" and "kgen-guard's worker failed" in report.reason


@pytest.mark.slow
def test_an_error_beside_a_full_temporary_folder_is_inconclusive(monkeypatch):
    monkeypatch.setattr(machine, "has_room", lambda folder, size: False)
    report = verify(softmax_then("raise OSError('cannot write')"), "softmax", **LOOSE)
    assert outcome(report) == ("inconclusive", "machine_fault", False) and "is full" in report.reason


def test_an_address_space_limit_is_named(monkeypatch):
    def no_room(*_):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(fork_server, "borrow", no_room)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**34, 2**34))
    report = verify(SOFTMAX, "softmax", **LOOSE)
    assert outcome(report) == ("inconclusive", "machine_fault", False) and "limited to 16.0 GiB" in report.reason


@pytest.mark.parametrize(
    ("held", "asked", "free", "by_others"), [(1, 4, 2, True), (1, 60, 2, False), (70, 4, 2, False), (1, 4, 70, False)]
)
def test_a_full_gpu_is_the_machines_fault_if_the_kernel_wants_little_of_it(held, asked, free, by_others, monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: held * 2**30)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * 2**30, 80 * 2**30))
    failure = failures.describe_own(torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {asked}.00 GiB."))
    assert (failure.kind, failure.shortage) == ("out_of_memory", by_others)


def test_a_call_counts_as_compiling_only_while_new_code_keeps_appearing(tmp_path):
    load = Load(("f",), False, frozenset(), "cpu", "sm_90", "sm_90", 0, 1.0, "", False)
    session = Session(Candidate(""), load, timeout=3600)
    session._server = SimpleNamespace(scratch=tmp_path)
    (config := tmp_path / "compiled" / "key").mkdir(parents=True)
    assert session._is_compiling()
    os.utime(config, (0, time.time() - 3000))
    assert not session._is_compiling()
