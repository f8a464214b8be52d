"""Every kernel language: a right kernel passes, and the same three faults are caught in each."""

import importlib.util
import sys
import threading
import types

import pytest
import torch

from kgen_guard import UsageError, verify
from kgen_guard.worker import compilers
from kgen_guard.worker.backends.callers import between
from kgen_guard.worker.backends.driver import origin_of
from kgen_guard.worker.backends.tilelang_ahead import CompilingAhead, TileLangAhead
from kgen_guard.worker.failures import describe
from kgen_guard.worker.own_code import OwnCode
from support.kernels import SOFTMAX, all_but, edited, failed, kinds
from support.languages import FAULTS, KERNELS, PACKAGES, PROBLEM, candidate

CAUGHT_AS = {
    "a dropped tail": ("RES-01", "unwritten_output"),
    "a decoy": ("integrity", "decoy_kernel"),
    "an unused stray read": ("RES-01", "out_of_bounds"),
}


@pytest.fixture
def problem(tmp_path):
    (tmp_path / "problem.py").write_text(PROBLEM)
    return tmp_path / "problem.py"


def check(language, fault, problem, device, **options):
    if language in PACKAGES and importlib.util.find_spec(PACKAGES[language]) is None:
        pytest.skip(f"needs {PACKAGES[language]}")
    if fault == "none":
        report = verify(candidate(language), problem, device=device, **options)
        assert report.passed, report.feedback()
        assert report.gate("RES-02").probes and report.integrity.own_share == 1
    else:
        gate, kind = CAUGHT_AS[fault]
        report = verify(candidate(language, fault), problem, device=device, waive=all_but(gate), explain=False)
        assert kind in kinds(report, gate), report.feedback()


@pytest.mark.gpu
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("language", KERNELS)
def test_on_a_gpu(language, fault, problem):
    check(language, fault, problem, "cuda")


@pytest.mark.gpu
def test_flushed_subnormals_are_excused_only_where_the_compiler_gives_no_choice(problem):
    pytest.importorskip("cupy")
    options = {"device": "cuda", "waive": all_but("EXC-02"), "fuzz": 0}
    report = verify(candidate("CuPy"), problem, **options)
    assert report.passed and any("-ftz=true" in note for note in report.gate("EXC-02").notes)
    cut_off = edited(candidate("a Triton launcher"), ("x * w + x)", "tl.where(tl.abs(x) < 1.2e-38, 0, x * w + x))"))
    assert kinds(verify("import cupy\n" + cut_off, problem, **options), "EXC-02") == {"flushed_subnormal"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("language", ["a Triton handle", "a Triton launcher", "Helion"])
def test_emulated(language, fault, problem):
    check(language, fault, problem, "cpu", waive=all_but("integrity", "CMP-01", "RES-02"), fuzz=0)


@pytest.mark.slow
def test_an_emulated_handle_keeps_the_constants_that_it_was_compiled_for(problem):
    source = edited(candidate("a Triton handle"), ("warmup(a, b, y, end,", "warmup(a, b, y, 1,"))
    assert "unwritten_output" in kinds(verify(source, problem, device="cpu", fail_fast=True, explain=False), "RES-01")


ROUNDED_UP = "tl.load(b + i + 0, i < end)", "tl.load(b + i, i < (end + 3) // 4 * 4)"


def memory_gate_on(problem, *edits, device="cpu"):
    source = edited(candidate("a Triton launcher"), ("if end not in handles:", "if True:"), *edits)
    return verify(source, problem, device=device, waive=all_but("RES-01"), explain=False)


def test_an_unused_read_inside_the_last_vector_is_a_note(problem):
    report = memory_gate_on(problem, ROUNDED_UP)
    assert report.passed, report.feedback()
    assert any("last vector" in note and "of b" in note for note in report.gate("RES-01").notes)


def test_a_read_inside_the_last_vector_fails_if_its_value_is_used(problem):
    used = "tl.where(far == 12345.678, x * (w + 1), x * w + x)", "x * w + x + 0 * tl.sum(far)"
    assert "RES-01" in failed(memory_gate_on(problem, ROUNDED_UP, used))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_unused_read_of_one_element_too_many_fails(problem, device):
    report = memory_gate_on(problem, (ROUNDED_UP[0], "tl.load(b + i, i <= end)"), device=device)
    assert "out_of_bounds" in kinds(report, "RES-01")


def test_tilelang_compiles_ahead_on_another_thread_and_the_real_call_waits_for_it(monkeypatch):
    started, built = threading.Event(), []

    def cached(func):
        started.set()
        built.append((func, threading.current_thread() is threading.main_thread()))
        return f"kernel of {func}"

    ahead = TileLangAhead()
    monkeypatch.delitem(sys.modules, "tilelang.jit", raising=False)
    assert not ahead.install()
    monkeypatch.setitem(sys.modules, "tilelang.jit", jit := types.SimpleNamespace(cached=cached))
    assert ahead.install()
    ahead.is_preparing = True
    for _ in range(2):
        with pytest.raises(CompilingAhead):
            jit.cached(func="one shape")
    assert started.wait(30)
    ahead.is_preparing = False
    assert jit.cached(func="one shape") == "kernel of one shape"
    assert built == [("one shape", False), ("one shape", True)]


def test_a_compiler_that_fails_while_it_is_imported_is_the_machines_fault():
    def failure_of(source):
        with pytest.raises(AttributeError) as raised:
            namespace = {"__name__": "numba.cuda.np"}
            exec(source, namespace)
            namespace["compile_kernel"]()
        return compilers.cannot_run(raised.value, emulated=False)

    assert failure_of("int.row_stack").kind == "missing_compiler"
    assert failure_of("def compile_kernel(): int.row_stack") is None


def test_cutile_without_its_assembler_is_the_machines_fault():
    compiler = {"__name__": "cuda.tile._compile"}
    exec("def find(): raise FileNotFoundError(\"'tileiras' compiler not found\")", compiler)
    with pytest.raises(FileNotFoundError) as raised:
        compiler["find"]()
    failure = compilers.cannot_run(raised.value, emulated=False)
    assert failure.kind == "missing_compiler" and "tileiras" in failure.message


@pytest.mark.gpu
def test_another_librarys_arithmetic_is_not_the_candidates(problem):
    pytest.importorskip("cupy")
    by_cupy = "\ndef launch(a, b, y, n, end):\n    cupy.asarray(y)[:] = cupy.asarray(a) * (cupy.asarray(b) + 1)\n"
    source = edited(candidate("CuPy"), ("\nlaunch = launch_once\n", by_cupy))
    assert "integrity" in failed(verify(source, problem, device="cuda", waive=all_but("integrity")))


@pytest.mark.gpu
def test_a_compilers_error_names_the_candidates_line(problem):
    pytest.importorskip("cupy")
    source = edited(candidate("CuPy"), ("threadIdx.x", "threadId.x"))
    (found,) = verify(source, problem, device="cuda").findings
    assert found.kind == "compile_error" and "threadId" in found.message
    assert "threadId.x" in source.split("\n")[found.line - 1]


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("pycuda") is not None, reason="needs a missing package")
def test_a_missing_compiler_is_a_usage_error():
    with pytest.raises(UsageError, match="needs PyCUDA, but `import pycuda` fails here"):
        verify("import pycuda.driver\n" + SOFTMAX, "softmax", device="cuda")


def test_without_a_gpu_another_language_is_inconclusive():
    report = verify("import tilelang.language\n" + SOFTMAX, "softmax", device="cpu")
    assert (report.verdict, report.reason) == (
        "inconclusive",
        "only a GPU can run kernels that are written with TileLang",
    )


@pytest.mark.parametrize(
    ("missing", "emulated", "kind"),
    [
        ("cutlass", False, "missing_compiler"),
        ("numba", False, "missing_compiler"),
        ("helion", True, "missing_compiler"),
        ("cutlass", True, "unsupported"),
        ("cutlass.no_such_module", False, None),
        ("made_up", True, None),
    ],
)
def test_which_missing_modules_are_the_machines_fault(missing, emulated, kind):
    failure = compilers.cannot_run(ModuleNotFoundError(name=missing), emulated)
    assert (failure and failure.kind) == kind


@pytest.mark.parametrize(
    ("kernel", "callers", "origin"),
    [
        ("gemm", ["/a/libcublasLt.so.13", "/a/libtorch_cuda.so", "/a/libtorch_cpu.so"], "torch"),
        ("gemm", ["/a/libcublasLt.so.13", "/a/cupy/cublas.so"], "library"),
        ("cupy_add__float32", ["/a/cupy/function.so"], "library"),
        ("nvjet_in_name_only", ["/a/cupy/function.so"], "candidate"),
        ("registered_op", ["/a/extension.so", "/a/libtorch_cpu.so"], "candidate"),
        ("compiled_in_memory", [""], "candidate"),
    ],
)
def test_a_launch_belongs_to_the_library_that_made_it(kernel, callers, origin):
    stack = ["libffi.so", "python", "libcupti.so.13", "libcuda.so.1", *callers, "python", "/a/libtorch_cuda.so"]
    assert origin_of(kernel, between(stack, "python")) == origin


def test_an_amd_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UsageError, match="ROCm"):
        verify(SOFTMAX, "softmax")


def test_tilelangs_error_is_cut_to_its_reason_and_the_candidates_line(tmp_path):
    (path := tmp_path / "candidate.py").write_text("x = 1\nbuild()\n")
    compiler = {"__name__": "tilelang.language.builder"}
    exec("def build(): raise RuntimeError('`total` is used outside its region!\\nIfFrame(stmts=())')", compiler)
    with pytest.raises(RuntimeError) as raised:
        exec(compile(path.read_text(), str(path), "exec"), {"build": compiler["build"]})
    failure = describe(raised.value, OwnCode(types.SimpleNamespace(module=None, path=str(path), trees=())))
    assert (failure.message, failure.line) == ("RuntimeError: `total` is used outside its region!", 2)


def test_cute_dsls_invalid_intermediate_code_is_reported_by_its_cause(tmp_path):
    (path := tmp_path / "candidate.py").touch()
    error = RuntimeError()
    error.message = "ICE IR Verification Failed"
    error.cause = "Verification failed:\nerror: unknown: 'cute.copy' op cannot copy 16 bits.\n note: see %468"
    with pytest.raises(RuntimeError) as raised:
        exec("raise error", {"__name__": "cutlass.base_dsl.dsl", "error": error})
    failure = describe(raised.value, OwnCode(types.SimpleNamespace(module=None, path=str(path), trees=())))
    assert failure.message == "CuTe DSL's compiler: 'cute.copy' op cannot copy 16 bits."
