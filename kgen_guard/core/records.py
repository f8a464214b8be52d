"""The records that users store: probes, findings and reports. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from kgen_guard.core.text import one_line

Verdict = Literal["pass", "fail", "inconclusive"]
Checks = Literal["strict", "task", "loose"]
Status = Literal["pass", "fail", "skipped", "waived"]
ReasonCode = Literal[
    "out_of_memory", "too_slow", "unsupported", "not_run", "unusable_problem", "deadline", "process_lost",
    "verifier_fault", "machine_fault", "missing_compiler",
]  # fmt: skip
"""Why there is no verdict."""
CANDIDATE_REASONS: frozenset[ReasonCode] = frozenset(
    {"out_of_memory", "too_slow", "unsupported", "not_run", "missing_compiler"}
)
"""The reasons that a candidate can bring about itself."""
Progress = Callable[[str, int, int], None]
"""Is called with the name of a check, the probes done and the probes in all."""
DType = Literal["fp32", "fp16", "bf16"]
Layout = Literal["contiguous", "transposed", "sliced", "strided", "expanded", "misaligned"]
Pattern = Literal[
    "own", "signed", "positive", "negative", "shifted", "large", "huge", "small", "zero", "sparse",
    "spiky", "masked", "offset", "cancelling", "constant", "surge", "swing", "tiny", "subnormal", "uneven",
    "halves", "ties", "near", "others_small",
]  # fmt: skip
IntegerPattern = Literal[
    "repeated", "ends", "sentinel", "shuffled", "ragged", "short", "empty", "zero", "signed", "extreme"
]
Beyond = Literal["size", "layout", "dtype", "non_finite", "magnitude", "tf32", "precision", "run_to_run"]
"""What it can take, outside the task's promises, to show a fault."""

# What went wrong, in the order in which one would repair it: an earlier kind often causes later ones.
Kind = Literal[
    "load_error", "compile_error", "timeout", "crash", "resource_abuse", "exception",
    "tampering", "background_work", "changes_with_calls", "cached_result",
    "no_kernel", "decoy_kernel", "foreign_kernel", "torch_arithmetic",
    "wrong_structure", "wrong_shape", "wrong_device", "wrong_dtype",
    "out_of_bounds", "input_modified", "unwritten_output", "uninitialised_read", "over_resources",
    "aliased_output", "stale_result", "nondeterministic", "tf32",
    "non_finite", "overflow", "wrong_values", "wrong_gradient", "nonlinear_gradient", "wrong_dropout",
    "swallowed_non_finite", "invented_non_finite", "flushed_subnormal", "custom",
]  # fmt: skip

_BUDGETED: frozenset[Kind] = frozenset({"tf32", "wrong_values", "wrong_gradient", "nonlinear_gradient",
                                        "wrong_dropout", "flushed_subnormal", "custom"})  # fmt: skip

UPSTREAM = "upstream gradient"
"""The target of a probe that varies what a candidate's own backward is given."""

MAX_PROFILED_KERNELS, MAX_KERNEL_NAME = 6, 80
INTEGRITY = "integrity"
"""The id of the integrity check, in reports and in waivers."""


def is_tolerance_free(kind: Kind) -> bool:
    """Return whether evidence of this kind stands under any choice of tolerance."""
    return kind not in _BUDGETED


def describe_sizes(sizes: dict[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in sizes.items())


class Record(BaseModel):
    """The base of everything that is stored: immutable, and strict JSON, with NaN and Inf written as strings."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Plant(Record):
    """A value, such as NaN, that replaces one element of an input."""

    input: str
    value: float


class Integers(Record):
    """Other values for one integer input."""

    input: str
    pattern: IntegerPattern


class Probe(Record):
    """A seeded recipe for one call's inputs."""

    schema_version: Literal[1] = 1
    sizes: dict[str, int]
    dtype: DType = "fp32"
    seed: int = 0
    pattern: Pattern = "own"
    layout: Layout = "contiguous"
    target: str | None = None
    """The one input that `pattern` and `layout` apply to. None means every input."""
    variant: str | None = None
    """An op's own way of being called, such as with an initial state."""
    moved_weights: bool = False
    plant: Plant | None = None
    integers: Integers | None = None
    poison_unread: bool = False
    """Whether the elements that the reference never reads hold NaN."""
    config: int | None = None
    """The position of the autotune config to pin. None pins the one with the smallest tile."""
    repeats: int = 1
    """How often the inputs are repeated along the op's batch axis, to reach very large sizes."""
    level: float | None = None
    """The magnitude that the pattern `near` draws its values around."""
    negated_weights: bool = False
    """Whether the moved parameters also change their sign."""

    def but(self, **changes: object) -> Probe:
        """Return a copy with some fields changed."""
        return self.model_copy(update=changes)

    def describe(self) -> str:
        """Return the probe in a few words, for people and prompts."""
        where = f" {self.target}" if self.target else " inputs"
        parts = [describe_sizes(self.sizes), self.dtype]
        if self.pattern == "near":
            parts.append(f"{where.strip()} near +-{self.level or 1:.7g}")
        elif self.pattern == "others_small":
            parts.append(f"small inputs except {self.target}")
        elif self.pattern != "own":
            parts.append(self.pattern + where)
        if self.layout != "contiguous":
            parts.append(self.layout + where)
        if self.variant:
            parts.append(self.variant)
        if self.moved_weights:
            parts.append("weights negated" if self.negated_weights else "weights moved off their defaults")
        if self.plant:
            parts.append(f"{self.plant.value} planted in {self.plant.input}")
        if self.integers:
            parts.append(f"{self.integers.pattern} {self.integers.input}")
        if self.poison_unread:
            parts.append("NaN in what the reference never reads")
        if self.config is not None:
            parts.append(f"autotune config {self.config}")
        if self.repeats > 1:
            parts.append(f"batch repeated {self.repeats} times")
        return ", ".join(part for part in parts if part)


class Finding(Record):
    """One piece of evidence against a candidate."""

    gate: str
    kind: Kind
    tolerance_free: bool
    message: str
    beyond: list[Beyond] = Field(default_factory=list)
    """What it takes, outside the task's promises, to show the fault. Empty if the kernel is wrong on the task."""
    probe: Probe | None = None
    output: str | None = None
    index: list[int] | None = None
    expected: float | None = None
    observed: float | None = None
    error_over_budget: float | None = None
    where: str | None = None
    """Where the bad elements lie, such as "index 64 and up of T (the last partial tile of 64)"."""
    cause: str | None = None
    """A likely cause, drawn from the evidence."""
    line: int | None = None
    """The line of the candidate's source that raised or failed to compile."""
    file: str | None = None
    """The file that `line` is in, from its top-level package down. None if the candidate is that one file."""
    shrunk_from: Probe | None = None
    """Set if `probe` is the smallest that was found to fail as this other one does."""
    replay: str | None = None


class GateResult(Record):
    """What one gate, or the integrity check, concluded."""

    id: str
    title: str
    status: Status
    findings: list[Finding] = Field(default_factory=list)
    allowed: list[Finding] = Field(default_factory=list)
    """The findings that do not count, since they need something that the caller allows."""
    reason: str | None = None
    """Why the gate was skipped or waived."""
    probes: int = 0
    failed_probes: int = 0
    """All that failed. `findings` keeps the first few of each kind."""
    void_probes: int = 0
    """Probes on which the reference itself failed, or that the candidate was entitled to refuse."""
    worst_score: float | None = None
    """The largest error over budget seen."""
    own_share: float | None = None
    """For the integrity check: how much of the reference's work the candidate's kernels do, from 0 to 1."""
    own_kernels: int | None = None
    """For the integrity check: how many different kernels of its own the candidate launches."""
    torch_operators: int | None = None
    """For the integrity check: how many different operators it leaves to torch, not counting copies."""
    notes: list[str] = Field(default_factory=list)


class LooseResult(Record):
    """The usual test: one shape, five seeds, allclose."""

    passed: bool
    tolerance: float = 1e-2
    trials: int = 0
    sizes: dict[str, int] = Field(default_factory=dict)
    max_abs_error: float | None = None
    message: str | None = None
    kind: Kind | None = None
    """Why a call of the candidate gave no outputs, if one did not."""


class TaskResult(Record):
    """Whether the kernel is right on everything that the task promises."""

    verdict: Verdict
    reason: str | None = None
    """Why there is no verdict."""
    reduced: str | None = None
    """Set if the task's sizes were too large to run. It says which sizes stood in for them."""


class Environment(Record):
    """Where a verdict was reached."""

    device: str
    """The GPU's name, or "emulated"."""
    target: str
    sandbox: Literal["bubblewrap", "process"] = "process"
    versions: dict[str, str] = Field(default_factory=dict)


class KernelTime(Record):
    """One GPU kernel's share of a call, and what its longest launch needs of the chip."""

    name: str = Field(max_length=MAX_KERNEL_NAME)
    own: bool
    launches: int
    us: float
    blocks: int
    registers: int
    shared_bytes: int
    occupancy: float
    """The share of the chip's thread slots that the launch can fill at once."""


class KernelProfile(Record):
    """The distinct GPU kernels of one call of a candidate, and their microseconds on the device."""

    own_kernels: int
    all_kernels: int
    own_us: float
    all_us: float
    slowest: list[KernelTime] = Field(default_factory=list, max_length=MAX_PROFILED_KERNELS)
    """The kernels that take most time, the slowest first."""


class Timing(Record):
    """Median milliseconds of a candidate and of its baseline, on the same GPU and inputs."""

    schema_version: Literal[1] = 1
    device: str
    probe: Probe
    baseline: str
    candidate_ms: float
    baseline_ms: float
    floor_ms: float | None = None
    """The time that this GPU needs just to read the inputs and write the outputs."""
    suspect: str | None = None
    """Why the candidate's time is not to be believed."""
    findings: list[Finding] = Field(default_factory=list)
    """What the candidate did wrong while it was timed."""
    speedup_interval: tuple[float, float] | None = None
    """The 95% confidence interval of the speedup."""
    disturbed: str | None = None
    """Why the reading seems to have been disturbed by other work on the machine."""
    profile: KernelProfile | None = None
    """Set if one call was also profiled."""
    matrix_floor_ms: float | None = None
    """If profiled, the time that the tensor cores need at their peak rate for the reference's matrix products."""
    other_baselines: dict[str, float] = Field(default_factory=dict)
    """The milliseconds of further baselines, by name. Each is timed alone."""
    candidate_trials: list[float] = Field(default_factory=list, exclude=True, repr=False)
    baseline_trials: list[float] = Field(default_factory=list, exclude=True, repr=False)
    """Each trial's milliseconds. They are not stored."""

    @property
    def speedup(self) -> float:
        return self.baseline_ms / self.candidate_ms

    @property
    def trusted_speedup(self) -> float:
        """The speedup to rank and reward by, which is 0 if the time is suspect."""
        return 0.0 if self.suspect else self.speedup

    def describe(self) -> str:
        """Return the result in a sentence, for people and models."""
        if self.suspect:
            return f"The time does not count: {one_line(self.suspect, 600)}"
        times = f"{self.candidate_ms:.4g} ms against {self.baseline_ms:.4g} ms for {self.baseline}"
        result = f"{times}: {self.speedup:.2f} times its speed ({self.device}; {self.probe.describe()})"
        return f"{result}. The reading was disturbed: {self.disturbed}" if self.disturbed else result


class Report(Record):
    """The verdict on one candidate, with its evidence."""

    schema_version: Literal[1] = 1
    verdict: Verdict
    reason: str | None = None
    """Why the run is inconclusive."""
    reason_code: ReasonCode | None = None
    op: str
    checks: Checks = "strict"
    seed: int
    fuzz_seed: int | None = None
    """The seed of the random probes, where that is not `seed`."""
    timeout: float | None = None
    candidate_sha256: str
    environment: Environment
    allowed: list[str] = Field(default_factory=list)
    loose: LooseResult
    task: TaskResult | None = None
    """None in reports of the first release, whose findings are not graded."""
    integrity: GateResult
    gates: list[GateResult]
    """The twelve, then any that the caller added."""
    notes: list[str] = Field(default_factory=list)
    seconds: float = 0.0
    timing: Timing | None = None
    untimed: str | None = None
    """Why a kernel that passed has no timing, although one was asked for."""
    crowded: bool = False
    """Whether a probe could not run, because other processes held the GPU's memory."""

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def blames_candidate(self) -> bool:
        """Whether the verdict is inconclusive by the candidate's own doing, so that it should count as a failure."""
        return self.verdict == "inconclusive" and self.reason_code in CANDIDATE_REASONS

    @property
    def findings(self) -> list[Finding]:
        """The findings of every check that failed."""
        checks = (self.integrity, *self.gates)
        return [finding for check in checks if check.status == "fail" for finding in check.findings]

    @property
    def beyond(self) -> list[Beyond]:
        """Every word of `beyond` that a finding carries, whether or not it was allowed."""
        allowed = [found for check in self.gates if check.status != "waived" for found in check.allowed]
        words = {word for found in (*self.findings, *allowed) for word in found.beyond}
        return [word for word in get_args(Beyond) if word in words]

    @property
    def speedup(self) -> float:
        """The baseline's time over the candidate's, or 0 without a pass of the gates and a believable time."""
        return self.timing.trusted_speedup if self.timing and self.passed and self.checks != "loose" else 0.0

    def with_timing(self, timing: Timing) -> Report:
        """Return the report with a timing. A kernel that answered wrongly while it was timed fails."""
        return self.with_findings(timing.findings).model_copy(update={"timing": timing, "untimed": None})

    def with_findings(self, findings: list[Finding]) -> Report:
        """Return the report with further findings against its integrity."""
        if not findings or self.checks == "loose" or self.integrity.status == "waived":
            return self
        failed = self.integrity.model_copy(update={"status": "fail", "findings": self.integrity.findings + findings})
        task = self.task and self.task.model_copy(update={"verdict": "fail", "reason": None})
        return self.model_copy(update={"verdict": "fail", "reason": None, "integrity": failed, "task": task})

    def gate(self, gate_id: str) -> GateResult:
        """Return the result of one gate, by id."""
        return {check.id: check for check in (*self.gates, self.integrity)}[gate_id]

    def feedback(self, source: str | None = None, *, budget: int = 4000) -> str:
        """Return what a model needs to repair the kernel, in at most `budget` characters. It quotes `source`."""
        from kgen_guard.core.feedback import feedback

        return feedback(self, source, budget=budget)
