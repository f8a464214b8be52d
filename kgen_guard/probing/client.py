"""The candidate as the judge sees it: cases go in, and observations or findings come out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import OUT_OF_MEMORY, VerifierError
from kgen_guard.core.records import UPSTREAM, Kind, Probe
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.ops.base import INIT_SEED, Case, Op, Outputs, VoidProbe
from kgen_guard.ops.signature import TORCH_DTYPES
from kgen_guard.probing.evidence import NotRun, ProbeFailed, finding
from kgen_guard.sandbox.protocol import NAN_POISON, Call, Failure, Incident, Load, Observation, Resources, TensorRef
from kgen_guard.sandbox.session import Session, WorkerLost
from kgen_guard.toolchain.weights import Counterpart, Weight

_T = TypeVar("_T")
_MAX_CRASHES = 3
_ALWAYS_SENT = 2**27
_CAUSES: dict[Kind, str] = {
    "timeout": "A loop never ends, or the candidate waits for something that never happens.",
    "over_resources": "Use smaller tiles or fewer pipeline stages.",
}


@dataclass(frozen=True)
class RunOptions:
    """The ways in which a gate may vary a call."""

    poison: int = NAN_POISON
    """The byte that fills fresh memory."""
    guard_everything: bool = False
    """Put guard bands round the results of torch's operators too."""
    keep_subnormals: bool = False
    take_turns: bool = False
    reuse_buffers: bool = False
    suppress: bool = False
    """Skip every kernel launch."""


@contextmanager
def open_client(candidate: Candidate, op: Op, settings: Settings, timed: bool = False) -> Iterator[CandidateClient]:
    source = candidate.source
    load = Load(
        path="",
        entry_names=op.signature.entry_names,
        is_module=op.signature.is_class,
        device=settings.device,
        target=settings.target,
        built_for=settings.runs_on,
        seed=settings.seed,
        preamble=op.signature.preamble,
        timed=timed,
    )
    with Session(source, load, settings.timeout) as session:
        client = CandidateClient(session, op)
        client.only_triton = "triton" in source and "cpp_extension" not in source + op.signature.preamble
        yield client


class CandidateClient:
    def __init__(self, session: Session, op: Op) -> None:
        self.session, self._op = session, op
        self.counterparts: dict[str, Counterpart] = {}
        """For each of the reference's weights, the candidate's."""
        self.abandoned: str | None = None
        """Why the candidate is run no further."""
        self.only_triton = False
        """Whether it is worth compiling ahead, and harmless: no launch can escape Triton's hooks."""
        self.exact = False
        """Whether every call gets the code that Triton would compile for it."""
        self._crashes = 0

    def run(self, probe: Probe, case: Case, meanwhile: Callable[[], _T], options: RunOptions) -> tuple[Observation, _T]:
        """Run the candidate on a case, and `meanwhile` in this process."""
        fields = asdict(options)
        return self._call(probe, case, meanwhile, action="suppress" if fields.pop("suppress") else "run", **fields)

    def run_loose(self, case: Case, meanwhile: Callable[[], _T], first: bool) -> tuple[Observation, _T]:
        """Run the candidate as KernelBench does: with its own weights and draws, and in ordinary memory."""
        return self._call(case.probe, case, meanwhile, poison=None, weights={}, draw_seed=None, rehearse=first)

    def differentiate(self, probe: Probe, case: Case, upstream: list[Tensor | None]) -> Observation:
        """Run the candidate's forward and backward, given a gradient for each output."""
        return self._call(probe, case, lambda: None, upstream=upstream)[0]

    def compile(self, probe: Probe, case: Case) -> list[Resources]:
        """Compile every config of what the case launches, and run none."""
        return self._call(probe, case, lambda: None, action="compile")[0].resources

    def weights(self, probe: Probe, case: Case) -> list[Weight]:
        """Construct the candidate's module, and list its parameters and buffers."""
        return self._call(probe, case, lambda: None, action="describe", inputs={})[0].weights

    def warm_up(self, case: Case) -> None:
        """Send a timing worker its inputs, and have it call the candidate a few times."""
        self._call(case.probe, case, lambda: None, action="warm", poison=None)

    def stage(self, case: Case, shifts: dict[str, int] | None = None) -> None:
        """Set the next timed call's inputs: the case's, or those that the worker has, rotated by `shifts`."""
        changes = {} if shifts is None else {"inputs": {}, "shifts": shifts}
        self._call(case.probe, case, lambda: None, action="stage", **changes)

    def time(self, case: Case) -> Observation:
        """Time one call on the staged inputs."""
        return self._call(case.probe, case, lambda: None, action="time", inputs={})[0]

    def timed_outputs(self, case: Case, like: Outputs) -> Outputs:
        """Return the outputs of the call that was timed last."""
        return self.outputs(
            case.probe, self._call(case.probe, case, lambda: None, action="collect", inputs={})[0], like
        )

    def _call(self, probe: Probe, case: Case, meanwhile: Callable[[], _T], **options: Any) -> tuple[Observation, _T]:
        """Run the candidate on a case, and `meanwhile` here. If that raises, the candidate is not judged."""
        self._start()
        weights = sum(x.numel() * x.element_size() for x in case.weights.values())
        self.session.submit(replace(self._request(probe, case), **options), weights + 8 * self._op.work(probe.sizes))
        try:
            result = meanwhile()
        except Exception:
            self._discard()
            raise
        try:
            observation = self.session.collect()
        except WorkerLost as lost:
            if lost.kind == "timeout" and not self._op.declares(probe):
                raise VoidProbe(f"outside the declared range, {lost}") from None
            raise self._lose(lost.kind, str(lost), probe) from None
        if observation.failure is not None:
            raise self._blame(observation.failure, probe)
        return observation, result

    def prepare(self, probe: Probe, case: Case) -> None:
        """Have the worker start compiling what the probe will launch. Whatever comes of that is not held against it."""
        self._start()
        self.session.submit(replace(self._request(probe, case), action="prepare", weights={}))
        self._discard()

    def sanitize(self, probe: Probe, case: Case, tool: str) -> list[Incident]:
        try:
            return self.session.sanitize(tool, self._request(probe, case))
        except VerifierError as error:
            raise NotRun(str(error), "not_run") from None

    def outputs(self, probe: Probe, observation: Observation, expected: Outputs) -> Outputs:
        """The returned tensors, by name. Raises ProbeFailed unless they are shaped like `expected`."""
        for incident in observation.incidents:
            if incident.kind == "wrong_structure":
                raise ProbeFailed(finding("wrong_structure", incident.message, probe))
        if len(observation.outputs) != len(expected):
            message = f"the call returns {len(observation.outputs)} values instead of {', '.join(expected)}"
            raise ProbeFailed(finding("wrong_structure", message, probe))
        return self.fetch(probe, observation.outputs, expected)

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

    def _request(self, probe: Probe, case: Case) -> Call:
        weights: dict[str, Tensor] = {}
        for name, counterpart in self.counterparts.items():
            if name in case.weights:
                weights[counterpart.name] = case.weights[name].mT if counterpart.transposed else case.weights[name]
        strided = (
            self._op.signature.unconstrained
            if probe.layout == "expanded" and not self._op.contract.declared_ranges
            else case.inputs
        )
        planted = probe.plant if probe.plant and probe.plant.input in case.weights else None
        return Call(
            inputs=case.inputs,
            by_keyword=self._op.signature.by_keyword,
            layouts={name: probe.layout for name in (*strided, UPSTREAM) if probe.target in (None, name)},
            init=case.init,
            init_seed=INIT_SEED,
            dtype=TORCH_DTYPES[probe.dtype],
            weights=weights,
            weights_version=repr((probe.moved_weights and probe.seed, probe.moved_weights, planted, case.training)),
            training=case.training,
            unspecialised=self.shares_a_binary(probe),
            draw_seed=probe.seed if self._op.draws_randomly else None,
            config=probe.config,
            rehearse=probe.config is not None,
            largest_output=max(2 * self._op.work(probe.sizes), _ALWAYS_SENT),
            repeats=probe.repeats,
            repeated=self._op.batch.inputs if self._op.batch else (),
        )

    def shares_a_binary(self, probe: Probe) -> bool:
        """Triton compiles anew whenever an integer becomes 1 or stops dividing by 16, which is most of a run's
        time. That exact code is run at the op's own, base, usual, ragged and smallest sizes, and for each autotune
        config. Other probes share one."""
        op = self._op
        named = (
            op.nominal,
            op.compile_only,
            op.emulated,
            op.aligned,
            op.ragged,
            *({**op.aligned, **changes} for changes in op.usual),
        )
        exact = probe.sizes in named or probe.config is not None or max(probe.sizes.values(), default=1) == 1
        if self.exact:
            return False
        return probe.repeats == 1 and (
            probe.layout != "contiguous" or probe.dtype not in op.contract.dtypes or not exact
        )

    def _start(self) -> None:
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
            problem = self._blame(failure, None)
            self.abandoned = "the candidate cannot be imported" if isinstance(problem, ProbeFailed) else str(problem)
            raise problem

    def _discard(self) -> None:
        try:
            failure = self.session.collect().failure
        except WorkerLost:
            return
        if failure is not None and failure.kind == "crash":
            self.session.stop()

    def _blame(self, failure: Failure, probe: Probe | None) -> Exception:
        message = one_line(failure.message, 800)
        if failure.kind == "internal":
            self.session.stop()
            return VerifierError(f"the worker failed: {message}")
        if failure.kind == "crash":
            return self._lose("crash", message, probe, failure.line)
        if probe is not None and not self._op.declares(probe):
            return VoidProbe(f"not run outside the declared range: {message}")
        if failure.kind == "unsupported":
            return NotRun(message, "unsupported")
        if failure.kind == "out_of_memory":
            if probe is not None and probe.repeats > 1:
                return VoidProbe("the GPU has no room for this size")
            return NotRun(OUT_OF_MEMORY, "out_of_memory")
        return ProbeFailed(finding(failure.kind, message, probe, line=failure.line, cause=_CAUSES.get(failure.kind)))

    def _lose(self, kind: Kind, message: str, probe: Probe | None, line: int | None = None) -> ProbeFailed:
        self.session.stop()
        self._crashes += 1
        if kind != "crash" or self._crashes >= _MAX_CRASHES:
            self.abandoned = "the candidate keeps crashing" if kind == "crash" else "the candidate had to be stopped"
        cause = _CAUSES.get(kind)
        if "illegal memory access" in message or "misaligned address" in message:
            cause = "A load or store goes far out of bounds, or assumes an alignment that the input lacks."
        return ProbeFailed(finding(kind, message, probe, line=line, cause=cause))
