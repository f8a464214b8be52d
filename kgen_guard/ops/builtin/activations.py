"""Elementwise activations of a matrix."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from kgen_guard.ops.builtin.rows import COLUMNS, ROWS, row_op
from kgen_guard.ops.schema import SchemaOp, Variant


def _activation(name: str, summary: str, formula: str, function: Callable[..., Tensor], **default: float) -> SchemaOp:
    keywords = "".join(f", {keyword}={value}" for keyword, value in default.items())
    return row_op(
        name=name,
        summary=summary,
        prototype=f"{name}(x{keywords}) -> y",
        mathematics=f"y = {formula}",
        function=function,
        axes={"M": ROWS, "N": replace(COLUMNS, limit=2**20, reduced=False)},
        contained_by="M N",
        calls={f"with {keyword}=1.7": Variant(scalars={keyword: 1.7}) for keyword in default},
    )


gelu = _activation(
    "gelu",
    "The exact GELU, not its tanh approximation.",
    "x / 2 * (1 + erf(x / sqrt(2)))",
    lambda x: x / 2 * (1 + torch.erf(x * 0.5**0.5)),
)
silu = _activation("silu", "SiLU, also called swish.", "x * sigmoid(x)", lambda x: x * x.sigmoid())
relu = _activation("relu", "The rectifier.", "max(x, 0)", lambda x: x.relu())
leaky_relu = _activation(
    "leaky_relu",
    "The leaky rectifier.",
    "x if x > 0 else negative_slope * x",
    lambda x, negative_slope=0.01: functional.leaky_relu(x, negative_slope),
    negative_slope=0.01,
)
elu = _activation(
    "elu",
    "The exponential linear unit.",
    "x if x > 0 else alpha * (exp(x) - 1)",
    lambda x, alpha=1.0: functional.elu(x, alpha),
    alpha=1.0,
)
sigmoid = _activation("sigmoid", "The logistic function.", "1 / (1 + exp(-x))", lambda x: x.sigmoid())
tanh = _activation("tanh", "The hyperbolic tangent.", "tanh(x)", lambda x: x.tanh())
