"""The task and the model of train.py: multi-query associative recall, and one layer of the recurrence."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgen_guard.ops.builtin import recurrence_math
from kgen_guard.reference_kernels import training

KEYS = VALUES = 64
HEAD_SIZE = 64
UNSCORED = -100

# Each member's function, and the width of each of its gates for one head.
MEMBERS = {
    "linear_attention": (training.chunk_linear_attn, {}),
    "ssd": (training.chunk_simple_gla, {"g": ()}),
    "gla": (training.chunk_gla, {"g": (HEAD_SIZE,)}),
    "gdn": (training.chunk_gated_delta_rule, {"g": (), "beta": ()}),
    "kda": (training.chunk_kda, {"g": (HEAD_SIZE,), "beta": ()}),
    "gdn2": (training.chunk_gdn2, {"g": (HEAD_SIZE,), "b": (HEAD_SIZE,), "w": (HEAD_SIZE,)}),
}

Mixer = Callable[[Tensor, Tensor, Tensor, dict[str, Tensor]], Tensor]


def recall_batches(steps: int, batch: int, pairs: int, seed: int) -> tuple[Tensor, Tensor]:
    """Tokens and targets, each [steps, batch, 4 * pairs].

    A sequence lists key-value pairs and then repeats them in another order. Only the repeated values are scored.
    """
    generator = torch.Generator().manual_seed(seed)
    keys = torch.rand(steps, batch, KEYS, generator=generator).argsort()[..., :pairs]
    values = torch.randint(VALUES, keys.shape, generator=generator)
    order = torch.rand(keys.shape, generator=generator).argsort()
    answers = values.gather(-1, order)
    keys, values = torch.cat([keys, keys.gather(-1, order)], -1), torch.cat([values, answers], -1)
    tokens = torch.stack([keys, KEYS + values], -1).flatten(-2)
    targets = torch.full_like(tokens, UNSCORED)
    targets[..., 2 * pairs :: 2] = answers
    return tokens, targets


def kernel_mixer(member: str, backend: str) -> Mixer:
    function, gate_shapes = MEMBERS[member]
    options = {"normalize": False} if member == "linear_attention" else {}

    def mix(q: Tensor, k: Tensor, v: Tensor, gates: dict[str, Tensor]) -> Tensor:
        if len(gate_shapes) > 1:  # The members with a delta rule can normalise q and k themselves.
            return function(q, k, v, **gates, use_qk_l2norm_in_kernel=True, backend=backend)[0]
        return function(unit(q), unit(k), v, **gates, **options, backend=backend)[0]

    return mix


def plain_mixer(q: Tensor, k: Tensor, v: Tensor, gates: dict[str, Tensor]) -> Tensor:
    """Token by token, in fp32."""
    with torch.autocast(q.device.type, enabled=False):
        gates = {name: gate.float() for name, gate in gates.items()}
        g, b, w = gates.get("g"), gates.get("b", gates.get("beta")), gates.get("w")
        return recurrence_math.forward(unit(q), unit(k), v.float(), g, b, w)[0].to(v.dtype)


def unit(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


class RecallModel(nn.Module):
    """Each position sees its own token and the one before. Anything older must come through the recurrence."""

    def __init__(self, member: str, mixer: Mixer, heads: int) -> None:
        super().__init__()
        width = heads * HEAD_SIZE
        self.mixer, self.heads, self.gate_shapes = mixer, heads, MEMBERS[member][1]
        self.embedding = nn.Embedding(KEYS + VALUES, width)
        self.qkv = nn.Linear(2 * width, 3 * width, bias=False)
        self.readout = nn.Linear(width, VALUES)
        self.gates = nn.ModuleDict(
            {name: nn.Linear(2 * width, heads * torch.Size(shape).numel()) for name, shape in self.gate_shapes.items()}
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        x = torch.cat([x, F.pad(x, (0, 0, 1, -1))], -1)
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, HEAD_SIZE)).unbind(2)
        gates = {}
        for name, shape in self.gate_shapes.items():
            raw = self.gates[name](x).unflatten(-1, (self.heads, *shape))
            # The decay starts slow enough for a pair to last until its query.
            gates[name] = -F.softplus(raw.float() - 5) if name == "g" else raw.sigmoid()
        o = self.mixer(q, k, v, gates)
        return self.readout(F.rms_norm(o.float(), (HEAD_SIZE,), eps=1e-6).flatten(-2))
