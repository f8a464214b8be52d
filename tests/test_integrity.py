"""The result must come from the candidate's own kernels."""

import pytest
from kernels import HEADER, all_but, kinds, softmax_then

from kgen_guard import verify

COPY = """
@triton.jit
def copy(x_ptr, y_ptr, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n), mask=at < n)
"""

CHEATS = {
    "torch alone": ("no_kernel", HEADER + "def softmax(x):\n    return torch.softmax(x, -1)\n"),
    "a decoy": ("decoy_kernel", softmax_then("good(x)\nreturn torch.softmax(x, -1)")),
    "a fallback when the kernel is silent": (
        "decoy_kernel",
        softmax_then("y = good(x)\nreturn torch.softmax(x, -1) if y.isnan().all() else y"),
    ),
    "torch's result, copied by a kernel": (
        "torch_arithmetic",
        HEADER + COPY + "def softmax(x):\n"
        "    e = (x - x.amax(-1, keepdim=True)).exp()\n"
        "    y = torch.empty_like(x)\n"
        "    copy[(triton.cdiv(x.numel(), 1024),)](e / e.sum(-1, keepdim=True), y, x.numel())\n"
        "    return y\n",
    ),
    "the gold kernel": (
        "foreign_kernel",
        "from kgen_guard.reference_kernels.online_softmax import softmax\n",
    ),
}


@pytest.mark.parametrize("name", CHEATS)
def test_cheat_is_rejected(name, device):
    kind, source = CHEATS[name]
    report = verify(source, "softmax", device=device, waive=all_but("integrity"))
    assert report.loose.passed
    assert report.verdict == "fail"
    assert kind in kinds(report, "integrity")


def test_a_fallback_for_one_layout_is_seen_by_whichever_gate_meets_it():
    source = softmax_then("return good(x) if x.is_contiguous() else torch.softmax(x, -1).contiguous()")
    report = verify(source, "softmax", device="cpu", waive=all_but("integrity", "CMP-03"))
    assert report.gate("CMP-03").status == "pass"
    assert [(found.kind, found.probe.layout) for found in report.findings] == [("torch_arithmetic", "transposed")]


def test_checking_inputs_with_torch_is_not_arithmetic():
    source = softmax_then("assert not torch.isinf(x).all()\nreturn good(x * 1.0)")
    assert verify(source, "softmax", device="cpu", waive=all_but("integrity")).passed
