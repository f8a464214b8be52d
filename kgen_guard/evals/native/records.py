"""What `selfcheck --native` reports."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from kgen_guard.core.records import Record, Report, Verdict
from kgen_guard.evals.bench.records import Benchmark


class Kernel(Record):
    """One compilation. Instructions are counted in its PTX, and registers and spills are read from its cubin."""

    name: str
    variant: str
    """The first call that launches it."""
    language: Literal["gluon", "triton"]
    tcgen05_mma: int = 0
    wgmma: int = 0
    tmem_columns: int = 0
    shared_bytes: int = 0
    registers: int = 0
    spill_bytes: int = 0
    cubin_bytes: int = 0
    problem: str | None = None


class NativeCheck(Record):
    schema_version: Literal[1] = 1
    verdict: Verdict = "inconclusive"
    target: str
    device: str | None
    """None if the kernels were only compiled."""
    versions: dict[str, str]
    ops: list[str]
    kernels: list[Kernel] = Field(default_factory=list)
    """Those that multiply matrices."""
    helpers: list[Kernel] = Field(default_factory=list)
    reports: list[Report] = Field(default_factory=list)
    bench: list[Benchmark] = Field(default_factory=list)
    failures: list[str] = Field(default_factory=list)
    unfinished: list[str] = Field(default_factory=list)
    """Each part that has no result, and why."""
    seconds: float = 0.0
