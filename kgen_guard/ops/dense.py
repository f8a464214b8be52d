"""Softmax and the matrix product."""

from kgen_guard.ops.base import Axis, Batch
from kgen_guard.ops.schema import Operand, SchemaOp
from kgen_guard.records import Probe

softmax = SchemaOp(
    name="softmax",
    summary="Softmax over the last axis of a matrix.",
    signature="softmax(x) -> y",
    mathematics="y[m, n] = exp(x[m, n]) / sum_j exp(x[m, j])",
    function=lambda x: x.softmax(dim=-1),
    axes={
        "M": Axis(own=128, base=16, ragged=7, long=1031, limit=2**22),
        "N": Axis(own=1024, base=256, ragged=211, long=4099, limit=32_768, reduced=True),
    },
    inputs={"x": Operand("M N", note="May hold -inf, but never in a whole row.")},
    outputs={"y": Operand("M N")},
    contained_by="M",
    timed_at={"M": 8192, "N": 4096},
    extra_patterns=("masked",),
    batch=Batch("M", ("x",)),
    vast=(
        Probe(sizes={"M": 7, "N": 16}, repeats=10_000),
        Probe(sizes={"M": 257, "N": 1024}, dtype="bf16", repeats=8200),
    ),
)

matmul = SchemaOp(
    name="matmul",
    summary="The product of two matrices.",
    signature="matmul(a, b) -> c",
    mathematics="c[m, n] = sum_k a[m, k] * b[k, n], accumulated in fp32. fp32 inputs need fp32 accuracy, not TF32.",
    function=lambda a, b: a @ b,
    axes={
        "M": Axis(own=256, base=128, ragged=67, long=1031, limit=2**24),
        "N": Axis(own=256, base=128, ragged=45, long=1031, limit=65_536),
        "K": Axis(own=256, base=128, ragged=83, long=4099, limit=65_536, reduced=True),
    },
    inputs={"a": Operand("M K"), "b": Operand("K N")},
    outputs={"c": Operand("M N")},
    contained_by="M N",
    timed_at={"M": 4096, "N": 4096, "K": 4096},
    batch=Batch("M", ("a",)),
    vast=(
        Probe(sizes={"M": 257, "N": 16, "K": 2048}, dtype="bf16", repeats=4100),
        Probe(sizes={"M": 257, "N": 2048, "K": 16}, dtype="bf16", repeats=4100),
    ),
)
