"""Both passes of every member's Triton kernels against the float64 oracle, emulated and on a GPU."""

from itertools import pairwise, product
from unittest.mock import Mock

import pytest
import torch
from triton.runtime.jit import JITFunction

from kgen_guard import reference_kernels as gold
from kgen_guard.core.chips import CHIPS
from kgen_guard.ops.builtin import recurrence_math
from kgen_guard.reference_kernels import dispatch
from kgen_guard.reference_kernels.native import units
from kgen_guard.reference_kernels.native.launch import NativeKernels
from kgen_guard.reference_kernels.recurrence import binaries, passes, tuning
from kgen_guard.reference_kernels.variants import MEMBERS, Variant, variants_of
from kgen_guard.toolchain.compilation import Specialisation

pytestmark = pytest.mark.slow

BOUNDS = {"bfloat16": 5e-3, "float16": 5e-4, "float32": 5e-6}
RESULTS = ("o", "final", "dq", "dk", "dv", "dg", "db", "dw", "dh0")
each_member = pytest.mark.parametrize("op", MEMBERS)
PER_CHANNEL = ("gla_backward", "kda_backward", "gdn2_backward")


def draw(op, device, dtype="bfloat16", width=64, length=150, batch=2, heads=2):
    """q, k, v, g, b, w, do, scale, initial_state and dht."""
    values = Variant(*MEMBERS[op], width, dtype).draw(batch, length, heads)
    return [x.to(device) if torch.is_tensor(x) else x for x in values]


def both(x, cu_seqlens=None):
    o, final, saved = dispatch.forward(*x[:6], *x[7:9], cu_seqlens, True, "triton")
    return o, final, *dispatch.backward(*x, cu_seqlens, saved, "triton")


def oracle(x):
    x = [t.double() if torch.is_tensor(t) else t for t in x]
    return *recurrence_math.forward(*x[:6], *x[7:9]), *recurrence_math.backward(*x)


def assert_accurate(x, dtype):
    errors = {}
    for name, got, want in zip(RESULTS, both(x), oracle(x), strict=True):
        assert (got is None) == (want is None), name
        if want is not None:
            errors[name] = float((got - want).norm() / want.norm().clamp(min=1e-30))
    assert all(error <= BOUNDS[dtype] for error in errors.values()), errors


@each_member
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_values(op, dtype, device):
    assert_accurate(draw(op, device, dtype, heads=4), dtype)


@pytest.mark.gpu
@each_member
@pytest.mark.parametrize(("dtype", "width"), [*(("bfloat16", w) for w in (16, 48, 128, 192)), ("float16", 128)])
def test_head_sizes(op, dtype, width):
    for heads in (4, 24):  # Many heads take the wide scan.
        assert_accurate(draw(op, "cuda", dtype, width, heads=heads), dtype)


def test_blackwells_narrow_scan_for_the_widest_keys(monkeypatch):
    monkeypatch.setattr(tuning, "capacity", lambda device: (148, True, True))
    chosen = Mock(wraps=tuning.scan_options)
    monkeypatch.setattr(passes, "scan_options", chosen)
    assert_accurate(draw("gdn_backward", "cpu", width=192, length=70, batch=1), "bfloat16")
    assert {tuning.scan_options(*call.args, **call.kwargs)["BV"] for call in chosen.mock_calls} == {32}


@pytest.mark.parametrize("op", ["ssd_backward", "kda_backward"])
@pytest.mark.parametrize("strength", [0.1, 0.2, 0.4, 0.8, 1.5, 20])
def test_every_depth_of_decay_in_fp32(op, strength, device):
    x = draw(op, device, "float32", length=70, batch=1, heads=1)
    x[3] = x[3] * 0 - strength
    assert_accurate(x, "float32")


@pytest.mark.parametrize("op", PER_CHANNEL)
def test_channels_that_forget_at_once_beside_channels_that_keep(op, device):
    x = draw(op, device, heads=4)
    x[3][..., ::3] = -20
    x[3][:, 40::37, :, 1::3] = -torch.inf
    assert_accurate(x, "bfloat16")


@pytest.mark.parametrize("op", ["gdn_backward", "kda_backward"])
def test_keys_at_a_mean_cosine_of_one_half(op, device):
    x = draw(op, device, width=128, batch=1)
    x[1] = torch.nn.functional.normalize(x[1].float() + x[1][:, -1:], dim=-1).bfloat16()
    assert_accurate(x, "bfloat16")


@pytest.mark.parametrize("op", [op for op in MEMBERS if op != "linear_attention_backward"])
def test_all_is_finite_at_a_log_decay_of_minus_twenty(op, device):
    x = draw(op, device, length=81, batch=1)
    x[3] = x[3] * 0 - 20
    assert all(result is None or result.isfinite().all() for result in both(x))


@pytest.mark.parametrize("op", ["linear_attention_backward", "gdn_backward", "gdn2_backward"])
def test_packed_sequences_give_the_bits_of_separate_ones(op, device):
    """One is empty, one is a whole chunk, and padding lies at both ends."""
    bounds = [3, 70, 70, 134, 135]
    x = draw(op, device, length=150, batch=4, heads=1)
    x[:7] = (None if t is None else t[:1] for t in x[:7])
    packed = dict(zip(RESULTS, both(x, torch.tensor(bounds, device=device)), strict=True))
    for n, (start, stop) in enumerate(pairwise(bounds)):
        if start == stop:
            assert torch.equal(packed["final"][n], x[8][n]) and torch.equal(packed["dh0"][n], x[9][n])
            continue
        tokens = (None if t is None else t[:, start:stop] for t in x[:7])
        for name, alone in zip(RESULTS, both([*tokens, x[7], x[8][n : n + 1], x[9][n : n + 1]]), strict=True):
            if alone is not None:
                part = packed[name][n : n + 1] if name in ("final", "dh0") else packed[name][:, start:stop]
                assert torch.equal(part, alone), (name, n)
    for name, result in packed.items():
        if result is not None and name not in ("final", "dh0"):
            assert not result[:, :3].any() and not result[:, 135:].any(), name


def test_strides_do_not_matter_where_nothing_needs_padding(device):
    x = draw("gdn2_backward", device, length=70, batch=1)
    turned = [t.mT.contiguous().mT if torch.is_tensor(t) else t for t in x]
    torch.testing.assert_close(gold.gdn2_backward(*turned), gold.gdn2_backward(*x), rtol=0, atol=0)


@pytest.mark.gpu
@each_member
@pytest.mark.parametrize("width", [64, 128])
def test_bits_repeat(op, width):
    x = draw(op, "cuda", width=width, length=1000, batch=4, heads=16)
    first = both(x)
    for _ in range(10):
        torch.testing.assert_close(both(x), first, rtol=0, atol=0)


@each_member
@pytest.mark.parametrize("native", [None, NativeKernels(tmem=False, every=1)], ids=["triton", "native"])
def test_a_binary_is_reused_only_where_triton_would_compile_the_same(op, native, monkeypatch):
    compiled = []

    class Binary:
        def __init__(self, kernel, *args, grid, warmup, **options):
            self.kernel, self.options = kernel, {k: v for k, v in options.items() if k not in kernel.arg_names}
            self.key = Specialisation.bind(kernel, CHIPS["sm_90"], args, options).key
            if kernel.fn.__module__ != units.__name__:  # Triton itself finds those binaries.
                compiled.append(self.key)

        def __getitem__(self, grid):
            def run(*args):
                reused.append(Specialisation.bind(self.kernel, CHIPS["sm_90"], args, self.options).key == self.key)

            return run

    reused = []
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *args, **options: Binary(kernel, *args, **options))
    monkeypatch.setattr(binaries, "_binaries", {})
    with binaries.reusing_binaries(torch.device("cpu")):
        for one, sizes in product(variants_of(op), ((1, 1, 1), (80, 2, 3), (128, 16, 16))):
            x = draw(op, "cpu", one.dtype, one.width, *sizes)
            passes.backward(*x, native=native)
            passes.backward(*x[:8], None, None, native=native)
    assert reused and all(reused)
    assert len(compiled) == len(set(compiled))
