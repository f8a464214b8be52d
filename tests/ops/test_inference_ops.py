"""What `define_op` can say of inference kernels, on the five examples."""

import pytest
import torch

from kgen_guard import UsageError, define_op, verify
from kgen_guard.core.records import Integers, Probe
from kgen_guard.ops.loaders import resolve_op
from support.formats import EXAMPLES
from support.kernels import HEADER, all_but, edited

FUSED = f"""{HEADER}

@triton.jit
def kernel(x_ptr, residual_ptr, weight_ptr, H, eps, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row, inside = tl.program_id(0) * H + at, at < H
    total = tl.load(x_ptr + row, inside, 0).to(tl.float32) + tl.load(residual_ptr + row, inside, 0).to(tl.float32)
    tl.store(residual_ptr + row, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / H + eps)
    tl.store(x_ptr + row, total * scale * tl.load(weight_ptr + at, inside).to(tl.float32), inside)


def fused_add_rmsnorm(x, residual, weight, eps):
    kernel[(len(x),)](x, residual, weight, x.shape[1], eps, BLOCK=triton.next_power_of_2(x.shape[1]))
"""


def example(name):
    return resolve_op(f"{EXAMPLES}/inference_ops.py:{name}")


def inputs(op, sizes, **fields):
    return op.build(Probe(sizes=sizes, dtype=op.contract.dtypes[0], **fields), torch.device("cpu")).inputs


def test_multiples_lists_and_constants_hold_at_every_size():
    gemm, rope = example("w4a16_gemm"), example("rope")
    assert list(gemm.axes) == ["M", "N", "K"] and gemm.ragged["K"] % 64 == 0
    assert [gemm.resized(gemm.aligned, {"K": size})["K"] for size in (1, 65)] == [64, 128]
    assert [rope.resized(rope.aligned, {"D": size})["D"] for size in (1, 33, 999)] == [32, 64, 64]
    made = inputs(gemm, {"M": 1, "N": 3, "K": 128})
    assert [(x.shape, x.dtype) for x in made.values()] == [
        ((1, 128), torch.float16), ((3, 64), torch.uint8), ((3, 2), torch.float16),
    ]  # fmt: skip


def test_an_input_function_and_a_passed_output():
    op = example("rope")
    made = inputs(op, {"T": 5, "H": 1, "D": 32, "P": 3})
    assert made["out"].isnan().all() and op.signature.compared == ("out",)
    assert torch.allclose(made["cos_sin"].square().sum(1), torch.tensor(1.0)) and made["positions"].max() < 3


def test_pages_are_distinct_and_lengths_reach_both_ends():
    op = example("paged_decode")
    sizes = op.resized(op.aligned, {"B": 4, "N": 3})
    made = inputs(op, sizes, integers=Integers(input="lengths", pattern="ends"))
    assert len(made["table"].unique()) == 12 <= sizes["P"] and made["lengths"].tolist() == [48, 1, 48, 1]


def test_outputs_keep_their_own_dtypes():
    op = example("route")
    case = op.build(Probe(sizes=op.aligned), torch.device("cpu"))
    assert [op.output_dtype(name, case) for name in op.signature.outputs] == [torch.float32, torch.int32]
    assert "ties" in op.extra_patterns


def test_a_lack_of_memory_is_not_taken_for_a_dtype_that_the_reference_refuses(monkeypatch):
    @define_op("M N -> M N", {"M": 64, "N": 64}, dtypes=["bf16"])
    def op(x):
        return x.to(torch.bfloat16)

    def too_large(case):
        raise RuntimeError("CUDA error: out of memory")

    (name,) = op.signature.outputs
    case = op.build(Probe(sizes=op.aligned, dtype="fp32"), torch.device("cpu"))
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(op, "reference", too_large)
        op.output_dtype(name, case)
    assert op.output_dtype(name, case) == torch.bfloat16


def test_offsets_end_at_their_total():
    @define_op("T D, B+1: int32 -> B D", {"T": 100, "B": 8, "D": [4]}, offsets={"starts": "T"})
    def segment_sum(x, starts):
        return torch.stack([part.sum(0) for part in x.split(starts.diff().tolist())])

    starts = inputs(segment_sum, {"T": 20, "B": 6}, integers=Integers(input="starts", pattern="empty"))["starts"]
    assert (starts[0], starts[-1], starts.diff().min()) == (0, 20, 0)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ("N, N: fp4 -> N", {}, "'fp4' is not one of the dtypes"),
        ("N, N + 1 -> N", {}, "write expressions without spaces"),
        ("N, N -> N", {"outputs": ["y"]}, "never writes to its output y"),
        ("N, N: fp32 -> N", {"lengths": {"y": "N"}}, "y holds positions"),
        ("N -> N", {"scalars": {"y": "one"}}, "scalars must give a number"),
        ("N, N -> N", {"inputs": lambda sizes: {"y": torch.ones(1)}}, r"y is made with the shape \[1\]"),
    ],
)
def test_a_wrong_description_is_refused(shapes, options, message):
    def add(x, y):
        return x + y

    with pytest.raises(UsageError, match=message):
        define_op(shapes, {"N": 9}, **options)(add)


@pytest.mark.slow
def test_a_kernel_in_place_passes_and_one_that_is_wrong_at_another_scalar_fails(device):
    options = {"device": device, "waive": all_but("CMP-01", "integrity"), "fail_fast": True, "explain": False}
    assert verify(FUSED, example("fused_add_rmsnorm"), **options).passed
    wrong = verify(edited(FUSED, ("+ eps", "+ 100 * eps")), example("fused_add_rmsnorm"), **options)
    assert wrong.loose.passed and wrong.findings[0].probe.variant == "eps=0.01"


ONLY_VALUES = {"device": "cpu", "waive": all_but("CMP-01"), "fuzz": 0, "explain": False}


def test_a_wrong_epsilon_shows_although_the_kernel_takes_only_bf16():
    wrong = edited(FUSED, ("/ H + eps)", "/ H + 10 * eps * (eps < 1e-5) + eps)"))
    report = verify(wrong, example("fused_add_rmsnorm"), **ONLY_VALUES)
    assert report.findings and all(found.probe.describe().endswith("except weight") for found in report.findings)


@pytest.mark.parametrize(("fill", "passes"), [("float('-inf')", True), ("-1e30", False)])
def test_minus_infinity_is_a_result_if_the_reference_writes_it_on_ordinary_inputs(fill, passes):
    @define_op("N -> N", {"N": 256}, dtypes=["bf16"])
    def keep_even(x):
        return x.masked_fill(torch.arange(len(x)) % 2 == 1, -torch.inf)

    kernel = f"def keep_even(x):\n    y = x.clone()\n    y[1::2] = {fill}\n    return y"
    assert verify(kernel, keep_even, **ONLY_VALUES).verdict == ("pass" if passes else "fail")


def test_what_fp8_cannot_hold_is_not_taken_for_a_flushed_subnormal():
    def store(x, cache):
        cache.copy_(x.clamp(-448, 448).to(cache.dtype))

    op = define_op("N, N: fp8 -> None", {"N": 256}, dtypes=["fp16"])(store)
    kernel = "def store(x, cache):\n    cache.copy_(x.clamp(-448, 448).to(cache.dtype))"
    report = verify(kernel, op, device="cpu", waive=all_but("EXC-02"))
    assert report.passed and report.gate("EXC-02").probes


@pytest.mark.parametrize(("counted", "passes"), [("ids", True), ("ids[:256]", False)])
def test_an_op_may_have_only_integers(counted, passes):
    @define_op("T: int32 -> E: int32", {"T": 512, "E": [8]}, indices={"ids": "E"})
    def count(ids):
        return torch.bincount(ids, minlength=8).int()

    kernel = f"import torch\ndef count(ids):\n    return torch.bincount({counted}, minlength=8).int()"
    assert verify(kernel, count, **ONLY_VALUES).verdict == ("pass" if passes else "fail")
