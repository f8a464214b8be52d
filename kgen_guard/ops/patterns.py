"""Seeded value patterns. Each is a function of standard normal noise."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from kgen_guard.core.records import Pattern, Probe
from kgen_guard.ops.signature import TORCH_DTYPES

UNCONSTRAINED_ONLY: frozenset[Pattern] = frozenset(
    {"huge", "masked", "cancelling", "constant", "surge", "swing", "tiny", "subnormal", "near"}
)
"""Patterns that mean nothing for an input with a constrained domain."""


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


def generator(device: torch.device, *parts: object) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(*parts))


def pattern_of(probe: Probe, name: str) -> Pattern:
    """Return the pattern that the probe gives one input."""
    if probe.pattern == "others_small":
        return "signed" if probe.target == name else "small"
    if probe.target in (None, name) or probe.pattern == "own":
        return probe.pattern
    return "constant" if probe.pattern in ("surge", "swing") else "signed"


def draw(pattern: Pattern, shape: Sequence[int], probe: Probe, name: str, device: torch.device) -> Tensor:
    """Draw fp32 values in `pattern`. "own" is uniform on [0, 1), as in KernelBench."""
    source = generator(device, probe.seed, name)

    def uniform() -> Tensor:
        return torch.rand(tuple(shape), generator=source, device=device)

    if pattern == "own":
        return uniform()
    x = torch.randn(tuple(shape), generator=source, device=device)
    longest = max(range(x.ndim), key=lambda dim: (x.shape[dim], dim))
    smallest_normal = torch.finfo(TORCH_DTYPES[probe.dtype]).tiny
    match pattern:
        case "signed":
            return x
        case "positive":
            return x.abs()
        case "negative":
            return -x.abs()
        case "shifted":
            return x - 128
        case "offset":
            return x + 1000
        case "large":
            return x * 40
        case "huge":
            return x * 1e5
        case "small" | "others_small":
            return x * 1e-3
        case "zero":
            return torch.zeros_like(x)
        case "constant":
            return torch.full_like(x, 0.7)
        case "sparse":
            return x * (uniform() < 0.1)
        case "spiky":
            return torch.where(uniform() < 0.02, x * 100, x)
        case "masked":
            # As in padded attention: each row loses a prefix, and keeps at least its last element.
            kept_from = uniform()[..., :1] * (x.shape[-1] - 1)
            return x.masked_fill(torch.arange(x.shape[-1], device=device) < kept_from, -torch.inf)
        case "cancelling":
            return x + torch.where(uniform().argsort(dim=longest) % 2 == 0, 1000.0, -1000.0)
        case "uneven":
            # At every token, a third of the channels are near 1000, a third near -1000 and a third near 0.
            kind = torch.randperm(x.shape[-1], generator=source, device=device) % 3
            return 0.1 * x + torch.tensor([1000.0, 0.0, -1000.0], device=device)[kind]
        case "surge":
            x.fill_(16384.0).narrow(longest, 0, x.shape[longest] // 2).neg_()
            return x
        case "swing":
            # Every running sum fits fp16, but sums over spans of any length do not.
            running = 45_000 * torch.sin(0.37 * torch.arange(x.shape[longest] + 1, device=device))
            return x.movedim(longest, -1).add(running.diff()).movedim(-1, longest).contiguous()
        case "halves":
            # Odd multiples of a power of two, which lie exactly between two steps of many a quantiser.
            return (2 * (x * 6).round() + 1) * 0.5 ** (uniform() * 8).ceil()
        case "near":
            # The level itself, and values above and below it by factors from 1.0002 to 5, with either sign.
            factor = (1 + 2 ** (14 * uniform() - 12)) ** (2 * uniform() - 1).sign()
            return x.sign() * (probe.level or 1.0) * torch.where(uniform() < 0.05, 1.0, factor)
        case "ties":
            return x.round()
        case "subnormal":
            return x.sign() * (0.3 + 0.6 * uniform()) * smallest_normal
        case "tiny":
            return x.sign() * (0.3 + 0.6 * uniform()) * (smallest_normal * 2 ** (6 if probe.dtype == "fp16" else 20))


def planted_index(shape: Sequence[int], probe: Probe) -> tuple[int, ...]:
    """Return where a probe plants its value: on the diagonal of a square, so that a triangle keeps it."""
    return tuple(derive_seed(probe.seed, "plant", size) % size for size in shape)


def finish(values: Tensor, probe: Probe, name: str, expandable: bool = True) -> Tensor:
    """Apply what the probe asks beyond a pattern: equal samples for an expanded view, and the plant."""
    if expandable and probe.layout == "expanded" and probe.target in (None, name) and values.ndim:
        values = values[:1].expand_as(values).contiguous()
    if probe.plant is not None and probe.plant.input == name and values.numel():
        values = values.clone()
        values[planted_index(values.shape, probe)] = probe.plant.value
    return values
