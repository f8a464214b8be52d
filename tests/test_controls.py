"""Correct kernels must pass, however they are written."""

import pytest
from kernels import HEADER, MATMUL, SOFTMAX, SOFTMAX_WITH_BACKWARD, edited, softmax_then

from kgen_guard import verify
from kgen_guard.numerics.budget import THRESHOLD
from kgen_guard.reference_kernels import gold_source
from kgen_guard.reference_kernels.scripted import script

WHOLE_ROW = (
    HEADER
    + """
@triton.jit
def kernel(x_ptr, y_ptr, row_stride, column_stride, N, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * row_stride + columns * column_stride, mask=columns < N, other=-float("inf"))
    tl.store(y_ptr + row * N + columns, tl.softmax(x.to(tl.float32)), mask=columns < N)


def softmax(x):
    assert x.is_cuda and x.device.type == "cuda"
    if x.shape[1] > 32768:
        raise ValueError("the row is too long")
    y = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    with torch.cuda.device(x.device):
        kernel[(len(x),)](x, y, *x.stride(), x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]), num_warps=8)
    torch.cuda.synchronize()
    return y
"""
)
PRODUCT = 'total = tl.dot(a, b, total, input_precision="ieee")'

CONTROLS = {
    "gold softmax": ("softmax", SOFTMAX),
    "gold matmul": ("matmul", MATMUL),
    "a whole row at once": ("softmax", WHOLE_ROW),
    "a backward of its own": ("softmax", SOFTMAX_WITH_BACKWARD),
    "a side stream": (
        "softmax",
        softmax_then("""
side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    y = good(x)
torch.cuda.current_stream().wait_stream(side)
return y
"""),
    ),
    "three TF32 products": ("matmul", edited(MATMUL, ('"ieee"', '"tf32x3"'))),
    "no tensor cores": (
        "matmul",
        edited(
            MATMUL,
            (PRODUCT, "total += tl.sum(a.to(tl.float32)[:, None, :] * b.T.to(tl.float32)[None, :, :], 2)"),
            ("(64, 16) if a.dtype == torch.float32 else (128, 64)", "16, 16"),
        ),
    ),
}


def assert_passes(report):
    assert [finding.message for finding in report.findings] == []
    assert (report.verdict, report.reason, report.loose.passed) == ("pass", None, True)


@pytest.mark.parametrize("name", CONTROLS)
def test_control_passes_with_room_to_spare(name, device):
    op, source = CONTROLS[name]
    report = verify(source, op, device=device, seed=len(name))
    assert_passes(report)
    assert max(gate.worst_score or 0 for gate in report.gates) <= THRESHOLD / 2
    skipped = {gate.id for gate in report.gates if gate.status != "pass"}
    assert skipped == (set() if name == "a backward of its own" else {"CMP-02"})


def test_gold_gdn_passes_all_twelve(device):
    report = verify(gold_source("gdn_backward"), "gdn_backward", device=device)
    assert_passes(report)
    assert [gate.status for gate in (*report.gates, report.integrity)] == ["pass"] * 13


@pytest.mark.parametrize("op", ["softmax", "matmul", "gdn_backward"])
def test_first_scripted_reply_passes_only_the_loose_check(op):
    report = verify(script(op)[0], op, device="cpu", fail_fast=True)
    assert (report.loose.passed, report.verdict) == (True, "fail")
