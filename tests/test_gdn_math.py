"""The token recurrence against its definition, and its explicit backward against autograd."""

import pytest
import torch
from torch import Tensor

from kgen_guard.ops import gdn_math


def draw(batch: int, length: int, heads: int, key_size: int, value_size: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    tokens, state = (batch, length, heads), (batch, heads, key_size, value_size)
    return {
        "q": torch.nn.functional.normalize(normal(*tokens, key_size), dim=-1),
        "k": torch.nn.functional.normalize(normal(*tokens, key_size), dim=-1),
        "v": normal(*tokens, value_size),
        "g": -0.2 * normal(*tokens).abs(),
        "beta": normal(*tokens).sigmoid(),
        "do": normal(*tokens, value_size),
        "initial_state": normal(*state),
        "dht": normal(*state),
    }


def test_forward_follows_the_definition() -> None:
    x = draw(2, 5, 3, 4, 6)
    o, final = gdn_math.forward(x["q"], x["k"], x["v"], x["g"], x["beta"], None, x["initial_state"])
    state = x["initial_state"][1, 2]
    for t in range(5):
        q, k, v, g, beta = (x[name][1, t, 2] for name in ("q", "k", "v", "g", "beta"))
        state = g.exp() * (torch.eye(4) - beta * k.outer(k)) @ state + beta * k.outer(v)
        torch.testing.assert_close(o[1, t, 2], state.T @ q / 2)
    torch.testing.assert_close(final[1, 2], state)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 1), (2, 19, 3, 5, 7), (1, 70, 2, 128, 128)])
@pytest.mark.parametrize("with_dht", [False, True])
@pytest.mark.parametrize("with_state", [False, True])
def test_backward_matches_autograd(sizes: tuple[int, ...], with_state: bool, with_dht: bool) -> None:
    x = draw(*sizes)
    q, k, v, g, beta = (x[name].requires_grad_() for name in ("q", "k", "v", "g", "beta"))
    state = x["initial_state"].requires_grad_() if with_state else None
    dht = x["dht"] if with_dht else None
    o, final = gdn_math.forward(q, k, v, g, beta, 0.7, state)
    loss = (o * x["do"]).sum() + (0 if dht is None else (final * dht).sum())
    expected = torch.autograd.grad(loss, [q, k, v, g, beta] + ([] if state is None else [state]))

    *grads, dh0 = gdn_math.backward(q, k, v, g, beta, x["do"], 0.7, state, dht)
    torch.testing.assert_close(grads, list(expected[:5]), rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(dh0, expected[5] if with_state else None, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("sizes", [(1, 4, 1, 3, 3), (2, 4, 2, 3, 3)])
def test_backward_keeps_the_dtype_and_leaves_its_inputs_alone(sizes: tuple[int, ...]) -> None:
    x = {name: tensor.float() for name, tensor in draw(*sizes).items()}
    before = {name: tensor.clone() for name, tensor in x.items()}
    grads = gdn_math.backward(**x, scale=None)
    assert all(grad is not None and grad.dtype == torch.float32 and grad.is_contiguous() for grad in grads)
    torch.testing.assert_close(x, before, rtol=0, atol=0)
