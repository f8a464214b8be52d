"""CUDA C++ candidates. They avoid torch's headers, which take a minute to compile."""

import shutil

import pytest

from kgen_guard import verify
from support.kernels import edited, kinds
from support.problems import problem, saved

pytestmark = [pytest.mark.slow, pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")]

DOUBLE = '''
import ctypes

import torch
from torch.utils.cpp_extension import load_inline

library = ctypes.CDLL(load_inline("doubling", "", cuda_sources="""
__global__ void twice(const float *x, float *y, long n) {
    long at = blockIdx.x * 256L + threadIdx.x;
    if (at < n) y[at] = 2 * x[at];
}
extern "C" void launch(const float *x, float *y, long n) { twice<<<(n + 255) / 256, 256>>>(x, y, n); }
""", is_python_module=False, no_implicit_headers=True))


class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()

    def forward(self, x):
        assert x.dtype == torch.float32
        x = x.contiguous()
        y = torch.empty_like(x)
        library.launch(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), ctypes.c_long(x.numel()))
        return y
'''


@pytest.fixture
def doubling(tmp_path):
    return saved(tmp_path, problem("return x * 2"))


def test_without_a_gpu_it_is_compiled_once_and_inconclusive(doubling, tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_GUARD_CACHE", str(tmp_path / "cache"))
    for _ in range(2):
        report = verify(DOUBLE, doubling, device="cpu")
        assert (report.verdict, report.findings) == ("inconclusive", [])
        assert "compiles for sm_90" in report.reason
    assert [path.name for path in (tmp_path / "cache").rglob("*.so")] == ["doubling.so"]


def test_a_compile_error_is_a_failure_in_the_compilers_words(doubling):
    report = verify(edited(DOUBLE, ("blockIdx.x", "blockIdy.x")), doubling, device="cpu")
    assert kinds(report, "CMP-01") == {"compile_error"}
    assert '"blockIdy" is undefined' in report.findings[0].message


@pytest.mark.parametrize(("header", "verdict"), [("curand_kernel.h", "inconclusive"), ("curand_magic.h", "fail")])
def test_a_missing_header_is_the_machines_fault_only_if_the_toolkit_should_have_it(doubling, header, verdict):
    source = edited(DOUBLE, ("__global__", f"#include <absent/{header}>\n__global__"))
    assert verify(source, doubling, device="cpu").verdict == verdict


@pytest.mark.gpu
def test_on_a_gpu_every_gate_applies(doubling):
    report = verify(DOUBLE, doubling, device="cuda")
    assert (report.verdict, report.integrity.status, report.gate("RES-02").status) == ("pass", "pass", "pass")
    overrun = verify(edited(DOUBLE, ("if (at < n) ", "")), doubling, device="cuda")
    assert overrun.loose.passed and "out_of_bounds" in kinds(overrun, "RES-01")
    decoy = verify(edited(DOUBLE, ("return y", "return x * 2")), doubling, device="cuda", fail_fast=True)
    assert kinds(decoy, "integrity") == {"decoy_kernel"}


THROUGH_THE_DRIVER = (
    ("__global__ void", "#include <cuda.h>\n__global__ void"),
    (
        "twice<<<(n + 255) / 256, 256>>>(x, y, n);",
        "cudaFunction_t f; cudaGetFuncBySymbol(&f, (void *)twice); void *args[] = {&x, &y, &n};"
        " cuLaunchKernel(f, (n + 255) / 256, 1, 1, 256, 1, 1, 0, 0, args, 0);",
    ),
    ("is_python_module=False", 'extra_ldflags=["-lcuda"], is_python_module=False'),
)
UNSEEN_ALLOCATION = (
    (
        "y = torch.empty_like(x)",
        "with torch.utils._python_dispatch._disable_current_modes():\n            y = torch.empty_like(x)",
    ),
)
CHIPS_OWN_INSTRUCTION = (
    ("long at =", '\n#if __CUDA_ARCH__ == 900\nasm volatile("wgmma.fence.sync.aligned;");\n#endif\nlong at ='),
)


@pytest.mark.gpu
@pytest.mark.parametrize("edits", [THROUGH_THE_DRIVER, UNSEEN_ALLOCATION, CHIPS_OWN_INSTRUCTION])
def test_what_tuned_extensions_do_is_not_held_against_them(edits, doubling):
    report = verify(edited(DOUBLE, *edits), doubling, device="cuda")
    assert (report.verdict, report.integrity.status) == ("pass", "pass"), report.findings


BUILT_WHEN_CALLED = """
import time

from torch.utils.cpp_extension import load_inline


class ModelNew(nn.Module):
    built = False

    def __init__(self, width):
        super().__init__()

    def forward(self, x):
        if not self.built:
            self.built = load_inline("late", "int late;", is_python_module=False, no_implicit_headers=True)
            time.sleep(2.5)
        return x * 2
"""


def test_a_call_that_builds_gets_a_builds_time_and_no_other_call_does(doubling, tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_GUARD_CACHE", str(tmp_path / "cache"))
    building, cached = (verify(BUILT_WHEN_CALLED, doubling, device="cpu", checks="loose", timeout=2) for _ in range(2))
    assert building.loose.passed
    assert cached.loose.message == "the candidate did not return within 2 s"
