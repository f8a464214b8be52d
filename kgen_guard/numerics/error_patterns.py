"""Relates an error to the input's values: which of them it strikes, and how it grows with them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kgen_guard.core.records import Probe
from kgen_guard.toolchain.floats import rms

_FEWEST = 16
_ROUNDINGS = {"fp16": (4e-5, 8e-4), "bf16": (8e-4, 8e-3)}
"""The relative L2 error that a few roundings to each format leave."""


def recognise(got: Tensor, want: Tensor, bad: Tensor, inputs: Mapping[str, Tensor], probe: Probe) -> str | None:
    """Describe how an error depends on `inputs`, which are those that have the output's shape."""
    if int(bad.sum()) < _FEWEST:
        return None
    for name, x in inputs.items():
        if bool(x.isnan().any()):  # As in an output that is passed in.
            continue
        if claim := _row_norm(got, want, name, x) or _smooth(got, want, name, x) or _range(bad, name, x):
            return claim
    # On ill-conditioned values, fp32 itself can leave noise of that size.
    return _rounding(got, want) if probe.dtype == "fp32" and probe.pattern in ("own", "signed") else None


def _range(bad: Tensor, name: str, x: Tensor) -> str | None:
    """Detect that the wrong elements are those where the input is above or below some value."""
    for label, values in ((name, x), (f"|{name}|", x.abs())):
        low, high = float(values[bad].min()), float(values[bad].max())
        for words, inside in ((f"<= {high:.3g}", values <= high), (f">= {low:.3g}", values >= low)):
            if int((~inside).sum()) >= _FEWEST and int(bad.sum()) > 0.9 * int(inside.sum()):
                return f"Only the elements where {label} {words} are wrong."
    return None


def _row_norm(got: Tensor, want: Tensor, name: str, x: Tensor) -> str | None:
    """Detect rows that are each off by a power of their own norm."""
    if got.ndim < 2 or got.shape[-1] < 4:
        return None
    factors = (got * want).sum(-1, keepdim=True) / want.square().sum(-1, keepdim=True)
    if not rms(got - factors * want) < rms(got - want) / 20:
        return None
    for measure, norms in (("root mean square", x.square().mean(-1).sqrt()), ("norm", x.norm(dim=-1))):
        for power, bug in ((-1, "a square root is missing"), (0.5, "a square root is taken twice")):
            if rms(got - norms[..., None] ** power * want) < min(rms(got - want), rms(got)) / 20:
                return f"Each row is off by the {measure} of {name} to the power {power}: {bug}."
    return None


def _smooth(got: Tensor, want: Tensor, name: str, x: Tensor) -> str | None:
    """Detect a small error that is a smooth function of the input's value."""
    error = (got - want).flatten()[x.flatten().argsort()]
    if len(error) < 16 * _FEWEST or not rms(error.diff()) < rms(error) / 8 or not rms(error) < rms(want) / 30:
        return None
    if float((error.abs() < rms(error) / 1000).double().mean()) > 0.3:
        return None
    worst = float(error.abs().max())
    return f"The error is a smooth function of {name}, up to {worst:.2g}: an approximation or a constant is inexact."


def _rounding(got: Tensor, want: Tensor) -> str | None:
    """Detect an error that is unbiased noise, all over the output, of the size that a half precision leaves."""
    error = (got - want).flatten()
    if not bool(error.isfinite().all()) or not rms(want):
        return None
    along = abs(float(torch.dot(error, want.flatten()))) / float(error.norm() * want.norm())
    if along > 0.3 or float(error.abs().mean()) < rms(error) / 5:
        return None
    for name, (least, most) in _ROUNDINGS.items():
        if least < rms(error) / rms(want) <= most:
            return f"The error looks like rounding noise of {name}'s size: an intermediate is kept in half precision."
    return None
