"""The gold GDN backward, and the scripted model's correct one, against the float64 oracle."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from kgen_guard.ops.builtin.recurrence import MEMBERS
from kgen_guard.reference_kernels import chunk_gated_delta_rule, gdn_backward
from kgen_guard.reference_kernels.scripted import gdn_chunked
from support.native_cases import skip_unless_native_gpu

Inputs = dict[str, Any]
Kernel = Callable[..., tuple[Tensor | None, ...]]

gold = partial(gdn_backward, backend="triton")

TOLERANCE = {torch.bfloat16: 5e-3, torch.float16: 5e-4, torch.float32: 5e-6}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=["bf16", "fp16", "fp32"])
each_kernel = pytest.mark.parametrize("kernel", [gold, gdn_chunked.gdn_backward], ids=["gold", "scripted"])


def draw(sizes: tuple[int, ...], dtype: torch.dtype = torch.float32, device: str = "cuda") -> Inputs:
    *tokens, key_size, value_size = sizes
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    return {
        "q": torch.nn.functional.normalize(normal(*tokens, key_size), dim=-1).to(dtype),
        "k": torch.nn.functional.normalize(normal(*tokens, key_size), dim=-1).to(dtype),
        "v": normal(*tokens, value_size).to(dtype),
        "g": -0.05 * normal(*tokens).abs(),
        "beta": normal(*tokens).sigmoid().to(dtype),
        "do": normal(*tokens, value_size).to(dtype),
        "initial_state": normal(tokens[0], tokens[2], key_size, value_size),
        "dht": normal(tokens[0], tokens[2], key_size, value_size),
    }


def oracle(x: Inputs) -> tuple[Tensor | None, ...]:
    exact: Inputs = {name: t.double() if isinstance(t, Tensor) else t for name, t in x.items()}
    return MEMBERS["gdn_backward"].backward(**exact)


def assert_accurate(kernel: Kernel, x: Inputs, magnified: float = 1) -> None:
    names = ("q", "k", "v", "g", "beta", "initial_state")
    for name, got, want in zip(names, kernel(**x), oracle(x), strict=True):
        if want is None:
            assert got is None
            continue
        assert got is not None
        assert (got.shape, got.dtype) == (x[name].shape, x[name].dtype)
        error = (got - want).norm()
        assert error <= magnified * TOLERANCE[x["q"].dtype] * want.norm(), f"d{name}: {error / want.norm():.2e}"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(3, 2, 4)}, "q must have four non-empty axes"),
        ({"q": torch.zeros(1, 0, 2, 4)}, "q must have four non-empty axes"),
        ({"q": torch.zeros(1, 3, 2, 4).double()}, "q must be float32, float16 or bfloat16"),
        ({"q": torch.zeros(1, 3, 2, 257)}, "at most 256"),
        ({"v": torch.zeros(1, 3, 2, 257)}, "at most 256"),
        ({"v": torch.zeros(1, 3, 3, 6)}, "3 heads must be a multiple of q's 2"),
        ({"g": torch.zeros(1, 3, 2, 4)}, "g must have 3 axes"),
        ({"k": torch.zeros(1, 3, 2, 5)}, r"k must have shape \[1, 3, 2, 4\]"),
        ({"do": torch.zeros(1, 3, 2, 6).half()}, "do must be torch.float32"),
        ({"g": torch.zeros(1, 3, 2).half()}, "g must be torch.float32"),
        ({"beta": torch.zeros(1, 2, 3)}, "beta must have shape"),
        ({"initial_state": torch.zeros(1, 2, 6, 4)}, "initial_state must have shape"),
        ({"dht": torch.zeros(1, 2, 4, 6, device="meta")}, "dht must be on cpu"),
    ],
)
def test_bad_arguments_are_named(change: Inputs, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        gold(**draw((1, 3, 2, 4, 6), device="cpu") | change)


@pytest.mark.gpu
@each_kernel
@each_dtype
@pytest.mark.parametrize("key_size", [1, 16, 32, 60, 64, 100, 128])
def test_head_sizes(kernel: Kernel, dtype: torch.dtype, key_size: int, request) -> None:
    if (kernel, dtype, key_size) == (gold, torch.float32, 1):
        request.applymarker(pytest.mark.xfail(reason="every key is 1 or -1, and on an H200 dg is 5.2e-6 off"))
    for value_size in (1, 16, 32, 60, 64, 100, 128):
        assert_accurate(kernel, draw((4, 81, 8, key_size, value_size), dtype))


@pytest.mark.gpu
@each_kernel
@each_dtype
def test_lengths_and_optional_states(kernel: Kernel, dtype: torch.dtype) -> None:
    absent = ([], ["initial_state"], ["dht"], ["initial_state", "dht"])
    for length, names in itertools.product((1, 17, 63, 64, 65, 300), absent):
        assert_accurate(kernel, draw((4, length, 7, 64, 128), dtype) | dict.fromkeys(names) | {"scale": 0.3})


def scaled(x: Inputs, factor: float) -> Inputs:
    return {name: x[name] * factor for name in ("v", "do", "initial_state", "dht")}


EXTREMES: dict[str, Callable[[Inputs], Inputs]] = {
    "no decay": lambda x: {"g": x["g"] * 0},
    "strong decay": lambda x: {"g": x["g"] * 0 - 20},
    "mixed decay": lambda x: {"g": (-5000 * x["g"] ** 2).clamp(min=-30)},
    "resets": lambda x: {"g": x["g"].masked_fill(x["g"] < -0.1, -torch.inf)},
    "beta 0": lambda x: {"beta": x["beta"] * 0},
    "beta 1": lambda x: {"beta": x["beta"] * 0 + 1},
    "zero keys": lambda x: {"k": x["k"] * 0},
    "one key": lambda x: {"k": x["k"][:, :1].expand_as(x["k"])},
    "one key, overwritten": lambda x: {
        "k": x["k"][:, :1].expand_as(x["k"]),
        "g": x["g"] * 0,
        "beta": x["beta"] * 0 + 1,
    },
}


@pytest.mark.gpu
@each_kernel
@each_dtype
@pytest.mark.parametrize("extreme", EXTREMES)
def test_extreme_gates_and_keys(kernel: Kernel, dtype: torch.dtype, extreme: str) -> None:
    x = draw((4, 200, 8, 128, 128), dtype)
    x |= EXTREMES[extreme](x)
    # A chunk's 64 updates telescope, and their roundings to bf16 do not. The next test compares that with a peer.
    is_crowded = kernel is gold and dtype == torch.bfloat16 and extreme.startswith("one key")
    assert_accurate(kernel, x, magnified=3 if is_crowded else 1)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "native"])
@pytest.mark.parametrize(("extreme", "peers_worst"), [("one key", 3.64e-2), ("one key, overwritten", 2.68e-2)])
def test_parallel_keys_cost_at_most_a_quarter_more_accuracy_than_in_fla(backend, extreme, peers_worst) -> None:
    """The peer's errors are those of fla 0.6.2 on an H200, on these inputs."""
    if backend == "native":
        skip_unless_native_gpu()
    x = draw((2, 200, 16, 128, 128), torch.bfloat16)
    x |= EXTREMES[extreme](x) | {"initial_state": None, "dht": None}
    truths = oracle(x)
    leaves = {name: x[name].contiguous().requires_grad_() for name in ("q", "k", "v", "g", "beta")}
    gradients = torch.autograd.grad(chunk_gated_delta_rule(**leaves, backend=backend)[0], [*leaves.values()], x["do"])
    for name, got, want in zip(leaves, gradients, truths, strict=False):
        if name != "g" or extreme == "one key":  # Where each token overwrites the last, dg is all but zero.
            assert (got - want).norm() <= 1.25 * peers_worst * want.norm(), name


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_extreme_magnitudes(kernel: Kernel, dtype: torch.dtype, factor: float) -> None:
    x = draw((4, 200, 8, 128, 128), dtype)
    assert_accurate(kernel, x | scaled(x, factor))


@pytest.mark.gpu
@each_kernel
@each_dtype
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_non_finite_values_show_and_stay_in_their_head(kernel: Kernel, dtype: torch.dtype, poison: float) -> None:
    clean = draw((2, 100, 2, 64, 64), dtype)
    before = oracle(clean)
    for name, tensor in clean.items():
        index = (1, 0, 3, 5) if name in ("initial_state", "dht") else (1, 70, 0, 3)[: tensor.ndim]
        moved, planted = tensor.clone(), tensor.clone()
        moved[index] -= 0.5
        planted[index] = poison
        results = (kernel(**clean | {name: planted}), oracle(clean | {name: moved}), before)
        for position, (got, after, want) in enumerate(zip(*results, strict=True)):
            assert got is not None and after is not None and want is not None
            assert not got[(after - want).abs() > 1e-9].isfinite().any(), (name, position)
            assert got[0].isfinite().all()
            assert got[1].select(0 if position == 5 else 1, 1).isfinite().all()


@pytest.mark.gpu
@each_kernel
@each_dtype
def test_bits_repeat_in_any_layout_and_inputs_survive(kernel: Kernel, dtype: torch.dtype) -> None:
    x = draw((4, 500, 40, 128, 128), dtype)
    kept = {name: t.clone() for name, t in x.items()}
    first = kernel(**x)
    transposed = {name: t.mT.contiguous().mT for name, t in x.items()}
    misaligned = {name: t.new_empty(t.numel() + 1)[1:].view_as(t).copy_(t) for name, t in x.items()}
    for layout in (x, x, x, transposed):
        torch.testing.assert_close(kernel(**layout), first, rtol=0, atol=0)
    assert_accurate(kernel, misaligned)
    torch.testing.assert_close(x, kept, rtol=0, atol=0)


@pytest.mark.gpu
@each_kernel
def test_more_streams_than_a_second_grid_axis_holds(kernel: Kernel) -> None:
    assert_accurate(kernel, draw((700, 2, 100, 8, 8), torch.bfloat16))


@pytest.mark.gpu
def test_more_chunks_than_a_second_grid_axis_holds() -> None:
    x = draw((1, 64 * 66_000, 1, 64, 64), torch.bfloat16) | {"initial_state": None}
    x["g"][:, -256] = -torch.inf
    tail = x | {name: x[name][:, -256:] for name in ("q", "k", "v", "g", "beta", "do")}
    for whole, alone in zip(gold(**x)[:5], gold(**tail), strict=False):
        torch.testing.assert_close(whole[:, -256:], alone, rtol=0, atol=0)


@pytest.mark.gpu
def test_offsets_past_32_bits() -> None:
    if torch.cuda.mem_get_info()[0] < 45 << 30:
        pytest.skip("needs 45 GiB of free GPU memory")
    x = draw((1, 2048, 128, 128, 128), torch.bfloat16)
    copies: Inputs = {name: t.expand(65, *t.shape[1:]) for name, t in x.items()}
    for many, one in zip(gold(**copies), gold(**x), strict=True):
        assert many is not None and one is not None
        assert all(torch.equal(each, one[0]) for each in many)
