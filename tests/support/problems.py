"""Small KernelBench-style problems and candidates, written for these tests."""

from support.kernels import HEADER

AFFINE = """
import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)
        self.scale = nn.Parameter(torch.ones(out_features))

    def forward(self, x):
        return torch.sigmoid(self.linear(x) * self.scale)


batch_size = 256
in_features, out_features = 1024, 2 * 256


def get_inputs():
    return [torch.rand(batch_size, in_features)]


def get_init_inputs():
    return [in_features, out_features]
"""

AFFINE_KERNEL = (
    HEADER
    + """

@triton.jit
def scaled_sigmoid(x_ptr, scale_ptr, y_ptr, n, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n, other=0.0).to(tl.float32)
    scale = tl.load(scale_ptr + at % width).to(tl.float32)
    tl.store(y_ptr + at, tl.sigmoid(x * scale), mask=at < n)


class ModelNew(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.fc = nn.Linear(in_features, out_features)
        self.gain = nn.Parameter(torch.ones(out_features))

    def forward(self, x):
        x = self.fc(x.cuda()).contiguous()
        y = torch.empty_like(x)
        scaled_sigmoid[(triton.cdiv(x.numel(), 256),)](x, self.gain, y, x.numel(), x.shape[1], BLOCK=256)
        return y
"""
)


def problem(forward, inputs="torch.rand(rows, columns)", layers="pass", arguments="x", sizes="rows = 64\ncolumns = 96"):
    """A problem whose layers may read `width`, which is the constant `columns`."""
    return f"""
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        {layers}

    def forward(self, {arguments}):
        {forward}


{sizes}


def get_inputs():
    return [{inputs}]


def get_init_inputs():
    return [columns]
"""


def saved(folder, source, name="problem.py"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source, encoding="utf-8")
    return path
