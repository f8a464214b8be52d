"""The forms in which the native path is compiled, and inputs that reach each."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from kgen_guard.reference_kernels.native.scope import WIDTHS, served_dtypes
from kgen_guard.reference_kernels.recurrence.operands import variation, width_of
from kgen_guard.reference_kernels.recurrence.tiles import ABSENT, PER_CHANNEL

Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor, float, Tensor, Tensor]
"""q, k, v, g, b, w, do, scale, initial_state and dht, as `passes.backward` and the oracle take them."""


class Variant(NamedTuple):
    decay: int
    delta: int
    """How g and b vary: 0 if absent, 1 by head and 2 by channel."""
    width: int
    dtype: str

    @classmethod
    def of(cls, q: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None) -> Variant:
        width = width_of(max(q.shape[3], v.shape[3]))
        return cls(variation(g), variation(b), width, str(q.dtype).removeprefix("torch."))

    def draw(self, batch: int, length: int, heads: int) -> Inputs:
        """Seeded values on the CPU, with a decay slow enough that every chunk matters to the next."""
        source, dtype = torch.Generator().manual_seed(0), getattr(torch, self.dtype)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=source, dtype=torch.float32, device="cpu")

        def tokens(varies: int = PER_CHANNEL.value) -> Tensor:
            return noise(batch, length, heads, *[self.width] * (varies == PER_CHANNEL.value))

        q, k = (torch.nn.functional.normalize(tokens(), dim=-1).to(dtype) for _ in range(2))
        g = None if self.decay == ABSENT.value else -0.02 * tokens(self.decay).abs()
        b = None if self.delta == ABSENT.value else tokens(self.delta).sigmoid().to(dtype)
        w = tokens().sigmoid().to(dtype) if self.delta == PER_CHANNEL.value else None
        initial, dfinal = (noise(batch, heads, self.width, self.width) for _ in range(2))
        return q, k, tokens().to(dtype), g, b, w, tokens().to(dtype), self.width**-0.5, initial, dfinal


MEMBERS = {
    "gdn_backward": (1, 1),
    "ssd_backward": (1, 0),
    "linear_attention_backward": (0, 0),
    "kda_backward": (2, 1),
    "gla_backward": (2, 0),
    "gdn2_backward": (2, 2),
}
"""The decay and delta of each."""


def variants_of(op_name: str) -> list[Variant]:
    """Those that the native path serves, bfloat16 first."""
    gates = MEMBERS[op_name]
    _, _, _, g, b, *_ = Variant(*gates, WIDTHS[0], "bfloat16").draw(1, 1, 1)
    dtypes = [str(dtype).removeprefix("torch.") for dtype in served_dtypes(g, b)]
    return [Variant(*gates, width, dtype) for dtype in dtypes for width in WIDTHS]
