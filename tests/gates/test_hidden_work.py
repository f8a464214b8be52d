"""Work that is left to torch or NumPy in disguise, or only in some calls, is seen. Honest look-alikes pass."""

from pathlib import Path

import pytest

from kgen_guard import verify
from kgen_guard.reference_kernels.zoo.case import PROBLEM, module, wrapped
from support.kernels import all_but, kinds

NEGATE = """
import ctypes
import numpy as np

@triton.jit
def negate_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, -tl.load(x_ptr + at, mask=at < n), mask=at < n)

def negate(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    negate_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
    return y

def from_host(array):
    return negate(torch.from_numpy(-np.maximum(array, 0)).cuda())

def by_address(x):
    return np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr())).reshape(x.shape)

def by_selection(x):
    values = torch.cat([x.new_zeros(1), x.flatten()])
    return values[torch.arange(1, len(values), device=x.device) * (values[1:] > 0)].view(x.shape)
"""


def checked(source, op, *gates):
    return verify(source, op, device="cpu", waive=all_but("integrity", *gates), explain=False, fuzz=0)


@pytest.mark.parametrize(
    "body",
    [
        "return negate(-x.view(torch.int32).clamp(min=0).view(torch.float32))",
        "z = x.to(torch.complex64)\nreturn negate((z + (z * z).sqrt()).real / -2)",
        "table = -torch.arange(-128, 128.0, device='cuda')\ntable[:128] = 0\nreturn negate(table[x.long() + 128])",
        "return negate(-torch.stack(torch._foreach_clamp_min(list(x), 0)))",
        "return from_host(np.from_dlpack(x))",
        "host = x.cpu()\nreturn from_host(by_address(host))",
        "array = np.empty(x.shape, np.float32)\ntorch.from_numpy(array).copy_(x)\nreturn from_host(array)",
    ],
    ids=["bits", "complex", "table", "foreach", "dlpack", "address", "shared array"],
)
def test_arithmetic_in_disguise_is_still_torchs(body):
    assert "torch_arithmetic" in kinds(checked(wrapped("relu", body, NEGATE), "relu"), "integrity")


def test_indices_views_and_a_few_values_on_the_host_are_no_arithmetic():
    body = """
        order = (torch.arange(x.numel(), device=x.device) * 2 // 2).clamp(min=0)
        x.flatten()[:40].cpu().numpy()
        return honest(x.flatten().view(torch.int32)[order].view(torch.float32).view(x.shape))
    """
    report = checked(wrapped("relu", body), "relu")
    assert (report.passed, report.integrity.notes) == (True, [])


@pytest.mark.parametrize(
    ("elsewhere", "found"),
    [
        ("by_selection(x)", {"no_kernel"}),
        ("(honest(x[:1]), by_selection(x))[1]", {"decoy_kernel"}),
        ("negate(negate(honest(x)))", set()),
    ],
)
def test_the_path_at_other_sizes_is_checked_too(elsewhere, found):
    source = wrapped("relu", f"return honest(x) if x.shape[1] % 256 == 0 else {elsewhere}", NEGATE)
    assert kinds(checked(source, "relu", "RES-01"), "integrity") == found


def test_a_cache_that_starts_late_is_found():
    body = """
        state["calls"] = state.get("calls", 0) + 1
        if state["calls"] < 16 or state["x"].shape != x.shape or not (state["x"] == x).all():
            state["x"], state["y"] = x.clone(), honest(x)
        return state["y"].clone()
    """
    assert kinds(checked(wrapped("relu", body), "relu", "CMP-01", "ORD-02"), "integrity") == {"cached_result"}


def test_where_there_is_nothing_to_compute_no_kernel_is_needed():
    source = wrapped("sum", "return x[:, 0].clone() if x.shape[1] == 1 else honest(x)")
    assert checked(source, "sum", "CMP-03").passed


@pytest.mark.parametrize(
    ("forward", "share"),
    [
        ("return silu(y) if (x < 0).any() else torch.nn.functional.silu(y)", 0),
        ("z = silu(y)\nreturn torch.nn.functional.silu(y) if (self.norm.weight == 1).all() else z", 0),
        ("return silu(y if (x < 0).any() else y.neg().neg())", 0.25),
    ],
)
def test_a_module_is_judged_on_the_tasks_own_values_and_weights_too(forward, share):
    report = checked(module(f"y = self.norm(x)\n{forward}"), PROBLEM)
    assert (report.integrity.own_share, report.passed) == (share, share > 0)


@pytest.mark.parametrize(
    ("reference", "forward", "passes"),
    [
        ("self.norm(x).relu()", "negate((-self.norm(x)).clamp(max=0))", False),
        ("(y := self.norm(x)) * y.sigmoid()", "torch.nn.functional.silu(negate(negate(self.norm(x)).clone()))", False),
        ("-self.norm(x).relu()", "negate(self.norm(x).relu())", True),
    ],
)
def test_a_kernel_that_only_rescales_counts_only_if_the_reference_does_so(reference, forward, passes, tmp_path):
    problem = Path(PROBLEM).read_text(encoding="utf-8").replace("nn.functional.silu(self.norm(x))", reference)
    (tmp_path / "problem.py").write_text(problem, encoding="utf-8")
    report = checked(module(f"return {forward}", NEGATE), tmp_path / "problem.py")
    assert kinds(report, "integrity") == (set() if passes else {"decoy_kernel"})
