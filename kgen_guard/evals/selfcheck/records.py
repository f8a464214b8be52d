"""What `selfcheck` reports."""

from typing import Literal

from kgen_guard.core.records import Record, Verdict


class Outcome(Record):
    """One kernel of the zoo on one seed."""

    name: str
    op: str
    seed: int
    meant_for: str | None
    """The gate that should catch it. None for a control."""
    verdict: Verdict
    loose_passed: bool
    failed_gates: list[str]
    scores: dict[str, float]
    """Each budgeted gate's largest error over budget."""
    first_fault: str
    """How the feedback begins, or why there is no verdict."""
    cause_named: bool
    seconds: float

    @property
    def as_expected(self) -> bool:
        return self.verdict == "pass" if self.meant_for is None else self.meant_for in self.failed_gates


class Calibration(Record):
    gate: str
    worst_control: str | None
    worst_score: float | None
    threshold: float
    injected_into: list[str]
    dtype: str
    smallest_caught: float | None
    """The smallest power of two for which a relative error of that size in every output is caught, in each op."""


class Selfcheck(Record):
    schema_version: Literal[1] = 1
    hardware: str
    versions: dict[str, str]
    passed: bool
    seeds: int
    controls: int
    controls_passed: int
    """On every seed."""
    faults: int
    caught_by_loose: int
    caught_by_strict: int
    caught_by_their_gate: int
    causes_named: int
    need_a_gpu: list[str]
    """The faults that were not run."""
    calibration: list[Calibration]
    outcomes: list[Outcome]
    seconds: float
