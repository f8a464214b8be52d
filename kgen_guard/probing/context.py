"""`ProbeContext`, through which a gate runs probes on the candidate and compares them with the oracle."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from kgen_guard.core.records import Finding, Probe
from kgen_guard.core.settings import Settings
from kgen_guard.numerics.derivation import ExpectedOutputs
from kgen_guard.numerics.oracle import Oracle, values_of
from kgen_guard.ops.base import Case, Op, Outputs, VoidProbe
from kgen_guard.ops.signature import Sizes
from kgen_guard.probing import gpu_memory
from kgen_guard.probing.call_paths import CallPaths
from kgen_guard.probing.client import CandidateClient, RunOptions
from kgen_guard.probing.comparison import Comparison, against_oracle
from kgen_guard.probing.evidence import Evidence, LooseMiss, NotRun, ProbeFailed, ProbeRun, Score, finding
from kgen_guard.probing.screening import screen
from kgen_guard.probing.torch_arithmetic import TorchArithmetic

_MOST_INTEGER_WORK = 2**27
_TF32_CAUSE = (
    'Pass input_precision="ieee" or "tf32x3" to tl.dot, and leave torch\'s TF32 switch off. '
    "If TF32 is wanted, verify with --allow tf32."
)


class ProbeContext:
    def __init__(self, op: Op, settings: Settings, client: CandidateClient) -> None:
        self.op, self.settings, self.client = op, settings, client
        self.oracle = Oracle(op, settings.device)
        self.base = Probe(
            sizes=op.aligned, dtype=op.contract.dtypes[0], seed=settings.seed, pattern="signed", variant=op.base_variant
        )
        """The probe that the others vary. If the candidate gets any simple probe right, it is that one."""
        self.base_passes = False
        self.base_is_sound = True
        """Whether the candidate runs on the base probe, and is at least within the task's tolerance there."""
        self.home = op.emulated
        """The sizes at which a gate runs the task itself, if it cannot afford the nominal ones."""
        self.autotune_configs = 1
        self.unswept: dict[str, tuple[Probe, int]] = {}
        """Autotuned kernels that no probe has pinned a config of: a probe that launches each, and its configs."""
        self.saw_tf32 = False
        self.loose_miss: LooseMiss | None = None
        """Set if the latest loose check failed on values."""
        self.paths = CallPaths(op)
        self._swept: set[str] = set()
        self._checked: dict[str, Comparison | ProbeFailed] = {}
        self._violations: list[Finding] = []
        self._arithmetic = TorchArithmetic(op)

    @property
    def operands(self) -> list[str]:
        """The floating inputs that are present in the base probe."""
        inputs, floating = self.op.signature.inputs, self.op.signature.floating
        return [name for name in floating if not inputs[name].optional or name in self.case(self.base).inputs]

    @property
    def unconstrained(self) -> list[str]:
        """The operands that may hold any real values."""
        return [name for name in self.operands if name in self.op.signature.unconstrained]

    @property
    def reduced_axes(self) -> list[str]:
        """The axes along which terms are summed, the longest first."""
        axes = self.op.axes
        return sorted((name for name in axes if axes[name].reduced), key=lambda name: -axes[name].long)

    @property
    def task_sizes(self) -> list[Sizes]:
        """The sizes that the task uses. Emulated, `home` stands in for those that are too large."""
        if not self.settings.emulated:
            return self.op.task_sizes
        most = 4 * self.op.work(self.home)
        return [
            self.home,
            *(sizes for sizes in self.op.task_sizes if sizes != self.home and self.op.work(sizes) <= most),
        ]

    @property
    def integer_sizes(self) -> list[Sizes]:
        """The sizes at which integer inputs are varied. The base probe's may be too small to hold several pages."""
        smallest = min(self.task_sizes, key=self.op.work)
        return [self.base.sizes, smallest if self.op.work(smallest) <= _MOST_INTEGER_WORK else self.home]

    def on_task(self, sizes: Sizes) -> bool:
        """Return whether the task uses these sizes, or declares a range that holds them."""
        if self.op.contract.declared_ranges:
            return self.op.in_range(sizes)
        return sizes in self.task_sizes or (self.settings.emulated and sizes == self.op.compile_only)

    def resized(self, changes: Sizes, **fields: Any) -> list[Probe]:
        """Return the base probe at other sizes, or nothing if the op has no valid sizes near those."""
        sizes = self.op.resized(self.base.sizes, changes)
        return [] if sizes is None else [self.base.but(sizes=sizes, **fields)]

    def room_for(self, probe: Probe) -> AbstractContextManager[None]:
        """Return a context in which other verifiers leave this probe the GPU memory that it needs."""
        return gpu_memory.room_for(gpu_memory.bytes_for(self.op, probe), self.settings)

    def note_lack_of_room(self) -> None:
        """Record that the oracle ran out of GPU memory, if that is the doing of neither it nor the candidate."""
        self.client.crowded |= gpu_memory.is_crowded(self.settings) and not self.client.session.hoards_gpu

    def case(self, probe: Probe) -> Case:
        """Return the inputs and weights that a probe stands for."""
        return self.oracle.case(values_of(probe))

    def expected(self, probe: Probe, tf32: bool = False) -> ExpectedOutputs:
        """Return the oracle's outputs with their budgets. `tf32` widens the budgets for TF32 products."""
        return self.oracle.expected(self.case(probe), tf32 or "tf32" in self.settings.allow)

    def observe(
        self,
        probe: Probe,
        like: Callable[[], Outputs] | None = None,
        inputs: dict[str, Any] | None = None,
        options: RunOptions | None = None,
    ) -> ProbeRun:
        """Run the candidate on a probe, or on other `inputs` of the same shapes.

        `like` gives tensors shaped like the right outputs, by default the oracle's.
        """
        case, options = self.case(probe), options or RunOptions()

        def from_oracle() -> Outputs:
            return self.oracle.native(case) if self.oracle.is_large(probe) else values(self.expected(probe))

        sent = case if inputs is None else replace(case, inputs=inputs)
        observation, shapes = self.client.run(probe, sent, like or from_oracle, options)
        run = ProbeRun(probe, case, self.client.outputs(probe, observation, shapes), observation)
        self._track_autotuning(run)
        self.saw_tf32 |= bool(observation.tf32) and probe.dtype == "fp32"
        if not (options.suppress or options.trace):
            written = frozenset(map(self.client.their_name, self.op.signature.written))
            self._violations += screen(self.op, run, shapes, written, self._arithmetic)
            self.paths.add(run)
        return run

    def check(self, probe: Probe) -> Iterator[Evidence]:
        """Run a probe and compare it with the oracle. Yields its score and any finding."""
        result = self.outcome(probe)
        if isinstance(result, ProbeFailed):
            raise result
        yield Score(result.score)
        if result.finding:
            yield result.finding

    def outcome(self, probe: Probe) -> Comparison | ProbeFailed:
        """Return how a probe compares with the oracle. It runs only once, however many gates ask."""
        key = probe.model_dump_json()
        if key not in self._checked:
            try:
                with self.room_for(probe):
                    self._checked[key] = self._compare(self.observe(probe))
            except ProbeFailed as failed:
                self._checked[key] = ProbeFailed(failed.finding)  # Without the traceback, which holds tensors.
        return self._checked[key]

    def passes(self, probe: Probe) -> bool:
        """Return whether the probe runs and is right."""
        try:
            return self.outcome(probe).finding is None
        except (VoidProbe, NotRun):
            return False

    def fails(self, probe: Probe) -> bool:
        """Return whether the probe shows a fault. One that is void or cannot run neither passes nor fails."""
        try:
            return self.outcome(probe).finding is not None
        except (VoidProbe, NotRun):
            return False

    def forget(self, probe: Probe) -> None:
        """Drop a probe's remembered outcome, so that it runs again."""
        self._checked.pop(probe.model_dump_json(), None)

    def take_violations(self) -> list[Finding]:
        """Return what the candidate has done, since this was last asked, that no call may do.

        Every call is screened, so that a gate cannot forget to. Each finding names the gate that reports it.
        """
        violations, self._violations = self._violations, []
        return violations

    def scratch(self) -> ProbeContext:
        """Return a copy whose violations are discarded, with compute-sanitizer off. Used when shrinking."""
        other = copy.copy(self)
        other._violations, other._checked = [], {}
        other.settings = self.settings.model_copy(update={"sanitize": False})
        return other

    def _track_autotuning(self, run: ProbeRun) -> None:
        probe = run.probe
        for launch in (launch for launch in run.observation.launches if launch.configs > 1):
            self.autotune_configs = max(self.autotune_configs, launch.configs)
            if probe.config is not None:
                self._swept.add(launch.kernel)
                self.unswept.pop(launch.kernel, None)
            elif launch.kernel not in self._swept and probe.plant is None and probe.repeats == 1:
                self.unswept.setdefault(launch.kernel, (probe, launch.configs))

    def _compare(self, run: ProbeRun) -> Comparison:
        """Compare a run with the oracle. An error that only TF32 explains is left to PRC-01."""
        allowed, tolerance = "tf32" in self.settings.allow, self.settings.tolerance
        result = against_oracle(self.oracle, run.case, run.outputs, allowed, tolerance)
        if result.finding and run.observation.tf32 and run.probe.dtype == "fp32" and not allowed:
            strict, result = result.finding, against_oracle(self.oracle, run.case, run.outputs, True, tolerance)
            if result.finding is None:
                message = f"fp32 operands are multiplied as TF32 by {run.observation.tf32}: {strict.message}"
                place = strict.model_dump(include={"output", "index", "expected", "observed", "error_over_budget"})
                self._violations.append(
                    finding("tf32", message, run.probe, "PRC-01", cause=_TF32_CAUSE, beyond=["tf32"], **place)
                )
        if result.finding is None:
            return result
        found = result.finding.model_copy(update={"probe": run.probe})
        if found.kind == "unwritten_output":
            self._violations.append(found.model_copy(update={"gate": "RES-01"}))
        return replace(result, finding=found)


def values(expected: ExpectedOutputs) -> Outputs:
    """Return the expected outputs without their budgets."""
    return {name: None if output is None else output.value for name, output in expected.items()}
