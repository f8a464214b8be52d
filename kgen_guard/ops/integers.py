"""Other valid values for integer inputs: indices, lengths, offsets and plain data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kgen_guard.core.records import IntegerPattern, Probe
from kgen_guard.ops import patterns
from kgen_guard.ops.base import VoidProbe
from kgen_guard.toolchain.dispatch import OpMode, op_name

DRAWN: tuple[IntegerPattern, ...] = ("repeated", "ends")
"""The patterns that replace a random draw and stay within its range. The others change the finished input."""


def pattern_for(probe: Probe, name: str) -> IntegerPattern | None:
    return probe.integers.pattern if probe.integers and probe.integers.input == name else None


def redraw(drawn: Tensor, low: int, high: int, probe: Probe, name: str) -> Tensor:
    """Return a draw from `low` to `high` - 1 in the probe's pattern: two of its own values, or the range's ends."""
    pattern = pattern_for(probe, name)
    if pattern not in DRAWN or not drawn.numel():
        return drawn
    first, second = (low, high - 1) if pattern == "ends" else drawn.flatten()[[0, -1]].tolist()
    return torch.where(_uniform(drawn, probe) < 0.6, first, second).to(drawn.dtype)


def change(x: Tensor, probe: Probe, name: str, sentinel: int | None) -> Tensor:
    """Return a finished input in the probe's pattern."""
    pattern = pattern_for(probe, name)
    if pattern is None or pattern in DRAWN:
        return x
    chance = _uniform(x, probe)
    some = torch.zeros_like(x, dtype=torch.bool)
    some.view(-1)[chance.flatten().argsort()[: max(x.numel() // 3, 1)]] = True
    match pattern:
        case "sentinel":
            return x.masked_fill(some, sentinel or 0)
        case "shuffled":
            return x.flatten()[chance.flatten().argsort()].view(x.shape)
        case "ragged" | "empty" if are_offsets(x):
            cuts = (chance[1:-1] * (x[-1] + 1)).to(x.dtype).minimum(x[-1])
            if pattern == "empty":
                # Equal cuts leave a segment empty: the first one, and one further on.
                cuts[:1], cuts[2:3] = 0, cuts[1:2][: len(cuts[2:3])]
            return torch.cat([x[:1], cuts.sort().values, x[-1:]])
        case "ragged":
            return (chance * x).ceil().to(x.dtype)
        case "short":
            return (1 + 3 * chance).to(x.dtype).minimum(x)
        case "signed":
            return torch.where(chance < 0.5, -x, x)
        case "extreme":
            limits = torch.iinfo(x.dtype)
            return x.masked_fill(some & (x % 2 == 0), limits.min).masked_fill(some & (x % 2 == 1), limits.max)
        case _:
            return x.masked_fill(some, 0)


def are_offsets(x: Tensor) -> bool:
    """Return whether `x` looks like the boundaries of segments: it starts at 0 and never falls."""
    return x.ndim == 1 and len(x) > 2 and int(x[0]) == 0 and bool((x.diff() >= 0).all())


def _uniform(like: Tensor, probe: Probe) -> Tensor:
    return torch.rand(like.shape, generator=patterns.generator(like.device, probe.seed, "integers"), device=like.device)


class RefuseRacingWrites(OpMode):
    """Raises VoidProbe if the reference assigns to one element twice, since torch does not say which write wins."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op_name(func), kwargs or {}
        writes = None
        if name == "scatter" and isinstance(args[3], Tensor) and "reduce" not in kwargs:
            writes = _counter(args[0]).scatter_add_(args[1], args[2], torch.ones_like(args[2], dtype=torch.int32))
        elif name == "index_put" and not (len(args) > 3 and args[3]) and args[2].numel() > 1:
            writes = torch.ops.aten.index_put(_counter(args[0]), args[1], _counter(args[2]) + 1, True)
        elif name == "index_copy":
            writes = args[2].unique(return_counts=True)[1]
        if writes is not None and bool((writes > 1).any()):
            raise VoidProbe("with repeated indices, torch does not define the reference's result")
        return func(*args, **kwargs)


def _counter(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=torch.int32, device=like.device)
