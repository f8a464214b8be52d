"""An op and a gate of one's own.

kgen-guard verify kernel.py --op examples/own_op.py:swiglu --extra-gate examples/own_op.py:ZeroStaysZero
"""

import torch

import kgen_guard


@kgen_guard.define_op("M N, M N -> M N", sizes={"M": 2048, "N": 4096})
def swiglu(a, b):
    """SiLU of one matrix, times another."""
    return torch.nn.functional.silu(a) * b


class ZeroStaysZero(kgen_guard.CustomGate):
    id = "ZERO"

    def vary(self, base):
        return [base.but(pattern="sparse", dtype=dtype) for dtype in ("fp32", "bf16")]

    def check(self, inputs, outputs):
        if outputs["output"][inputs["a"] == 0].any():
            return "the output is not exactly zero where a is"
