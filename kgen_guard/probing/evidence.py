"""What running a probe gives: the candidate's outputs, evidence about them, or an exception."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import Finding, Kind, Probe, is_tolerance_free
from kgen_guard.core.text import one_line
from kgen_guard.ops.base import Case, Outputs, VoidProbe
from kgen_guard.sandbox.protocol import Observation
from kgen_guard.toolchain.floats import bits


@dataclass(frozen=True)
class ProbeRun:
    """A call that returned outputs of the right shapes."""

    probe: Probe
    case: Case
    outputs: Outputs
    observation: Observation


@dataclass(frozen=True)
class LooseMiss:
    """One element that failed the loose check, with the value that the candidate gave it."""

    probe: Probe
    output: str
    index: tuple[int, ...]
    value: Tensor


@dataclass(frozen=True)
class Note:
    """A remark for the report, which does not count against the candidate."""

    text: str


@dataclass(frozen=True)
class Score:
    """A probe's largest error over budget."""

    value: float


@dataclass(frozen=True)
class OwnWork:
    """How the work of a call is divided. The fields are those of `GateResult`."""

    own_share: float | None
    own_kernels: int
    torch_operators: int


Evidence = Finding | Note | Score | OwnWork


class ProbeFailed(Exception):
    """The candidate gave no outputs that could be compared."""

    def __init__(self, found: Finding) -> None:
        super().__init__(found.message)
        self.finding = found


class Refused(VoidProbe):
    """The candidate raised a clear error at a size that its constructor is told, and that the task does not use."""


class NotRun(VerifierError):
    """The probe could not run, through no fault of the candidate. The verdict cannot be a pass."""


def finding(kind: Kind, message: str, probe: Probe | None, gate: str = "", **details: Any) -> Finding:
    """Return a finding for the running gate, or for another `gate`. Control characters in `message` are escaped."""
    return Finding(
        gate=gate,
        kind=kind,
        tolerance_free=is_tolerance_free(kind),
        message=one_line(message, 800),
        probe=probe,
        **details,
    )


def holds_poison(x: Tensor, byte: int) -> Tensor:
    """Return which elements consist of nothing but `byte`."""
    pattern = int.from_bytes(bytes([byte]) * x.element_size(), "little", signed=True)
    return bits(x) == pattern
