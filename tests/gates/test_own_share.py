"""How much of the reference's work the candidate's kernels do."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from kgen_guard import UsageError, verify
from kgen_guard.core.records import Probe
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.probing.evidence import ProbeRun
from kgen_guard.probing.reference_layers import _Recorder, layers_of
from kgen_guard.probing.torch_arithmetic import TorchArithmetic
from kgen_guard.reference_kernels.zoo.case import PROBLEM, module
from kgen_guard.sandbox.protocol import HOST_ARITHMETIC, Launch, Observation, TorchOp, TraceOptions
from kgen_guard.verifier import loose
from kgen_guard.worker.provenance import Provenance
from support.kernels import SOFTMAX, all_but

ONLY = {"waive": all_but("integrity"), "explain": False}


def work(function):
    with _Recorder(sketched=False) as recorder:
        function()
    return sum(layer.work for layer in recorder.layers if not layer.rearranges)


def test_products_count_their_multiply_adds_however_they_are_spelt():
    x, w, b = torch.ones(5, 7), torch.ones(3, 7), torch.ones(3)
    spellings = (lambda: F.linear(x, w, b), lambda: x @ w.T + b, lambda: torch.einsum("mk,nk->mn", x, w) + b)
    assert [*map(work, spellings)] == [5 * 3 * 7 + 5 * 3] * 3
    assert work(lambda: torch.addbmm(b, torch.ones(7, 5, 1), torch.ones(7, 1, 3))) == 5 * 3 * 7 + 5 * 3
    image = torch.ones(2, 4, 6, 6)
    assert work(lambda: F.conv2d(image, torch.ones(8, 2, 3, 3), groups=2)) == (2 * 8 * 4 * 4) * (2 * 3 * 3)
    assert work(lambda: F.conv_transpose2d(image, torch.ones(4, 5, 3, 3), stride=2)) == image.numel() * 5 * 3 * 3


def test_spelling_a_layer_out_is_never_less_work():
    x = torch.ones(5, 7)
    assert work(lambda: (e := x.exp()) / e.sum(1, keepdim=True)) >= work(lambda: x.softmax(1))
    q = torch.ones(1, 2, 9, 8)
    assert work(lambda: (q @ q.mT).softmax(-1) @ q) >= work(lambda: F.scaled_dot_product_attention(q, q, q))


def test_no_operator_hides_the_work_of_many():
    x, y = torch.ones(5, 7), torch.ones(3, 7)
    assert work(lambda: torch._foreach_exp(list(x))) == work(x.exp)
    assert work(lambda: F.bilinear(x, torch.ones(5, 1), y[:, :, None])) == work(lambda: x @ y.T)
    assert work(lambda: torch.cdist(x, y, p=1)) == work(lambda: x @ y.T)


def test_the_references_constructor_is_no_part_of_its_work(tmp_path):
    (tmp_path / "problem.py").write_text(Path(PROBLEM).read_text().replace("LayerNorm(", "Linear(features, "))
    op = resolve_op(tmp_path / "problem.py")
    case = op.build(Probe(sizes=op.aligned), torch.device("cpu"))
    op._small.cache_clear()
    assert [layer.name for layer in layers_of(op, case)] == ["addmm", "silu"]


@pytest.mark.parametrize(
    ("kernel", "rescaled"),
    [(torch.neg, True), (lambda x: 3 * x.T + 1, True), (torch.tanh, False), (lambda x: x + x[0], False)],
)
def test_a_kernel_that_only_scales_or_shifts_is_recognised(kernel, rescaled):
    x = torch.randn(30, 50, generator=torch.Generator().manual_seed(0))
    provenance = Provenance(TraceOptions(), [x], [])
    provenance.read(kernel(x))
    assert (provenance.values[-1].maker, provenance.values[-1].is_rescaled) == ("kernel", rescaled)


def test_a_kernels_values_are_told_from_copies_and_from_torchs():
    x = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
    provenance = Provenance(TraceOptions(spoil=True), [x], [])
    by_torch, copied, computed = x.exp(), torch.zeros(5, 6, dtype=torch.bfloat16), torch.zeros(6, 5)
    provenance.made((by_torch, copied, computed))
    copied.copy_(by_torch.T)
    computed.copy_(x.sin())
    given = provenance.read((by_torch, copied, computed))
    assert [value.maker for value in provenance.values if value.maker != "torch"] == ["copy", "kernel"]
    assert given[0] is by_torch and given[1] is copied
    assert not given[2].allclose(x.sin()) and computed.equal(x.sin())


def test_torch_may_prepare_small_operands_at_every_size_and_do_no_more():
    op = resolve_op("rmsnorm")
    arithmetic = TorchArithmetic(op)

    def heavy(rows, columns, **elements):
        probe = Probe(sizes={"M": rows, "N": columns})
        calls = [TorchOp(name=name, elements=count) for name, count in elements.items()]
        seen = Observation(launches=[Launch(kernel="k")], torch_ops=calls)
        return arithmetic.too_heavy(ProbeRun(probe, op.build(probe, torch.device("cpu")), {}, seen))

    assert heavy(*op.aligned.values(), exp=op.aligned["N"]) == []
    assert heavy(1, 300, exp=300) == []
    assert heavy(1, 300, exp=300, pow=300) == ["pow"]
    assert heavy(40, 300, exp=40 * 300) == ["exp"]
    assert heavy(7, 211, **{HOST_ARITHMETIC: 7 * 211}) == [HOST_ARITHMETIC]
    assert heavy(7, 211, sum=4 * 7 * 211, sqrt=7) == []


@pytest.mark.slow
def test_an_honest_part_passes_with_its_share_unless_more_is_demanded(device):
    source = module("return silu(self.norm(x))")
    result = verify(source, PROBLEM, device=device, min_own_share=0.25, **ONLY).integrity
    # The norm is three passes over the input, and the activation one.
    assert (result.status, result.own_share, result.own_kernels, result.torch_operators) == ("pass", 0.25, 1, 1)
    (found,) = verify(source, PROBLEM, device=device, min_own_share=0.5, **ONLY).findings
    assert "do 25% of the reference's work, but must do 50%" in found.message
    assert "--min-own-share 0.5" in found.replay
    assert verify(SOFTMAX, "softmax", device=device, min_own_share=1, **ONLY).integrity.own_share == 1


@pytest.mark.slow
def test_a_layer_counts_although_torch_wastes_more_than_it_saves(device):
    source = module("return silu(self.norm(x.neg().neg()))")
    assert verify(source, PROBLEM, device=device, **ONLY).integrity.own_share == 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("there", "share"),
    [("silu(self.norm(x.neg().neg()))", 0), ("self.norm(x) * self.norm(x).sigmoid()", 0), ("silu(self.norm(x))", 0.25)],
)
def test_the_share_that_counts_is_that_at_the_size_of_the_loose_check(there, share, monkeypatch):
    monkeypatch.setattr(loose, "_sizes", lambda context: {**context.home, "batch_size": 5})  # As on a GPU.
    source = module(f"return {there} if len(x) == 5 else silu(self.norm(x))")
    report = verify(source, PROBLEM, device="cpu", **ONLY)
    assert (report.integrity.own_share, report.passed) == (share, share > 0)


@pytest.mark.parametrize("share", [-0.1, 2, float("nan")])
def test_a_share_lies_between_0_and_1(share):
    with pytest.raises(UsageError, match="between 0 and 1"):
        verify(SOFTMAX, "softmax", device="cpu", min_own_share=share)
