"""The options of a verification, checked once and made concrete."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field

from kgen_guard.core.chips import CHIPS, DEFAULT_TARGET, Chip
from kgen_guard.core.errors import UsageError
from kgen_guard.core.plugins import gate_fingerprint, load_gates
from kgen_guard.core.records import GATE_IDS, INTEGRITY, Record
from kgen_guard.core.text import one_line

ALLOWANCES = ("tf32",)
MAX_SEED = 2**63 - 1
DEFAULT_FUZZ, MAX_FUZZ = 5, 100_000


class Conditions(Record):
    """The settings that shape verdicts, as a run folder stores them. It resumes only under the same ones."""

    schema_version: Literal[1] = 1
    checks: str
    seed: int
    waive: list[str]
    allow: list[str]
    target: str | None
    tolerance: float
    hardware: str
    fuzz: int = DEFAULT_FUZZ
    sanitize: bool = False
    extra_gates: list[str] = Field(default_factory=list)
    """The id of each, with a digest of its source."""


class Settings(Record):
    checks: Literal["strict", "loose"] = "strict"
    device: str = "cpu"
    seed: int = 0
    waive: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    target: str = DEFAULT_TARGET
    timeout: float = 60.0
    """Seconds that one call of the candidate may take."""
    fail_fast: bool = False
    tolerance: float = 1e-2
    """The loose check's atol and rtol."""
    fuzz: int = DEFAULT_FUZZ
    explain: bool = True
    sanitize: bool = False
    extra_gates: tuple[Any, ...] = ()
    """Each a `CustomGate`, or "FILE.py:CLASS"."""

    def conditions(self) -> dict[str, Any]:
        """The fields of `Conditions`, for a job record."""
        shared = self.model_dump(include=set(Conditions.model_fields) - {"extra_gates"})
        return {**shared, "hardware": self.hardware, "extra_gates": [*map(gate_fingerprint, self.extra_gates)]}

    @property
    def emulated(self) -> bool:
        return self.device == "cpu"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.target]

    @property
    def runs_on(self) -> str:
        """The chip that executes the candidate, in fact or in emulation."""
        return self.target if self.emulated or _chip_of(self.device) not in CHIPS else _chip_of(self.device)

    @property
    def hardware(self) -> str:
        if self.emulated:
            return "emulated"
        import torch

        return torch.cuda.get_device_name(self.device)


def resolve(
    *,
    checks: str = "strict",
    device: str = "auto",
    seed: int = 0,
    waive: Iterable[str] = (),
    allow: Iterable[str] = (),
    target: str | None = None,
    timeout: float | None = None,
    fail_fast: bool = False,
    tolerance: float = 1e-2,
    fuzz: int = DEFAULT_FUZZ,
    explain: bool = True,
    sanitize: bool = False,
    extra_gates: Iterable[object] = (),
) -> Settings:
    """Validate the options of `verify`, and pick the device and target where they are left open."""
    _choose("checks", [checks], ("strict", "loose"))
    extra = (extra_gates,) if isinstance(extra_gates, (str, type)) else tuple(extra_gates)
    waived = _choose("gate", waive, (*GATE_IDS, INTEGRITY, *(gate.id for gate in load_gates(extra))))
    allowed = _choose("allowance", allow, ALLOWANCES)
    if target is not None:
        (target,) = _choose("target", [target.removesuffix("a")], tuple(CHIPS))
    if not 0 <= seed <= MAX_SEED:
        raise UsageError(f"the seed must lie between 0 and {MAX_SEED}, not {seed}")
    for name, value in (("timeout", timeout), ("tolerance", tolerance)):
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"the {name} must be a positive number, not {value}")
    if not 0 <= fuzz <= MAX_FUZZ:
        raise UsageError(f"the fuzz budget must lie between 0 and {MAX_FUZZ:,}, not {fuzz}")
    device = _resolve_device(str(device))
    return Settings(
        checks="loose" if checks.lower() == "loose" else "strict",
        device=device,
        seed=seed,
        waive=waived,
        allow=allowed,
        target=target or _native_target(device),
        timeout=timeout or (60.0 if device == "cpu" else 120.0),
        fail_fast=fail_fast,
        tolerance=tolerance,
        fuzz=fuzz,
        explain=explain,
        sanitize=sanitize,
        extra_gates=extra,
    )


def _choose(what: str, given: Iterable[str], known: tuple[str, ...]) -> tuple[str, ...]:
    spellings = {name.lower(): name for name in known}
    words = [word.strip() for item in ([given] if isinstance(given, str) else given) for word in item.split(",")]
    for word in words:
        if word.lower() not in spellings:
            raise UsageError(f"unknown {what} '{one_line(word, 60)}'; choose from {', '.join(known)}")
    return tuple(sorted({spellings[word.lower()] for word in words}))


def _resolve_device(device: str) -> str:
    if device == "cpu":
        return device
    match = re.fullmatch(r"auto|cuda(?::(\d{1,4}))?", device)
    if match is None:
        raise UsageError(f"unknown device '{one_line(device, 60)}'; choose auto, cpu, cuda or cuda:N")
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "auto" and not count:
        return "cpu"
    index = int(match.group(1) or 0)
    if index >= count:
        raise UsageError(f"device {device} is not available: torch sees {count} GPUs; use --device cpu to emulate")
    return f"cuda:{index}"


def _native_target(device: str) -> str:
    if device == "cpu":
        return DEFAULT_TARGET
    name = _chip_of(device)
    if name not in CHIPS:
        raise UsageError(f"this GPU is {name}, whose limits are unknown; name the nearest with --target")
    return name


def _chip_of(device: str) -> str:
    import torch

    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))
