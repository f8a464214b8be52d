"""Inputs for the native kernels, a call of both passes, and the right answer."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch

from kgen_guard.ops.builtin import recurrence_math
from kgen_guard.reference_kernels.native import launch
from kgen_guard.reference_kernels.recurrence import passes

# The axes that a member's decay and its erasing gate have beyond batch and time: none, heads, or channels too.
GATES = {"linear": (0, 0), "ssd": (1, 0), "gdn": (1, 1), "gla": (2, 0), "kda": (2, 1), "gdn2": (2, 2)}
RESULTS = ("o", "final", *passes.Gradients._fields)


def skip_unless_native_gpu():
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs a Hopper or Blackwell GPU")


def _oracle(x):
    return *recurrence_math.forward(*x[:6], *x[7:9]), *recurrence_math.backward(*x)


def _packed(x, bounds):
    """Each sequence alone. An empty one hands its states through, and padding gets zeros."""
    results = [None if t is None else t.clone().zero_() for t in (x[2], x[8], *x[:6], x[8])]
    for n, (start, stop) in enumerate(pairwise(bounds)):
        results[1][n], results[-1][n] = x[8][n], x[9][n]
        if start < stop:
            tokens = [None if t is None else t[:, start:stop] for t in x[:7]]
            alone = _oracle([*tokens, x[7], x[8][n : n + 1], x[9][n : n + 1]])
            for name, whole, part in zip(RESULTS, results, alone, strict=True):
                if part is not None:
                    whole[slice(n, n + 1) if name in ("final", "dh0") else (slice(None), slice(start, stop))] = part
    return results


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
    decay: float = 0.02
    bounds: tuple[int, ...] | None = None
    """The offsets of packed sequences."""
    processors: int | None = None
    """Pretended multiprocessors. With few, a program takes several chunks, and a walk all of V."""

    def __str__(self):
        changed = (f"{name}={getattr(self, name)}" for name, usual in self._field_defaults.items()
                   if getattr(self, name) != usual)  # fmt: skip
        return "-".join((self.member, *changed)).replace("dtype=torch.", "")

    def arguments(self):
        """q, k, v, g, b, w, do, scale, initial_state and dht. Decay is slow, so that every chunk reaches the rest."""
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        tokens, (decay, erase) = (self.batch, self.length), GATES[self.member]
        sequences = len(self.bounds) - 1 if self.bounds else self.batch
        channels, state = (self.heads, self.width), (sequences, self.heads, self.width, self.width)
        q, k = torch.nn.functional.normalize(draw(2, *tokens, self.heads // self.group, self.width), dim=-1)
        v, do = draw(2, *tokens, *channels)
        g = -self.decay * draw(*tokens, *channels[:decay]).abs() if decay else None
        b = draw(*tokens, *channels[:erase]).sigmoid().to(self.dtype) if erase else None
        w = draw(*tokens, *channels).sigmoid().to(self.dtype) if erase == 2 else None
        q, k, v, do = (x.to(self.dtype) for x in (q, k, v, do))
        initial, dht = (0.1 * draw(*state) if given else None for given in (self.initial, self.dht))
        return q, k, v, g, b, w, do, self.width**-0.5, initial, dht

    def expected(self):
        """What `both` should give, from the oracle in fp64."""
        x = [t.double() if torch.is_tensor(t) else t for t in self.arguments()]
        x[:2] = (t.repeat_interleave(self.group, 2) for t in x[:2])
        results = list(_packed(x, self.bounds) if self.bounds else _oracle(x))
        results[2:4] = (d.unflatten(2, (-1, self.group)).sum(3) for d in results[2:4])
        return results

    def errors(self, results):
        """The relative L2 error of each result. It is infinite where it would be NaN, which `max` passes over."""
        expected = self.expected()
        assert [x is None for x in results] == [x is None for x in expected]
        found = zip(RESULTS, results, expected, strict=True)
        errors = {name: (got.cpu() - want).norm() / want.norm() for name, got, want in found if want is not None}
        return {name: float(error.nan_to_num(torch.inf)) for name, error in errors.items()}

    def both(self, tmem=None, device="cpu"):
        """o, the final state and the gradients."""
        x = [t.to(device) if torch.is_tensor(t) else t for t in self.arguments()]
        native = launch.NativeKernels(tmem, self.every)
        cu_seqlens = self.bounds and torch.tensor(self.bounds, dtype=torch.int32, device=device)
        capacity = (lambda device: (self.processors, True, tmem)) if self.processors else launch.capacity
        with patch.object(launch, "capacity", capacity):
            o, final, saved = passes.forward(*x[:6], *x[7:9], cu_seqlens, True, native)
            return o, final, *passes.backward(*x, cu_seqlens, saved, native)
