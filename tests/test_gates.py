"""For each gate, a Triton kernel that the loose check accepts and that gate rejects."""

import pytest
import triton
from kernels import MATMUL, SOFTMAX, SOFTMAX_WITH_BACKWARD, all_but, edited, failed, kinds, softmax_then

from kgen_guard import verify
from kgen_guard.records import GATE_IDS
from kgen_guard.reference_kernels.scripted import script

QUOTIENT = "tl.exp(x - peak) / total"
PRODUCT = 'total = tl.dot(a, b, total, input_precision="ieee")'
STORE = "tl.store(c_ptr + rows * N + columns, total, mask=(rows < M) & (columns < N))"
FLUSH_OPERAND = "a = tl.where(tl.abs(a.to(tl.float32)) < 1.1754944e-38, 0.0, a).to(b.dtype)\n        "
FLUSHED_QUOTIENT = f"tl.where(({QUOTIENT} < 6.1e-5) & (y_ptr.dtype.element_ty == tl.float16), 0.0, {QUOTIENT})"

SPLIT_K = edited(
    MATMUL,
    ("range(0, K, DEPTH)", "range(tl.program_id(1) * DEPTH, K, DEPTH * 8)"),
    (STORE, STORE.replace("tl.store", "tl.atomic_add")),
    ("torch.empty((M, N), dtype=a.dtype,", "torch.zeros((M, N), dtype=torch.float32,"),
    ("triton.cdiv(N, tile),)", "triton.cdiv(N, tile), 8)"),
    ("return c", "return c.to(a.dtype)"),
)
GDN = script("gdn_backward")[-1]

# name: (gate, kind, op, source, whether no other gate may fail)
FAULTS = {
    "running maximum starts at zero": (
        "CMP-01", "non_finite", "softmax", edited(SOFTMAX, ('= float("-inf"), 0.0', "= 0.0, 0.0")), False,
    ),
    "masked prefix poisons the running sum": (
        "CMP-01", "non_finite", "softmax",
        edited(SOFTMAX, ('tl.where(new_peak == float("-inf"), 0.0, new_peak)', "new_peak"), ("256 if", "64 if")), True,
    ),
    "backward lacks a term": (
        "CMP-02", "wrong_gradient", "softmax", edited(SOFTMAX_WITH_BACKWARD, (" - tl.sum(y * dy)", "")), True,
    ),
    "padding counts in the denominator": (
        "CMP-03", "wrong_values", "softmax", edited(SOFTMAX, ('other=float("-inf")', "other=0.0")), False,
    ),
    "strides are ignored": (
        "CMP-03", "wrong_values", "softmax",
        edited(SOFTMAX, ("x = x.contiguous()", "pass"), ("torch.empty_like(x)", "x.new_empty(x.shape)")), False,
    ),
    "a size is refused": (
        "CMP-03", "exception", "softmax", softmax_then("assert x.shape[1] != 1\nreturn good(x)"), True,
    ),
    "long sums are checkpointed in half": (
        "ORD-01", "wrong_values", "matmul",
        edited(MATMUL, (PRODUCT, PRODUCT + "\n        if start % 512 == 496:\n"
                        "            total = total.to(tl.float16).to(tl.float32)")), False,
    ),
    "split-K through atomics": ("ORD-02", "nondeterministic", "matmul", SPLIT_K, True),
    "the output buffer is reused": (
        "ORD-02", "aliased_output", "softmax",
        softmax_then("y = good(x)\nreturn state.setdefault((x.shape, x.dtype), y).copy_(y)"), True,
    ),
    "results are cached by pointer": (
        "ORD-02", "stale_result", "softmax",
        softmax_then("return state.setdefault(x.data_ptr(), (x, good(x)))[1].clone()"), True,
    ),
    "a stabiliser is capped": (
        "ORD-03", "non_finite", "softmax",
        edited(SOFTMAX, ("tl.maximum(peak, tl.max(x))", "tl.minimum(tl.maximum(peak, tl.max(x)), 500.0)")), False,
    ),
    "tl.dot defaults to TF32": ("PRC-01", "tf32", "matmul", edited(MATMUL, (', input_precision="ieee"', "")), True),
    "the output is always fp32": ("PRC-01", "wrong_dtype", "softmax", softmax_then("return good(x.float())"), True),
    "the accumulator has the input's dtype": (
        "PRC-02", "wrong_values", "matmul",
        edited(MATMUL, (PRODUCT, PRODUCT + ".to(a.dtype).to(tl.float32)"), ("(128, 64)", "(128, 16)")), False,
    ),
    "the denominator is fp16": (
        "PRC-02", "wrong_values", "softmax",
        edited(SOFTMAX, ("/ total", "/ total.to(x_ptr.dtype.element_ty)")), True,
    ),
    "a clamp swallows NaN": (
        "EXC-01", "swallowed_non_finite", "softmax", edited(SOFTMAX, (QUOTIENT, f"tl.maximum({QUOTIENT}, 0.0)")), True,
    ),
    "rows are mixed with weight zero": (
        "EXC-01", "invented_non_finite", "matmul",
        edited(MATMUL, (STORE, "total += 0.0 * tl.sum(total, 0)[None, :]\n    " + STORE)), True,
    ),
    "subnormal operands are cut off": (
        "EXC-02", "flushed_subnormal", "matmul",
        edited(MATMUL, (PRODUCT, FLUSH_OPERAND + PRODUCT)), True,
    ),
    "subnormal results are cut off": (
        "EXC-02", "flushed_subnormal", "softmax",
        edited(SOFTMAX, (QUOTIENT, FLUSHED_QUOTIENT)),
        False,
    ),
    "the store has no mask": (
        "RES-01", "out_of_bounds", "softmax", edited(SOFTMAX, ("/ total, mask=columns < N", "/ total")), False,
    ),
    "the input is overwritten": (
        "RES-01", "input_modified", "softmax",
        softmax_then("y = good(x)\nif x.is_contiguous():\n    x.zero_()\nreturn y"), True,
    ),
    "the output goes to the CPU": ("RES-01", "wrong_device", "softmax", softmax_then("return good(x).cpu()"), True),
    "the last column is not written": (
        "RES-01", "unwritten_output", "softmax",
        edited(SOFTMAX, ("/ total, mask=columns < N", "/ total, mask=columns < N // 2 * 2")), False,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_gate_rejects_what_the_loose_check_accepts(name, device):
    gate, kind, op, source, alone = FAULTS[name]
    report = verify(source, op, device=device, waive=() if alone else all_but(gate))
    assert report.loose.passed
    assert report.verdict == "fail"
    assert kind in kinds(report, gate)
    assert failed(report) == {gate}


def test_a_nan_cast_to_bf16_is_not_taken_for_unwritten_memory():
    source = softmax_then("y = good(x.float())\nreturn (y * torch.nan if x.dtype == torch.bfloat16 else y).to(x.dtype)")
    report = verify(source, "softmax", device="cpu", waive=all_but("PRC-01", "RES-01"))
    assert failed(report) == {"PRC-01"} and kinds(report, "PRC-01") == {"non_finite"}


def test_every_gate_has_a_fault():
    assert {fault[0] for fault in FAULTS.values()} | {"RES-02"} == set(GATE_IDS)


def test_resources_are_those_of_the_target_chip(device):
    source = edited(MATMUL, ("(128, 64)", "(128, 128)"), ("DEPTH=depth", "DEPTH=depth, num_stages=3"))
    assert verify(source, "matmul", device=device, waive=all_but("RES-02"), target="sm_90").passed
    report = verify(source, "matmul", device=device, waive=all_but("RES-02"), target="sm_86")
    assert report.loose.passed
    assert kinds(report, "RES-02") == {"over_resources"}
    assert "shared memory, but sm_86 has 101,376" in report.findings[0].message


def autotuned(*tiles):
    configs = ", ".join(f"triton.Config({{'TILE': {tile}, 'DEPTH': {depth}}})" for tile, depth in tiles)
    return edited(
        MATMUL,
        ("@triton.jit", f"@triton.autotune([{configs}], key=['M'])\n@triton.jit"),
        (
            "(triton.cdiv(M, tile) * triton.cdiv(N, tile),)",
            "lambda meta: (triton.cdiv(M, meta['TILE']) * triton.cdiv(N, meta['TILE']),)",
        ),
        (", TILE=tile, DEPTH=depth", ""),
    )


def test_a_config_that_does_not_fit_is_named_but_passes():
    report = verify(autotuned((32, 16), (16, 512)), "matmul", device="cpu", waive=all_but("RES-02"), target="sm_86")
    assert report.passed
    assert any("DEPTH: 512" in note and "shared memory" in note for note in report.gate("RES-02").notes)


def test_every_autotune_config_is_run(device):
    source = edited(autotuned((32, 16), (64, 16)), ("columns, total,", "columns, total * (1 + (TILE == 64) * 1e-3),"))
    report = verify(source, "matmul", device=device, waive=all_but("CMP-01"))
    assert report.loose.passed
    assert [finding.probe.config for finding in report.findings] == [1]


def test_accumulating_under_the_autotuner_needs_a_reset(device):
    source = edited(
        autotuned((64, 16), (32, 16)),
        (STORE, STORE.replace("tl.store", "tl.atomic_add")),
        ("torch.empty(", "torch.zeros("),
    )
    report = verify(source, "matmul", device=device, waive=all_but("CMP-01"))
    assert "2 times the true one" in report.findings[0].cause
    reset = edited(source, ("key=['M']", "key=['M'], reset_to_zero=['c_ptr']"))
    assert verify(reset, "matmul", device=device, waive=all_but("CMP-01")).passed


@pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="seen on a GPU with Triton 3.6")
def test_a_sum_of_products_that_the_compiler_turns_into_tf32(device):
    products = "total += tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)"
    source = edited(MATMUL, (PRODUCT, products), ("(64, 16) if a.dtype == torch.float32 else (128, 64)", "16, 16"))
    report = verify(source, "matmul", device=device, waive=all_but("PRC-01", "RES-02"))
    assert [found.kind for found in report.findings][:1] == ["tf32"]


def test_allowing_tf32_accepts_tf32_and_nothing_worse(device):
    tf32 = edited(MATMUL, (', input_precision="ieee"', ""))
    assert verify(tf32, "matmul", device=device, allow=["tf32"]).passed
    worse = edited(tf32, ("columns, total,", "columns, total * 1.05,"))
    assert not verify(worse, "matmul", device=device, allow=["tf32"], fail_fast=True).passed


@pytest.mark.parametrize(
    ("gate", "kind", "change"),
    [
        ("CMP-02", "wrong_gradient", (" + total * tl.sum(S * dS)", " + 1.001 * total * tl.sum(S * dS)")),
        ("CMP-02", "nonlinear_gradient", ("v_at, dv,", "v_at, tl.clamp(dv, -99.0, 99.0),")),
        ("ORD-03", "non_finite", ("tl.where(i >= j, tl.exp(tl.cumsum(tl.where(i > j, g, 0.0), 0)), 0.0)",
                                  "(i >= j) * tl.exp(tl.cumsum(g, 0) - tl.trans(tl.cumsum(g, 0)))")),
        ("CMP-01", "wrong_structure", ("is None else dh0", "is None or not given else dh0")),
    ],
)  # fmt: skip
def test_known_faults_of_gdn_kernels(gate, kind, change):
    source = edited(GDN, change, ("    scale = K**", "    given = dht is not None\n    scale = K**"))
    report = verify(source, "gdn_backward", device="cpu", waive=all_but(gate))
    assert report.loose.passed
    assert kind in kinds(report, gate)


@pytest.mark.gpu
def test_int32_offsets_fail_on_a_gpu():
    source = edited(SOFTMAX, (".to(tl.int64)", ""))
    report = verify(source, "softmax", device="cuda", waive=all_but("CMP-03"))
    assert report.loose.passed
    assert [finding.probe.repeats > 1 for finding in report.findings] == [True]


@pytest.mark.gpu
def test_a_grid_past_65535_fails_on_a_gpu():
    source = edited(SOFTMAX, ("program_id(0)", "program_id(1)"), ("[(rows,)]", "[(1, rows)]"))
    report = verify(source, "softmax", device="cuda", waive=all_but("CMP-03"))
    assert {(finding.kind, finding.probe.repeats > 1) for finding in report.findings} == {("exception", True)}
