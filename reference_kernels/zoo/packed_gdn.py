"""The Gated DeltaNet backward over packed sequences, as an op of the zoo's own."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from kgen_guard.ops.base import Axis
from kgen_guard.ops.builtin.recurrence import gdn_backward
from kgen_guard.ops.signature import Sizes, TensorSpec


def _boundaries(sizes: Sizes, source: torch.Generator) -> Tensor:
    """Of three or more sequences the second is empty. Unless T is even, the last tokens are padding."""
    used = sizes["T"] if sizes["T"] % 2 == 0 else sizes["T"] * 3 // 4
    inner = torch.randint(min(1, used), max(used, 2), (sizes["N"] - 1,), generator=source).clamp(max=used).sort().values
    inner[1:2] = inner[:1][: len(inner) - 1]
    return torch.cat([torch.tensor([0]), inner, torch.tensor([used])])


def _backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, do: Tensor, h0: Tensor, dht: Tensor, cu_seqlens: Tensor
) -> tuple[Tensor, ...]:
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "do": do}
    gradients, dh0 = [torch.zeros_like(x) for x in (q, k, v, g, beta)], dht.clone()
    for n, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
        if stop > start:
            sequence = {name: x[None, start:stop] for name, x in tokens.items()}
            parts = gdn_backward.function(**sequence, initial_state=h0[n : n + 1], dht=dht[n : n + 1])
            for whole, part in zip([*(x[start:stop] for x in gradients), dh0[n]], parts, strict=True):
                assert part is not None
                whole.copy_(part[0])
    return *gradients, dh0


def _unbatched(operands: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
    return {name: replace(x, axes=x.axes[2:]) for name, x in operands.items() if "T" in x.axes}


_STATES = TensorSpec("N H K V", torch.float32)
_HEAD_SIZE = Axis(nominal=32, aligned=32, ragged=19, long=32, limit=32, reduced=True)

gdn_packed_backward = replace(
    gdn_backward,
    name="gdn_packed_backward",
    prototype="gdn_packed_backward(q, k, v, g, beta, do, h0, dht, cu_seqlens) -> (dq, dk, dv, dg, dbeta, dh0)",
    mathematics="gdn_backward of each sequence n, which has tokens cu_seqlens[n] to cu_seqlens[n + 1]. It may be"
    "\nempty. Tokens after the last sequence are padding, and their gradients are zero.",
    function=_backward,
    axes={
        "N": Axis(nominal=2, aligned=2, ragged=3, long=4, limit=64),
        "T": Axis(nominal=64, aligned=48, ragged=41, long=131, limit=2**20, reduced=True),
        "H": Axis(nominal=2, aligned=2, ragged=2, long=3, limit=256),
        "K": _HEAD_SIZE,
        "V": _HEAD_SIZE,
    },
    inputs={
        **_unbatched(gdn_backward.inputs),
        "h0": _STATES,
        "dht": _STATES,
        "cu_seqlens": TensorSpec("N", integers=_boundaries, note="It has N + 1 elements."),
    },
    outputs={**_unbatched(gdn_backward.outputs), "dh0": _STATES},
    contained_by="H",
    timed_at={"N": 8, "T": 4096, "H": 4, "K": 32, "V": 32},
    amplifies=lambda case: gdn_backward.amplification(case.mapped(lambda x: x[None])),
    usual=(),
    calls={},
    base_variant=None,
    batch=None,
    adjoint=None,
    int64_offset=(),
)
