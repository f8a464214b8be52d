"""The verifier's interface to a candidate: cases go in, and observations or findings come out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from kgen_guard.core.candidate import TRITON, Candidate
from kgen_guard.core.errors import OUT_OF_MEMORY, UsageError, VerifierError
from kgen_guard.core.records import Kind, Probe, ReasonCode, describe_sizes
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.ops.base import Case, Op, Outputs, VoidProbe
from kgen_guard.ops.signature import Sizes
from kgen_guard.probing.coverage import Coverage
from kgen_guard.probing.evidence import NotRun, ProbeFailed, Refused, finding
from kgen_guard.probing.invocation import invocation_of, outputs_to_pass
from kgen_guard.sandbox import protocol
from kgen_guard.sandbox.arena import window_size
from kgen_guard.sandbox.protocol import Failure, Observation, Request, Resources, TensorRef
from kgen_guard.sandbox.protocol import RunOptions as RunOptions
from kgen_guard.sandbox.sanitizer import Sanitized
from kgen_guard.sandbox.session import Session, WorkerLost
from kgen_guard.toolchain.weights import Counterpart, Weight

_T = TypeVar("_T")
_MAX_CRASHES = 3
_REFUSALS = ("exception", "compile_error", "over_resources")
_LEAST_WINDOW_BYTES = 2**25
_WITHOUT_TENSORS = (protocol.ListWeights, protocol.StageTrial, protocol.TimeTrial, protocol.ProfileTrial)
_CAUSES: dict[Kind, str] = {
    "timeout": "A loop never ends, or the candidate waits for something that never happens.",
    "over_resources": "Use smaller tiles or fewer pipeline stages.",
}
_BAD_ADDRESS_CAUSE = "A load or store goes far out of bounds, or assumes an alignment that the input lacks."


@contextmanager
def open_client(
    candidate: Candidate, op: Op, settings: Settings, timed: bool = False, earlier_fault: int | None = None
) -> Iterator[CandidateClient]:
    """Yield a client, and stop its worker afterwards. A `timed` one answers only the timing methods.

    In a second attempt, `earlier_fault` is the first one's `Session.fault_at`.
    """
    if candidate.takes_outputs and op.signature.is_class:
        raise UsageError(f"the candidate is a function that takes its outputs, but {op.name} needs a module class")
    load = protocol.Load(
        entry_names=(candidate.entry,) if candidate.entry else op.signature.entry_names,
        entry_is_class=op.signature.is_class,
        languages=candidate.languages(op.signature.preamble),
        device=settings.device,
        target=settings.target,
        built_for=settings.runs_on,
        seed=settings.seed,
        emulation_seconds=settings.timeout / 2,
        preamble=op.signature.preamble,
        timed=timed,
        module=candidate.module,
        trees=candidate.trees,
        import_path=candidate.import_path,
        unsupported=candidate.unsupported,
    )
    with Session(candidate, load, settings.timeout, earlier_fault) as session:
        client = CandidateClient(session, op, candidate.takes_outputs)
        client.sources = candidate.files or {"candidate.py": candidate.source}
        client.only_triton = load.languages == {TRITON}
        yield client


class CandidateClient:
    """Sends requests to a candidate's worker. A failure is raised as ProbeFailed, NotRun or VoidProbe."""

    def __init__(self, session: Session, op: Op, takes_outputs: bool = False) -> None:
        self.session, self._op, self._takes_outputs = session, op, takes_outputs
        self.counterparts: dict[str, Counterpart] = {}
        """For each of the reference's weights, the candidate's."""
        self.abandoned: str | None = None
        """Why the candidate is run no further."""
        self.sources: dict[str, str] = {}
        """The text of the candidate's files, by name. It may suggest probes, and never decides a verdict."""
        self.only_triton = False
        """Whether it is worth compiling ahead, and harmless: no launch can escape Triton's hooks."""
        self.exact = False
        """Whether every call gets the code that Triton would compile for it."""
        self.accepted_sizes: list[Sizes] = []
        """Sizes that the candidate must accept, the base probe's first. Its constructor may refuse others."""
        self.crashes = 0
        self.guard_page_faults = 0
        """How often the worker was lost to a guard page. Those crashes are asked for, so they are counted apart."""
        self.compiles_each_shape = False
        """Whether the candidate's language makes every new size cost a compilation of seconds."""
        self.from_cupy = False
        """Whether CuPy has launched a kernel of the candidate's."""
        self.coverage = Coverage()
        self.crowded = False
        """Whether a probe could not run because other processes held the GPU's memory."""
        self.last_loose_run: tuple[Probe, Observation] | None = None
        self._output_bytes: dict[str, int] = {}
        """By a probe's sizes, the room that the last call's outputs took."""

    @property
    def out_of_memory_code(self) -> ReasonCode:
        """The code to give if the verifier itself finds the GPU full."""
        return "out_of_memory" if self.session.hoards_gpu else "machine_fault"

    def refusable_axes(self, probe: Probe) -> Sizes:
        """Return the probe's sizes that the candidate's constructor is told, and that it need not accept."""
        if not self.accepted_sizes:
            return {}
        told = {axis: size for axis, size in probe.sizes.items() if axis in self._op.constructor_axes}
        if any(told.items() <= sizes.items() for sizes in self.accepted_sizes):
            return {}
        return {axis: size for axis, size in told.items() if size != self.accepted_sizes[0][axis]}

    def run(self, probe: Probe, case: Case, meanwhile: Callable[[], _T], options: RunOptions) -> tuple[Observation, _T]:
        """Run the candidate on a case, and `meanwhile` in this process."""
        return self._ask_during(probe, case, protocol.Run(self._request(probe, case), options), meanwhile)

    def touches_guard_page(self, probe: Probe, case: Case, options: RunOptions) -> bool:
        """Run the candidate with guard pages, and return whether it touched one. Any other failure is ignored."""
        crashes, abandoned = self.crashes, self.abandoned
        try:
            self.run(probe, case, lambda: None, options)
        except ProbeFailed as failed:
            if failed.finding.kind != "crash":
                return False
            self.crashes, self.abandoned = crashes, abandoned
            self.guard_page_faults += 1
            return failed.finding.cause == _BAD_ADDRESS_CAUSE and "misaligned" not in failed.finding.message
        return False

    def run_loose(self, case: Case, meanwhile: Callable[[], _T], first: bool) -> tuple[Observation, _T]:
        """Run the candidate as KernelBench does: with its own weights and draws, and in ordinary memory."""
        call = replace(
            self._request(case.probe, case), weights={}, draw_seed=None, rehearse=first, autotune=True, effects=()
        )
        observation, result = self._ask_during(case.probe, case, protocol.Run(call, RunOptions(poison=None)), meanwhile)
        self.last_loose_run = case.probe, observation
        return observation, result

    def differentiate(self, probe: Probe, case: Case, upstream: list[Tensor | None]) -> Observation:
        """Run the candidate's forward and backward, given a gradient for each output."""
        return self._ask(probe, case, protocol.Differentiate(self._request(probe, case), upstream))

    def compile(self, probe: Probe, case: Case) -> list[Resources]:
        """Compile every config of what the case launches, and run none."""
        return self._ask(probe, case, protocol.Compile(self._request(probe, case))).resources

    def weights(self, probe: Probe, case: Case) -> list[Weight]:
        """Construct the candidate's module, and list its parameters and buffers."""
        return self._ask(
            probe, case, protocol.ListWeights(replace(self._request(probe, case), inputs={}, weights={}))
        ).weights

    def warm_up(self, case: Case) -> None:
        """Send a timing worker its inputs, and have it call the candidate a few times."""
        self._ask(case.probe, case, protocol.WarmUp(self._request(case.probe, case)))

    def stage(self, case: Case, shifts: dict[str, int] | None = None) -> None:
        """Set the next timed call's inputs: the case's, or those that the worker has, rotated by `shifts`."""
        self._ask(case.probe, case, protocol.StageTrial(case.inputs if shifts is None else {}, shifts or {}))

    def time(self, case: Case) -> Observation:
        """Time one call on the staged inputs."""
        return self._ask(case.probe, case, protocol.TimeTrial())

    def profile(self, case: Case) -> Observation:
        """Profile one call on the staged inputs."""
        return self._ask(case.probe, case, protocol.ProfileTrial())

    def timed_outputs(self, case: Case, like: Outputs) -> Outputs:
        """Return the outputs of the call that was timed last."""
        return self.outputs(case.probe, self._ask(case.probe, case, protocol.SendOutputs()), like)

    def _ask(self, probe: Probe, case: Case, request: Request) -> Observation:
        return self._ask_during(probe, case, request, lambda: None)[0]

    def _ask_during(
        self, probe: Probe, case: Case, request: Request, meanwhile: Callable[[], _T]
    ) -> tuple[Observation, _T]:
        """Run `meanwhile` while the worker handles the request. If it raises, the worker's reply is discarded."""
        self.start()
        weights = sum(x.numel() * x.element_size() for x in case.weights.values())
        self.session.submit(request, weights + 8 * self._op.work(probe.sizes), self._window_bytes(case, request))
        try:
            result = meanwhile()
        except Exception:
            self._discard_reply()
            raise
        try:
            observation = self.session.collect()
        except WorkerLost as lost:
            if lost.kind == "timeout" and not self._op.declares(probe):
                raise VoidProbe(f"outside the declared range, {lost}") from None
            if lost.kind == "timeout" and isinstance(request, protocol.Compile):  # It may only have many configs.
                self.abandoned = f"compiling every config takes too long: {lost}"
                raise NotRun(self.abandoned, "too_slow") from None
            raise self._lose(lost.kind, str(lost), probe, lost.bad_address) from None
        if observation.failure is not None:
            raise self.error_for(observation.failure, probe)
        self.coverage.add(observation.branches)
        self.compiles_each_shape |= observation.compiles_each_shape
        self.from_cupy |= observation.from_cupy
        return observation, result

    def _window_bytes(self, case: Case, request: Request) -> int:
        """Return the room on the GPU for a request's tensors and its reply's, or 0 if the host's will do."""
        on_gpu = [x for x in case.tensors.values() if x.is_cuda]
        if not on_gpu or isinstance(request, _WITHOUT_TENSORS):
            return 0
        size = max(window_size(on_gpu), self._output_bytes.get(describe_sizes(case.probe.sizes), 0))
        return size if size >= _LEAST_WINDOW_BYTES else 0

    def prepare(self, probe: Probe, case: Case) -> None:
        """Have the worker start compiling what the probe will launch. Errors are ignored."""
        self.start()
        self.session.submit(protocol.Prepare(replace(self._request(probe, case), weights={})))
        self._discard_reply()

    def sanitize(self, probe: Probe, case: Case, tool: str) -> Sanitized:
        try:
            return self.session.sanitize(tool, self._request(probe, case))
        except VerifierError as error:
            raise NotRun(str(error), "not_run") from None

    def outputs(self, probe: Probe, observation: Observation, expected: Outputs) -> Outputs:
        """Return the call's outputs, by name. Raise ProbeFailed unless they are shaped like `expected`."""
        for incident in observation.incidents:
            if incident.kind == "wrong_structure":
                raise ProbeFailed(finding("wrong_structure", incident.message, probe))
        effects = self._op.signature.effects
        returned = {name: like for name, like in expected.items() if name not in effects}
        if len(observation.outputs) != len(returned):
            message = f"the call returns {len(observation.outputs)} values instead of {', '.join(returned)}"
            raise ProbeFailed(finding("wrong_structure", message, probe))
        outputs = self.fetch(probe, observation.outputs, returned)
        for label, name in effects.items():
            outputs[label] = self._effect(observation.effects.get(self.their_name(name)), name, expected.get(label))
        self._output_bytes[describe_sizes(probe.sizes)] = window_size(y for y in outputs.values() if y is not None)
        return outputs

    def their_name(self, name: str) -> str:
        """Return the candidate's name for one of the reference's inputs or weights."""
        return self.counterparts[name].name if name in self.counterparts else name

    def _effect(self, ref: TensorRef | None, name: str, like: Tensor | None) -> Tensor | None:
        """Return what the call left in an input or buffer, or None if that has no counterpart to compare."""
        if ref is None or like is None or ref.offset is None or math.prod(ref.shape) != like.numel():
            return None
        tensor = self.session.fetch(ref, like)
        is_transposed = name in self.counterparts and self.counterparts[name].transposed
        return tensor.mT if is_transposed else tensor.reshape(like.shape)

    def fetch(self, probe: Probe, refs: Sequence[TensorRef | None], expected: Outputs) -> Outputs:
        outputs: Outputs = dict.fromkeys(expected)
        for (name, like), ref in zip(expected.items(), refs, strict=True):
            if (like is None) != (ref is None):
                message = f"{name} must be None here" if like is None else f"{name} is None instead of a tensor"
                raise ProbeFailed(finding("wrong_structure", message, probe, output=name))
            if like is None or ref is None:
                continue
            if ref.shape != list(like.shape) or ref.offset is None:
                message = f"{name} has shape {ref.shape} instead of {list(like.shape)}"
                raise ProbeFailed(finding("wrong_shape", message, probe, output=name))
            if "complex" in ref.dtype:
                raise ProbeFailed(finding("wrong_structure", f"{name} is complex", probe, output=name))
            outputs[name] = self.session.fetch(ref, like)
        return outputs

    def _request(self, probe: Probe, case: Case) -> protocol.Invocation:
        return replace(
            invocation_of(self._op, probe, case, self.counterparts),
            effects=tuple(map(self.their_name, self._op.signature.compared)),
            unspecialised=self.shares_a_binary(probe),
            outputs=outputs_to_pass(self._op, probe, case) if self._takes_outputs else None,
        )

    def shares_a_binary(self, probe: Probe) -> bool:
        """Return whether the probe runs on the unspecialised build, which many sizes and layouts share.

        Triton compiles anew whenever an integer becomes 1 or stops dividing by 16, which would be most of a run's
        time. So its normal build runs only at the op's named and smallest sizes, and for each autotune config.
        """
        op = self._op
        if self.exact or probe.repeats > 1:
            return False
        if probe.layout != "contiguous" or probe.dtype not in op.contract.dtypes:
            return True
        named = [*op.task_sizes, *self.accepted_sizes, op.compile_only, op.emulated, op.aligned, op.ragged]
        named += [{**op.aligned, **changes} for changes in op.usual]
        return probe.sizes not in named and probe.config is None and max(probe.sizes.values(), default=1) != 1

    def start(self) -> None:
        """Start the worker and import the candidate, unless that is done."""
        if self.abandoned:
            raise NotRun(self.abandoned, "not_run")
        if self.session.running:
            return
        try:
            failure = self.session.start().failure
        except WorkerLost as lost:
            self.abandoned = "the candidate cannot be imported"
            raise ProbeFailed(finding(lost.kind, f"on import, {lost}", None, cause=_CAUSES.get(lost.kind))) from None
        if failure is not None:
            self.session.stop()
            problem = self.error_for(failure, None)
            self.abandoned = "the candidate cannot be imported" if isinstance(problem, ProbeFailed) else str(problem)
            raise problem

    def _discard_reply(self) -> None:
        try:
            failure = self.session.collect().failure
        except WorkerLost:
            return
        if failure is not None and failure.kind == "crash":
            self.session.stop()

    def error_for(self, failure: Failure, probe: Probe | None) -> Exception:
        """Return the exception to raise for a failure that the worker reported."""
        message = one_line(failure.message, 800)
        if failure.kind == "internal":
            self.session.stop()
            if failure.before_import:
                return VerifierError(f"the worker failed: {message}")
            # It may well be our fault. But the candidate's code has run there, and can break the worker at will.
            return VerifierError(f"kgen-guard's worker failed on this candidate: {message}", "unsupported")
        if failure.kind == "crash":
            return self._lose("crash", message, probe, failure.bad_address, line=failure.line, file=failure.file)
        if failure.kind == "missing_compiler":
            return VerifierError(message, failure.kind)
        if probe is not None and not self._op.declares(probe):
            return VoidProbe(f"not run outside the declared range: {message}")
        if probe is not None and failure.kind in _REFUSALS and self.refusable_axes(probe):
            return Refused(f"the candidate refuses {describe_sizes(self.refusable_axes(probe))}: {message}")
        if failure.kind == "unsupported" or failure.kind == "too_slow":
            return NotRun(message, failure.kind)
        if failure.kind == "out_of_memory":
            self.crowded |= failure.shortage
            if probe is not None and probe.repeats > 1:
                return VoidProbe("the GPU has no room for this size")
            if failure.shortage:
                return NotRun(f"{OUT_OF_MEMORY}, which other processes hold", "machine_fault")
            return NotRun(OUT_OF_MEMORY, "out_of_memory")
        cause = _CAUSES.get(failure.kind)
        return ProbeFailed(finding(failure.kind, message, probe, line=failure.line, file=failure.file, cause=cause))

    def _lose(self, kind: Kind, message: str, probe: Probe | None, bad_address: bool, **place: Any) -> ProbeFailed:
        """Stop a worker that crashed, hung or broke a limit, and return the failure to raise."""
        self.session.stop()
        self.crashes += 1
        if kind != "crash":
            self.abandoned = "the candidate had to be stopped"
        elif self.crashes >= _MAX_CRASHES:
            self.abandoned = "the candidate keeps crashing"
        cause = _BAD_ADDRESS_CAUSE if bad_address else _CAUSES.get(kind)
        return ProbeFailed(finding(kind, message, probe, cause=cause, **place))
