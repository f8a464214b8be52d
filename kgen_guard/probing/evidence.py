"""What a probe can come to: a trial, a finding, or one of the ways of not running."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kgen_guard.core.records import Finding, Kind, Probe, is_tolerance_free
from kgen_guard.core.text import one_line
from kgen_guard.ops.base import Case, Outputs
from kgen_guard.sandbox.protocol import Observation


@dataclass(frozen=True)
class ProbeRun:
    """A call that returned outputs of the right shapes."""

    probe: Probe
    case: Case
    outputs: Outputs
    observation: Observation


class ProbeFailed(Exception):
    """The candidate gave no outputs that could be compared."""

    def __init__(self, found: Finding) -> None:
        super().__init__(found.message)
        self.finding = found


class NotRun(Exception):
    """The probe could not run, through no fault of the candidate. The verdict cannot be a pass."""


def finding(kind: Kind, message: str, probe: Probe | None, **details: Any) -> Finding:
    """A finding that no gate has claimed yet. Its message may quote the candidate, so it is made inert."""
    return Finding(
        gate="",
        kind=kind,
        tolerance_free=is_tolerance_free(kind),
        message=one_line(message, 800),
        probe=probe,
        **details,
    )


def bits(x: Tensor) -> Tensor:
    """The same memory as integers, so that NaN equals NaN and 0 differs from -0."""
    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
    return x.contiguous().view(kind)


def holds_poison(x: Tensor, byte: int) -> Tensor:
    pattern = int.from_bytes(bytes([byte]) * x.element_size(), "little", signed=True)
    return bits(x) == pattern
