"""Faults that only a module can have: in its training mode, and in what it assumes of its weights."""

import pytest

from kgen_guard import verify
from support.kernels import HEADER, all_but, edited, kinds
from support.problems import problem, saved

PROBLEM = problem(
    "return self.drop(torch.relu(x * self.scale))",
    layers="self.drop, self.scale = nn.Dropout(0.3), nn.Parameter(torch.tensor([2.0]))",
)
KERNEL = f"""{HEADER}
from torch import nn

@triton.jit
def fused(x_ptr, scale_ptr, y_ptr, width, p, seed, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    at, scale = row * width + columns, tl.load(scale_ptr)
    y = tl.maximum(tl.load(x_ptr + at, columns < width) * scale, 0.0)
    tl.store(y_ptr + at, tl.where(tl.rand(seed, at) >= p, y / (1 - p), 0.0), columns < width)

class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([2.0]))

    def forward(self, x):
        y, (rows, width), seed = torch.empty_like(x), x.shape, int(torch.randint(2, 2**30, ()))
        fused[(rows,)](x, self.scale, y, width, 0.3 * self.training, seed, BLOCK=triton.next_power_of_2(width))
        return y
"""
TORCH_IN_TRAINING = """def forward(self, x):
        if self.training:
            return nn.functional.dropout(torch.relu(x * self.scale), 0.3)"""


def check(tmp_path, *edits):
    options = {"device": "cpu", "waive": all_but("integrity", "CMP-01"), "fuzz": 0, "explain": False}
    return verify(edited(KERNEL, *edits), saved(tmp_path, PROBLEM), fail_fast=True, **options)


def test_the_right_kernel_passes(tmp_path):
    report = check(tmp_path)
    assert report.passed, report.feedback()


@pytest.mark.parametrize(("offset", "axis"), [("columns", 0), ("row + 0 * columns", 1)])
def test_a_dropout_mask_may_not_repeat_along_an_axis(tmp_path, offset, axis):
    (found,) = check(tmp_path, ("tl.rand(seed, at)", f"tl.rand(seed, {offset})")).findings
    assert found.kind == "wrong_dropout" and f"repeats along axis {axis}" in found.message


def test_training_mode_may_not_be_left_to_torch(tmp_path):
    report = check(tmp_path, ("def forward(self, x):", TORCH_IN_TRAINING))
    assert kinds(report, "integrity") == {"no_kernel"} and report.integrity.own_share == 0


def test_a_weights_sign_may_not_be_taken_for_granted(tmp_path):
    (found,) = check(tmp_path, ("width) * scale, 0.0)", "width), 0.0) * scale")).findings
    assert found.probe.negated_weights and not found.beyond and "sign" in found.cause
