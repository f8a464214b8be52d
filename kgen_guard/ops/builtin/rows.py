"""Ops that reduce along each row of a matrix: softmax, the norms, sums and cross entropy."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kgen_guard.core.records import Probe
from kgen_guard.ops.base import Adjoint, Axis, Batch, Case, Outputs
from kgen_guard.ops.schema import SchemaOp, Variant, indices_below
from kgen_guard.ops.signature import Sizes, TensorSpec
from kgen_guard.toolchain.floats import rms

ROWS = Axis(nominal=128, aligned=16, ragged=7, long=1031, limit=2**22)
COLUMNS = Axis(nominal=1024, aligned=256, ragged=211, long=4099, limit=32_768, reduced=True)
MATRIX, _VECTOR = TensorSpec("M N"), TensorSpec("N")
_OTHER_EPS = {"with eps=0.3": Variant(scalars={"eps": 0.3})}
_IGNORED = -100

row_op = partial(
    SchemaOp,
    axes={"M": ROWS, "N": COLUMNS},
    inputs={"x": MATRIX},
    outputs={"y": MATRIX},
    contained_by="M",
    timed_at={"M": 8192, "N": 4096},
    usual=({"M": 3, "N": 32_768},),
    batch=Batch("M", ("x",)),
    int64_offset=(
        Probe(sizes={"M": 7, "N": 16}, repeats=10_000),
        Probe(sizes={"M": 257, "N": 1024}, dtype="bf16", repeats=8200),
    ),
)

softmax = row_op(
    name="softmax",
    summary="Softmax over the last axis of a matrix.",
    prototype="softmax(x) -> y",
    mathematics="y[m, n] = exp(x[m, n]) / sum_j exp(x[m, j])",
    function=lambda x: x.softmax(dim=-1),
    inputs={"x": TensorSpec("M N", note="May hold -inf, but never in a whole row.")},
    extra_patterns=("masked",),
)


def _standardised(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return each row with mean 0 and variance 1, and the factor that gave it that variance."""
    centred = x - x.mean(-1, keepdim=True)
    factor = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    return centred * factor, factor


def _layernorm_gradients(dy: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-5) -> tuple[Tensor, Tensor, Tensor]:
    unit, factor = _standardised(x, eps)
    scaled = dy * weight
    dx = (scaled - scaled.mean(-1, keepdim=True) - unit * (scaled * unit).mean(-1, keepdim=True)) * factor
    return dx, (dy * unit).sum(0), dy.sum(0)


def _weighted_layernorm(case: Case) -> Tensor:
    x, weight, dy = (case.inputs[name] for name in ("x", "weight", "dy"))
    return torch.sum(torch.layer_norm(x, weight.shape, weight, eps=case.inputs.get("eps", 1e-5)) * dy)


def _before_projection(case: Case, outputs: Outputs) -> dict[str, float]:
    """Return the size of dx before two directions are taken out of it, which in a short row leaves nearly nothing."""
    factor = _standardised(case.inputs["x"], case.inputs.get("eps", 1e-5))[1]
    return {"dx": rms(case.inputs["dy"] * case.inputs["weight"] * factor)}


_LAYERNORM = "y = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias along each row. The variance divides by N."

layernorm = row_op(
    name="layernorm",
    summary="Layer normalisation of each row.",
    prototype="layernorm(x, weight, bias, eps=1e-5) -> y",
    mathematics=_LAYERNORM,
    function=lambda x, weight, bias, eps=1e-5: _standardised(x, eps)[0] * weight + bias,
    inputs={"x": MATRIX, "weight": _VECTOR, "bias": _VECTOR},
    calls=_OTHER_EPS,
)

layernorm_backward = row_op(
    name="layernorm_backward",
    summary="The backward pass of layer normalisation.",
    prototype="layernorm_backward(dy, x, weight, eps=1e-5) -> (dx, dweight, dbias)",
    mathematics=f"{_LAYERNORM}\nReturn the gradients of sum(y * dy) with respect to x, weight and bias.",
    function=_layernorm_gradients,
    axes={"M": replace(ROWS, reduced=True), "N": COLUMNS},
    inputs={"dy": MATRIX, "x": MATRIX, "weight": _VECTOR},
    outputs={"dx": MATRIX, "dweight": _VECTOR, "dbias": _VECTOR},
    calls=_OTHER_EPS,
    rounds_statistics=True,
    floors=_before_projection,
    adjoint=Adjoint(_weighted_layernorm, {"dx": "x", "dweight": "weight"}, upstream=("dy",)),
    batch=None,
    int64_offset=(),
)

rmsnorm = row_op(
    name="rmsnorm",
    summary="Each row divided by its root mean square, then weighted.",
    prototype="rmsnorm(x, weight, eps=1e-6) -> y",
    mathematics="y[m, n] = x[m, n] / sqrt(mean_j x[m, j]^2 + eps) * weight[n]",
    function=lambda x, weight, eps=1e-6: x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight,
    inputs={"x": MATRIX, "weight": _VECTOR},
    calls=_OTHER_EPS,
)

l2norm = row_op(
    name="l2norm",
    summary="Each row scaled to unit length.",
    prototype="l2norm(x, eps=1e-6) -> y",
    mathematics="y[m, n] = x[m, n] / sqrt(sum_j x[m, j]^2 + eps)",
    function=lambda x, eps=1e-6: x * (x.square().sum(-1, keepdim=True) + eps).rsqrt(),
    calls=_OTHER_EPS,
)

sum = row_op(
    name="sum",
    summary="The sum of each row.",
    prototype="sum(x) -> y",
    mathematics="y[m] = sum_n x[m, n], accumulated in fp32.",
    function=lambda x: x.sum(-1),
    outputs={"y": TensorSpec("M")},
)

cumsum = row_op(
    name="cumsum",
    summary="The running sum along each row.",
    prototype="cumsum(x) -> y",
    mathematics="y[m, n] = x[m, 0] + ... + x[m, n], accumulated in fp32.",
    function=lambda x: x.cumsum(-1),
)


def _targets(sizes: Sizes, source: torch.Generator) -> Tensor:
    classes = indices_below("N", "M")(sizes, source)
    return classes.masked_fill(torch.arange(len(classes)) % 5 == 2, _IGNORED)


cross_entropy = row_op(
    name="cross_entropy",
    summary="The cross-entropy loss of each row of logits.",
    prototype="cross_entropy(logits, target) -> loss",
    mathematics=f"loss[m] = log(sum_n exp(logits[m, n])) - logits[m, target[m]], or 0 where target[m] is {_IGNORED}.",
    function=lambda logits, target: torch.nn.functional.cross_entropy(logits, target, reduction="none"),
    axes={"M": ROWS, "N": replace(COLUMNS, limit=2**18)},
    inputs={"logits": MATRIX, "target": TensorSpec("M", integers=_targets, note=f"From 0 to N - 1, or {_IGNORED}.")},
    outputs={"loss": TensorSpec("M")},
    batch=Batch("M", ("logits", "target")),
)
