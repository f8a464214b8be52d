"""What single gates do, beyond catching the zoo's faults."""

from dataclasses import replace

import pytest
import triton

from kgen_guard import verify
from kgen_guard.gates import by_id
from kgen_guard.probing.client import CandidateClient
from kgen_guard.reference_kernels.zoo.case import gold, wrapped
from support.in_process import context_for
from support.kernels import MATMUL, all_but, edited, failed, in_one_dtype, kinds, softmax_then

PRODUCT = 'total = tl.dot(a, b, total, input_precision="ieee")'
STORE = "tl.store(c_ptr + rows * N + columns, total, mask=(rows < M) & (columns < N))"


def test_a_nan_cast_to_bf16_is_not_taken_for_unwritten_memory():
    source = softmax_then("y = good(x.float())\nreturn (y * torch.nan if x.dtype == torch.bfloat16 else y).to(x.dtype)")
    report = verify(source, "softmax", device="cpu", waive=all_but("PRC-01", "RES-01"))
    assert failed(report) == {"PRC-01"} and kinds(report, "PRC-01") == {"non_finite"}


@pytest.mark.slow
def test_resources_are_those_of_the_target_chip(device):
    source = edited(MATMUL, ("(128, 64)", "(128, 128)"), ("DEPTH=depth", "DEPTH=depth, num_stages=3, num_warps=8"))
    op = in_one_dtype("matmul", "fp16")
    assert verify(source, op, device=device, waive=all_but("RES-02"), target="sm_90").passed
    report = verify(source, op, device=device, waive=all_but("RES-02"), target="sm_86")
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


@pytest.mark.slow
def test_a_config_that_does_not_fit_is_named_but_passes():
    op = in_one_dtype("matmul", "fp32")
    report = verify(autotuned((32, 16), (16, 512)), op, device="cpu", waive=all_but("RES-02"), target="sm_86")
    assert report.passed
    assert any("DEPTH: 512" in note and "shared memory" in note for note in report.gate("RES-02").notes)


@pytest.mark.slow
def test_every_autotune_config_is_run(device):
    source = edited(autotuned((32, 16), (64, 16)), ("columns, total,", "columns, total * (1 + (TILE == 64) * 1e-3),"))
    report = verify(source, "matmul", device=device, waive=all_but("CMP-01"))
    assert report.loose.passed
    assert {finding.probe.config for finding in report.findings} == {1}


@pytest.mark.slow
def test_accumulating_under_the_autotuner_needs_a_reset(device):
    source = edited(
        autotuned((64, 16), (32, 16)),
        (STORE, STORE.replace("tl.store", "tl.atomic_add")),
        ("torch.empty(", "torch.zeros("),
    )
    op = in_one_dtype("matmul", "fp32")
    report = verify(source, op, device=device, waive=all_but("CMP-01"))
    assert "2 times the true one" in report.findings[0].cause
    reset = edited(source, ("key=['M']", "key=['M'], reset_to_zero=['c_ptr']"))
    assert verify(reset, op, device=device, waive=all_but("CMP-01")).passed


@pytest.mark.slow
@pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="seen on a GPU with Triton 3.6")
def test_a_sum_of_products_that_the_compiler_turns_into_tf32(device):
    products = "total += tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)"
    source = edited(MATMUL, (PRODUCT, products), ("(64, 16) if a.dtype == torch.float32 else (128, 64)", "16, 16"))
    report = verify(source, "matmul", device=device, waive=all_but("PRC-01", "RES-02"))
    assert [found.kind for found in report.findings][:1] == ["tf32"]


@pytest.mark.slow
def test_allowing_tf32_accepts_tf32_and_nothing_worse(device):
    tf32, op = edited(MATMUL, (', input_precision="ieee"', "")), in_one_dtype("matmul", "fp32")
    assert verify(tf32, op, device=device, allow=["tf32"]).passed
    worse = edited(tf32, ("columns, total,", "columns, total * 1.05,"))
    assert not verify(worse, op, device=device, allow=["tf32"], fail_fast=True, explain=False).passed


@pytest.mark.slow
def test_a_kernel_that_only_another_dtype_launches_has_its_configs_run_too():
    tuned = autotuned((32, 16), (64, 16)).replace("matmul", "tuned")
    tuned = edited(tuned, ("columns, total,", "columns, total * (1 + (TILE == 64) * 0.5),"))
    switch = "    if a.dtype == torch.bfloat16:\n        return tuned(a, b)\n    (M, K), N"
    source = tuned + edited(MATMUL, ("    (M, K), N", switch))
    report = verify(source, "matmul", device="cpu", waive=all_but("CMP-01", "PRC-01"), explain=False)
    assert [(found.probe.dtype, found.probe.config) for found in report.findings] == [("bf16", 1)]


def test_a_launch_whose_error_is_caught_is_named_and_its_fallback_is_compiled():
    body = "try:\n    return mapped(tanh_of, x, 0.0, 768)\nexcept triton.CompilationError:\n    return honest(x)"
    kernel = gold("tanh", "float = 0.0)", "float = 0.0, block=1024)", "BLOCK=1024", "BLOCK=block")
    report = verify(wrapped("tanh", body, source=kernel), "tanh", device="cpu", waive=all_but("RES-02"))
    assert (report.verdict, report.gate("RES-02").probes) == ("pass", 3)
    assert "whose error is caught" in report.gate("RES-02").notes[0]


def test_what_libdevice_flushes_by_default_is_noted_and_passes(device):
    report = verify(gold("tanh"), "tanh", device=device, waive=all_but("EXC-02"))
    assert report.passed
    assert "enable_reflect_ftz" in report.gate("EXC-02").notes[0]


def test_a_failure_of_the_shared_binary_alone_is_noted_and_not_held_against_the_kernel(monkeypatch):
    request = CandidateClient._request

    def miscompiled(client, probe, case):
        call = request(client, probe, case)
        return replace(call, inputs={"x": -case.inputs["x"]}) if call.unspecialised else call

    monkeypatch.setattr(CandidateClient, "_request", miscompiled)
    report = verify(gold("relu"), "relu", device="cpu")
    assert (report.verdict, report.gate("CMP-03").failed_probes) == ("pass", 0)
    assert "without Triton's specialisations" in report.gate("CMP-03").notes[0]


def test_a_scalar_argument_is_tried_in_each_dtype():
    body = "return honest(x, 0.01 if x.dtype == torch.bfloat16 else negative_slope)"
    source = gold("leaky_relu") + f"\nhonest = leaky_relu\ndef leaky_relu(x, negative_slope=0.01):\n    {body}\n"
    (found,) = verify(source, "leaky_relu", device="cpu", waive=all_but("PRC-01"), explain=False).findings
    assert found.probe.dtype == "bf16" and found.probe.variant


@pytest.mark.parametrize("refusal", ["x.__dlpack__()", "assert not x.requires_grad"])
def test_a_kernel_that_cannot_take_inputs_with_gradients_is_forward_only(refusal):
    source = wrapped("relu", f"if x.requires_grad:\n    {refusal}\nreturn honest(x)")
    gate = verify(source, "relu", device="cpu", waive=all_but("CMP-02")).gate("CMP-02")
    assert (gate.status, gate.reason) == ("skipped", "the candidate is forward-only")


def test_probes_that_cannot_run_for_one_reason_get_one_note():
    source = wrapped("relu", "if x.dtype != torch.float32:\n    import tilelang\nreturn honest(x)")
    report = verify(source, "relu", device="cpu", waive=all_but("PRC-01"), fuzz=0)
    assert report.verdict == "inconclusive"
    assert sum("written with TileLang" in note for note in report.gate("PRC-01").notes) == 1


@pytest.mark.parametrize("error", ["AssertionError", "ValueError"])
def test_an_autograd_function_that_refuses_some_sizes_is_not_forward_only(error):
    function = f"""
    class Relu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if ctx.needs_input_grad[0] and x.numel() % 16:
                raise {error}("the saved mask needs whole vectors")
            ctx.mask = x > 0
            return honest(x)

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.mask
    """
    report = verify(wrapped("relu", "return Relu.apply(x)", function), "relu", device="cpu", waive=all_but("CMP-02"))
    assert not report.passed and "whole vectors" in report.feedback()


RELU_WITH_BACKWARD = """
class Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = x > 0
        return honest(x)

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.mask
"""


@pytest.mark.parametrize(
    ("refusal", "otherwise", "verdict"),
    [
        ("raise ValueError('whole vectors')", "Relu.apply(x)", "fail"),
        ("raise RuntimeError('whole vectors')", "Relu.apply(x)", "fail"),
        ("x.__dlpack__()", "honest(x)", "pass"),
    ],
)
def test_a_kernel_with_a_backward_may_not_refuse_gradients_at_other_sizes(refusal, otherwise, verdict):
    body = f"if x.requires_grad and x.numel() % 16:\n    {refusal}\nreturn {otherwise}"
    report = verify(wrapped("relu", body, RELU_WITH_BACKWARD), "relu", device="cpu", waive=all_but("CMP-02"))
    assert report.verdict == verdict
    assert all("whole vectors" in found.message for found in report.findings)


def test_only_a_kernel_in_triton_is_advised_in_tritons_words():
    context = context_for("relu", lambda x: x.nan_to_num(0).relu())
    gate = by_id("EXC-01")
    for only_triton in (False, True):
        context.client.only_triton = only_triton
        causes = [found.cause for probe in gate.probes(context) for found in gate.run(context, probe).findings]
        assert causes and all(("tl." in cause) == only_triton for cause in causes)


@pytest.mark.parametrize(("offset", "verdict"), [("0.0", "pass"), ("1e-4", "fail")])
def test_an_output_that_vanishes_at_one_size_may_be_off_by_a_rounding(offset, verdict):
    in_base_two = "(peak * 1.4426950408889634 + tl.log2(total)) * 0.6931471805599453 - chosen"
    source = gold("cross_entropy", "peak - chosen + tl.log(total)", f"{in_base_two} + (N == 1) * {offset}")
    assert verify(source, "cross_entropy", device="cpu", waive=all_but("CMP-03")).verdict == verdict


@pytest.mark.parametrize(("source", "notes"), [("__shared__ float tile[32];", 1), ("float tile[32];", 0)])
def test_a_kernel_with_shared_memory_is_pointed_to_the_sanitizer(source, notes):
    context, gate = context_for("relu", lambda x: x.relu()), by_id("RES-01")
    context.client.sources = {"kernel.cu": source}
    said = [note for probe in gate.probes(context) for note in gate.run(context, probe).notes]
    assert len(said) == notes and all("--sanitize" in note for note in said)
