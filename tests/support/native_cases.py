"""Inputs for the native backward, and a call of it on the CPU."""

from functools import partial
from typing import NamedTuple

import torch

from kgen_guard.reference_kernels.native.launch import native_reverse
from kgen_guard.reference_kernels.recurrence import passes

# The axes that a member's decay and its erasing gate have beyond batch and time: none, heads, or channels too.
GATES = {"linear": (0, 0), "ssd": (1, 0), "gdn": (1, 1), "gla": (2, 0), "kda": (2, 1), "gdn2": (2, 2)}


class Case(NamedTuple):
    member: str
    width: int = 64
    dtype: torch.dtype = torch.bfloat16
    initial: bool = True
    dht: bool = True
    every: int = 4
    """Chunks in a segment."""
    length: int = 3 * 64 + 23
    batch: int = 1
    heads: int = 1
    group: int = 1

    def __str__(self):
        changed = (f"{name}={getattr(self, name)}" for name, usual in self._field_defaults.items()
                   if getattr(self, name) != usual)  # fmt: skip
        return "-".join((self.member, *changed)).replace("dtype=torch.", "")

    def arguments(self):
        """q, k, v, g, b, w, do, scale, initial_state and dht. Decay is slow, so that every chunk reaches the rest."""
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        tokens, (decay, erase) = (self.batch, self.length), GATES[self.member]
        channels, state = (self.heads, self.width), (self.batch, self.heads, self.width, self.width)
        q, k = torch.nn.functional.normalize(draw(2, *tokens, self.heads // self.group, self.width), dim=-1)
        v, do = draw(2, *tokens, *channels)
        g = -0.02 * draw(*tokens, *channels[:decay]).abs() if decay else None
        b = draw(*tokens, *channels[:erase]).sigmoid().to(self.dtype) if erase else None
        w = draw(*tokens, *channels).sigmoid().to(self.dtype) if erase == 2 else None
        q, k, v, do = (x.to(self.dtype) for x in (q, k, v, do))
        initial, dht = (0.1 * draw(*state) if given else None for given in (self.initial, self.dht))
        return q, k, v, g, b, w, do, self.width**-0.5, initial, dht

    def backward(self, tmem):
        return passes.backward(*self.arguments(), reverse=partial(native_reverse, tmem=tmem, every=self.every))
