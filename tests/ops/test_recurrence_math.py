"""The token recurrence against its definition, and its explicit backward against autograd."""

from typing import Any

import pytest
import torch

from kgen_guard.ops.builtin import recurrence_math

GATE_AXES = {
    "linear attention": (None, None, None),
    "SSD": ("BTH", None, None),
    "GLA": ("BTHK", None, None),
    "delta rule": (None, "BTH", None),
    "GDN": ("BTH", "BTH", None),
    "KDA": ("BTHK", "BTH", None),
    "GDN-2": ("BTHK", "BTHK", "BTHV"),
}
each_member = pytest.mark.parametrize("member", GATE_AXES)


def draw(member: str, *sizes: int, dtype: torch.dtype = torch.float64) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)

    def normal(axes: str) -> torch.Tensor:
        return torch.randn([sizes["BTHKV".index(axis)] for axis in axes], generator=generator, dtype=dtype)

    g, b, w = GATE_AXES[member]
    return {
        "q": torch.nn.functional.normalize(normal("BTHK"), dim=-1),
        "k": torch.nn.functional.normalize(normal("BTHK"), dim=-1),
        "v": normal("BTHV"),
        "g": g and -0.2 * normal(g).abs(),
        "b": b and normal(b).sigmoid(),
        "w": w and normal(w).sigmoid(),
        "initial_state": normal("BHKV"),
        "do": normal("BTHV"),
        "dht": normal("BHKV"),
    }


@each_member
def test_forward_follows_the_definition(member: str) -> None:
    x = draw(member, 2, 5, 3, 4, 6)
    del x["do"], x["dht"]
    o, final = recurrence_math.forward(**x)
    state, zero = x["initial_state"][1, 2], torch.zeros((), dtype=torch.float64)
    for t in range(5):
        q, k, v, g, b, w = (zero if x[name] is None else x[name][1, t, 2] for name in "qkvgbw")
        if x["w"] is None:
            w = 1 if x["b"] is None else b
        state = (torch.eye(4) - k.outer(b * k)) @ g.exp().expand(4).diag() @ state + k.outer(w * v)
        torch.testing.assert_close(o[1, t, 2], state.T @ q / 2)
    torch.testing.assert_close(final[1, 2], state)


@each_member
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 1), (2, 19, 3, 5, 7)])
@pytest.mark.parametrize("absent", [(), ("dht",), ("initial_state",), ("dht", "initial_state")])
def test_backward_matches_autograd(
    member: str, sizes: tuple[int, ...], absent: tuple[str, ...], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(recurrence_math, "_SEGMENT_ELEMENTS", 1500)  # Three segments, the last one short.
    x = draw(member, *sizes) | dict.fromkeys(absent)
    do, dht = x.pop("do"), x.pop("dht")
    for leaf in x.values():
        if leaf is not None:
            leaf.requires_grad_()
    o, final = recurrence_math.forward(**x, scale=0.7)
    ((o * do).sum() + (0 if dht is None else (final * dht).sum())).backward()
    expected = [None if leaf is None else leaf.grad for leaf in x.values()]
    gradients = recurrence_math.backward(**x, do=do, scale=0.7, dht=dht)
    torch.testing.assert_close(list(gradients), expected, rtol=1e-10, atol=1e-12)


@each_member
@pytest.mark.parametrize("sizes", [(1, 4, 1, 3, 3), (2, 4, 2, 3, 3)])
def test_backward_keeps_the_dtype_and_leaves_its_inputs_alone(member: str, sizes: tuple[int, ...]) -> None:
    x = draw(member, *sizes, dtype=torch.float32)
    gradients = [dx for dx in recurrence_math.backward(**x) if dx is not None]
    assert all(dx.dtype == torch.float32 and dx.is_contiguous() for dx in gradients)
    torch.testing.assert_close(x, draw(member, *sizes, dtype=torch.float32), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g": torch.zeros(1, 4, 1, 5)}, "g must be None, "),
        ({"w": None}, "b and w must"),
        ({"b": None}, "b and w must"),
    ],
)
def test_gates_of_no_member_are_refused(change: dict[str, Any], message: str) -> None:
    with pytest.raises(ValueError, match=message):
        recurrence_math.backward(**draw("GDN-2", 1, 4, 1, 3, 5) | change)
