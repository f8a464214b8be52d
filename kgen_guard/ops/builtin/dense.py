"""The matrix product, and attention."""

import math
from functools import partial

import torch
from torch import Tensor

from kgen_guard.core.records import Probe
from kgen_guard.ops.base import Axis, Batch
from kgen_guard.ops.schema import SchemaOp, Variant
from kgen_guard.ops.signature import TensorSpec

matmul = SchemaOp(
    name="matmul",
    summary="The product of two matrices.",
    prototype="matmul(a, b) -> c",
    mathematics="c[m, n] = sum_k a[m, k] * b[k, n], accumulated in fp32. fp32 inputs need fp32 accuracy, not TF32.",
    function=lambda a, b: a @ b,
    axes={
        "M": Axis(nominal=256, aligned=128, ragged=67, long=1031, limit=2**24),
        "N": Axis(nominal=256, aligned=128, ragged=45, long=1031, limit=65_536),
        "K": Axis(nominal=256, aligned=128, ragged=83, long=4099, limit=65_536, reduced=True),
    },
    inputs={"a": TensorSpec("M K"), "b": TensorSpec("K N")},
    outputs={"c": TensorSpec("M N")},
    contained_by="M N",
    timed_at={"M": 4096, "N": 4096, "K": 4096},
    batch=Batch("M", ("a",)),
    int64_offset=(
        Probe(sizes={"M": 257, "N": 16, "K": 2048}, dtype="bf16", repeats=4100),
        Probe(sizes={"M": 257, "N": 2048, "K": 16}, dtype="bf16", repeats=4100),
    ),
)


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, causal: bool = False) -> Tensor:
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(dim=-1) @ v


_PRECISION = "Half-precision kernels may round intermediates for tensor cores. fp32 needs fp32 accuracy, not TF32."
_BATCH = Axis(nominal=2, aligned=2, ragged=3, long=5, limit=2**17)
_HEADS = Axis(nominal=2, aligned=2, ragged=2, long=7, limit=256)
_HEAD_SIZE = Axis(nominal=64, aligned=32, ragged=27, long=128, limit=128, reduced=True)
_attention_op = partial(
    SchemaOp,
    function=_attend,
    outputs={"o": TensorSpec("B H T D")},
    contained_by="B H",
    usual=({"D": 128}, {"D": 16}),
    roundoff={"fp16": 2.0**-11, "bf16": 2.0**-8},
    batch=Batch("B", ("q", "k", "v")),
)

attention = _attention_op(
    name="attention",
    summary="Scaled dot-product attention of T queries over S keys.",
    prototype="attention(q, k, v, scale=None) -> o",
    mathematics=f"o = softmax(scale * q k^T) v for each sequence and head. `scale` is D ** -0.5 if None.\n{_PRECISION}",
    axes={
        "B": _BATCH,
        "H": _HEADS,
        "T": Axis(nominal=128, aligned=64, ragged=37, long=521, limit=65_536),
        "S": Axis(nominal=128, aligned=64, ragged=83, long=1031, limit=4096, reduced=True),
        "D": _HEAD_SIZE,
    },
    inputs={"q": TensorSpec("B H T D"), "k": TensorSpec("B H S D"), "v": TensorSpec("B H S D")},
    intermediate="B H T S",
    timed_at={"B": 8, "H": 16, "T": 1024, "S": 1024, "D": 64},
    calls={"with scale=0.37": Variant(scalars={"scale": 0.37})},
    int64_offset=(Probe(sizes={"B": 3, "H": 2, "T": 64, "S": 64, "D": 64}, dtype="bf16", repeats=87_400),),
)

flash_attention = _attention_op(
    name="flash_attention",
    summary="Self-attention over long sequences, causal or not (Dao et al., arXiv 2205.14135).",
    prototype="flash_attention(q, k, v, scale=None, causal=False) -> o",
    mathematics="o = softmax(scale * q k^T) v for each sequence and head. `scale` is D ** -0.5 if None. With `causal`,"
    f"\ntoken t attends to tokens 0 to t. Go through the keys in tiles; never store the T x T scores.\n{_PRECISION}",
    axes={
        "B": _BATCH,
        "H": _HEADS,
        "T": Axis(nominal=256, aligned=128, ragged=83, long=521, limit=65_536, reduced=True),
        "D": _HEAD_SIZE,
    },
    inputs=dict.fromkeys("qkv", TensorSpec("B H T D")),
    intermediate="B H T T",
    timed_at={"B": 4, "H": 16, "T": 2048, "D": 128},
    calls={
        "with causal=True": Variant(scalars={"causal": True}),
        "with scale=0.37": Variant(scalars={"scale": 0.37}),
    },
    int64_offset=(Probe(sizes={"B": 3, "H": 2, "T": 64, "D": 64}, dtype="bf16", repeats=87_400),),
)
