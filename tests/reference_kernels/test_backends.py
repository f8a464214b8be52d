"""Which backend serves a call: `choose_backend`, `backend=`, the first-use check, and Triton's interpreter."""

import json
import multiprocessing
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from kgen_guard.ops.builtin import recurrence_math
from kgen_guard.reference_kernels import (
    choice,
    choose_backend,
    chunk_gated_delta_rule,
    dispatch,
    first_use_check,
    first_use_child,
)
from kgen_guard.reference_kernels.native.launch import NativeKernels
from kgen_guard.reference_kernels.variants import Variant

GDN = Variant(1, 1, 64, "bfloat16")
CPU = torch.device("cpu")
PASSES = f"print({first_use_check.VERDICT + 'null'!r})"
# The real check, on the CPU, with the oracle in fp32 standing in for the kernel.
CHECK = """
import torch
from kgen_guard.ops.builtin.recurrence_math import backward, forward
from kgen_guard.reference_kernels.first_use_child import main

def stand_in(way, *inputs):
    x = [t.float() if torch.is_tensor(t) else t for t in inputs]
    dq, dk, *rest = backward(*x)
    return *forward(*x[:6], *x[7:9]), dq, dk * ({} if way == "segmented" else 1), *rest

main(stand_in)
"""


def tensors(dtype=torch.bfloat16, size=128, decay=1, delta=True):
    """q, v, g and beta of a large problem, without their memory."""
    q = torch.empty(8, 2048, 16, size, dtype=dtype, device="meta")
    return q, q, (None, q[..., 0].float(), q.float())[decay], q[..., 0] if delta else None


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Pretends that tensors are on a GPU of a major capability, whose checks run a program. Counts the checks."""
    monkeypatch.setenv("KGEN_GUARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(first_use_check, "_faults", {})
    monkeypatch.setattr(first_use_check, "_describe", lambda device: "Stand-in")
    monkeypatch.setattr(first_use_check, "driver_version", lambda: "1.0")
    monkeypatch.setattr(first_use_check, "_CHILD", "stand_in_child")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.syspath_prepend(tmp_path)
    choice._warn_once.cache_clear()
    (log := tmp_path / "checks").touch()

    def pretend(major, program=PASSES):
        monkeypatch.setattr(choice, "_major", lambda device: major)
        prelude = f"import os; print(os.getpid(), file=open({str(log)!r}, 'a'), flush=True)\n"
        (tmp_path / "stand_in_child.py").write_text(prelude + program)
        return lambda: [*map(int, log.read_text().split())]

    return pretend


def test_hopper_takes_large_gdn_natively_with_no_check(gpu):
    checks = gpu(9)
    assert choose_backend(*tensors()).backend == "native"
    assert choose_backend(*tensors(decay=2), torch.tensor([0, 5])).backend == "native"
    assert choose_backend(*tensors(), backend="triton") == ("triton", "it was asked for")
    assert choose_backend(*tensors(size=20, decay=2), backend="native") == ("native", "it was asked for")
    assert dispatch._native_for(*tensors(), None, "auto") == NativeKernels()
    assert not checks()


@pytest.mark.parametrize(
    ("major", "inputs", "reason"),
    [
        (9, tensors(torch.float32), "not torch.float32"),
        (9, tensors(torch.float16, delta=False), "only GDN"),
        (9, tensors(torch.float16, decay=2), "only GDN"),
        (10, tensors(size=129), "up to 128"),
        (10, (*tensors(torch.float16), torch.tensor([0, 5])), "packed sequences"),
        (8, tensors(), "compute capability"),
        (12, tensors(), "compute capability"),
    ],
)
def test_auto_falls_back_where_native_raises(gpu, major, inputs, reason):
    checks = gpu(major)
    chosen = choose_backend(*inputs)
    assert chosen.backend == "triton" and reason in chosen.reason
    with pytest.raises(ValueError, match=reason):
        choose_backend(*inputs, backend="native")
    assert not checks()


@pytest.mark.parametrize(("backend", "message"), [("native", "needs a GPU"), ("fastest", "must be one of")])
def test_the_entry_points_refuse_a_backend_that_cannot_be_had(backend, message):
    q, k, v, g, beta, _, do, *_ = GDN.draw(1, 3, 1)
    with pytest.raises(ValueError, match=message):
        dispatch.gdn_backward(q, k, v, g, beta, do, backend=backend)
    with pytest.raises(ValueError, match=message):
        chunk_gated_delta_rule(q, k, v, g, beta, backend=backend)


@pytest.mark.slow
def test_a_right_kernel_passes_its_check(gpu):
    gpu(10, CHECK.format(1))
    assert first_use_check.run_check(GDN, CPU) is None


@pytest.mark.slow
def test_wrong_values_fail_the_check(gpu):
    gpu(10, CHECK.format(1.05))
    assert "dk of a segmented sequence has a relative error of 0.05" in first_use_check.run_check(GDN, CPU)


def test_nan_fails_the_check(monkeypatch):
    def stand_in(way, *inputs):
        x = [t.double() if torch.is_tensor(t) else t for t in inputs]
        dq, *rest = recurrence_math.backward(*x)
        return *recurrence_math.forward(*x[:6], *x[7:9]), dq * torch.nan, *rest

    monkeypatch.setattr(first_use_child, "_LENGTH", 3)
    assert "dq of a whole sequence" in first_use_child.fault_of(GDN, "cpu", stand_in)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (f"print({first_use_check.VERDICT + json.dumps('dq is wrong')!r})", "dq is wrong"),
        ("print('illegal access', flush=True); os.kill(os.getpid(), 9)", "status -9: illegal access"),
        ("pass", "status 0"),
        (f"{PASSES}; raise SystemExit(4)", "status 4"),
        ("import time; time.sleep(60)", "did not finish within 1 s"),
    ],
)
def test_after_a_failed_check_auto_warns_once_and_native_raises(gpu, monkeypatch, program, cause):
    checks = gpu(10, program)
    monkeypatch.setattr(first_use_check, "_SECONDS", 1.0 if "sleep" in program else 60.0)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert dispatch._native_for(*tensors(), None, "auto") is None
        chosen = choose_backend(*tensors())
    assert chosen.backend == "triton" and cause in chosen.reason
    assert len(warned) == 1 and cause in str(warned[0].message)
    with pytest.raises(ValueError, match=cause):
        choose_backend(*tensors(), backend="native")
    (pid,) = checks()
    assert not psutil.pid_exists(pid)
    first_use_check._faults.clear()  # As in the next process.
    gpu(10)
    assert choose_backend(*tensors()).backend == "native"


def test_a_pass_is_remembered_until_something_changes(gpu, monkeypatch, tmp_path):
    checks = gpu(10)

    def checks_of_a_new_process(variant=GDN):
        first_use_check._faults.clear()
        before = len(checks())
        assert first_use_check.fault(variant, CPU) is None
        return len(checks()) - before

    assert [checks_of_a_new_process(), checks_of_a_new_process()] == [1, 0]
    (file,) = (tmp_path / "cache/probation").iterdir()
    assert json.loads(file.read_text())["schema_version"] == 1
    file.write_text("{")
    assert checks_of_a_new_process() == checks_of_a_new_process(GDN._replace(width=128)) == 1
    for name in ("_describe", "driver_version", "_digest"):
        monkeypatch.setattr(first_use_check, name, lambda *_: "another")
        assert checks_of_a_new_process() == 1
    monkeypatch.setattr(first_use_check.triton, "__version__", "99")
    assert checks_of_a_new_process() == 1
    for unusable in ("off", str(file)):
        monkeypatch.setenv("KGEN_GUARD_CACHE", unusable)
        assert checks_of_a_new_process() == checks_of_a_new_process() == 1


def test_threads_share_one_check(gpu, monkeypatch):
    checks = gpu(10)
    monkeypatch.setenv("KGEN_GUARD_CACHE", "off")
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(first_use_check.fault, [GDN] * 4, [CPU] * 4)) == [None] * 4
    assert len(checks()) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_daemonic_process_forked_during_a_check_can_hold_its_own(gpu):
    checks = gpu(10)
    process = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(first_use_check.fault(GDN, CPU) is not None), daemon=True
    )
    with first_use_check._lock:
        process.start()
    process.join(30)
    assert process.exitcode == 0 and len(checks()) == 1


INTERPRETED = """
import torch
from kgen_guard import reference_kernels as gold
from kgen_guard.ops.builtin import recurrence_math as oracle
from kgen_guard.reference_kernels import choice
from kgen_guard.reference_kernels import dispatch
from kgen_guard.reference_kernels.variants import MEMBERS
from kgen_guard.reference_kernels.variants import Variant

def close(results, truths, likes):
    for got, want, like in zip(results, truths, likes, strict=True):
        assert got is None if want is None else got.dtype == like.dtype and (got - want).norm() < 4e-3 * want.norm()

choice._major = lambda device: 9
for name, gates in MEMBERS.items():
    inputs = q, k, v, g, b, w, do, scale, h0, dht = Variant(*gates, 16, "bfloat16").draw(1, 5, 1)
    wide = [x.double() if torch.is_tensor(x) else x for x in inputs]
    assert "interpreter" in gold.choose_backend(q, v, g, b).reason
    o, final, saved = dispatch.forward(*inputs[:6], scale, h0, None, True)
    outputs, truths = oracle.forward(*wide[:6], scale, wide[8]), oracle.backward(*wide)
    close((o, final), outputs, (v, h0))
    assert saved.shape == dispatch.empty_saved(q, v, g, b, None, "auto").shape
    close(dispatch.backward(*inputs, None, saved), truths, (*inputs[:6], h0))
    given = [x for x in inputs[:6] if x is not None]
    close(getattr(gold, name)(*given, *inputs[6:]), [x for x in truths if x is not None], (*given, h0))
    if name == "gdn_backward":
        close(gold.gdn_forward(*given, scale, h0), outputs, (v, h0))
        raw, exact = (3 * q).requires_grad_(), (3 * q).double().requires_grad_()
        o = gold.chunk_gated_delta_rule(raw, *given[1:], use_qk_l2norm_in_kernel=True)[0]
        truth = oracle.forward(torch.nn.functional.normalize(exact, dim=-1), *wide[1:6])[0]
        for got, want in ((o, truth), (*torch.autograd.grad(o, raw, do), *torch.autograd.grad(truth, exact, wide[6]))):
            assert (got - want).norm() < 1e-2 * want.norm()
"""


@pytest.mark.slow
def test_bfloat16_is_right_in_tritons_interpreter():
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", INTERPRETED], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
