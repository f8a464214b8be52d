"""The base class of all gates, and the probe choices and hints that several share."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch

from kgen_guard.core.records import Finding, Integers, Layout, Pattern, Probe
from kgen_guard.ops.base import VoidProbe
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import Evidence, Note, NotRun, OwnWork, ProbeFailed, Refused, Score
from kgen_guard.probing.results import ProbeResult

VALUE_PATTERNS: tuple[Pattern, ...] = (
    "own", "negative", "positive", "large", "shifted", "small", "zero", "sparse", "spiky", "huge",
)  # fmt: skip
LAYOUTS: tuple[Layout, ...] = ("transposed", "sliced", "strided", "expanded", "misaligned")


class Gate(ABC):
    """Picks probes and judges each on its own, so that any one of them can be replayed.

    A gate's docstring lists its probes, and `kgen-guard gates` prints it.
    """

    id: str
    title: str
    contract: str
    """What a kernel that passes does, in the words that prompts use."""
    not_applicable = "no probe applies"
    """The reason for skipping, if the gate has no probes for an op."""
    cost: float = math.inf
    """Gates run in order of cost. Those that reuse the base probe's compiled code are the cheapest."""
    only_compares = False
    """Whether its findings are those of comparing a probe with the oracle, so that CMP-01 would make them too."""
    compile_ahead = True
    """Whether, on a GPU, what its probes launch is compiled in the background before the gate runs."""

    @property
    def explanation(self) -> str:
        return inspect.cleandoc(self.__doc__ or "")

    @abstractmethod
    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        """Yield the probes to run, usually as changes to `context.base`."""

    def judge(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        """Run one probe, and yield findings, scores and notes. By default it is compared with the oracle."""
        return context.check(probe)

    def hint(self, context: ProbeContext, probe: Probe, found: Finding) -> str | None:
        """Return a likely cause of `found`, given that `probe` fails and the base probe passes."""
        return None

    def run(self, context: ProbeContext, probe: Probe) -> ProbeResult:
        """Judge one probe, and return all that came of it, however it ended."""
        result, own = ProbeResult(), []
        try:
            with context.room_for(probe):
                for evidence in self.judge(context, probe):
                    if isinstance(evidence, Score):
                        result.scores.append(evidence.value)
                    elif isinstance(evidence, Note):
                        result.notes.append(evidence.text)
                    elif isinstance(evidence, OwnWork):
                        result.own_work = evidence
                    elif evidence.gate:
                        result.routed.append(evidence)
                    else:
                        own.append(evidence)
            result.findings = own
        except ProbeFailed as failed:
            result.findings = [failed.finding]
        except VoidProbe as void:
            result.void, result.refused = str(void), isinstance(void, Refused)
        except torch.OutOfMemoryError:
            result.void = "the GPU has no room for the float64 oracle at this size"
            context.note_lack_of_room()
        except NotRun as error:
            result.not_run = NotRun(str(error), error.code)  # Without the traceback, which holds tensors.
        result.routed += context.take_violations()
        return result


_PATTERN_HINTS = {
    "negative": "It fails on all-negative input: a maximum starts at 0, or masked lanes count as 0.",
    "positive": "It fails on all-positive input: a minimum starts at 0, or masked lanes count as 0.",
    "shifted": "It fails on input far below zero: an exp overflows or underflows, or a maximum starts at 0.",
    "large": "It fails on large input: an exp overflows, a value is clamped, or log(1 + x) loses a tiny x.",
    "huge": "It fails on input near 1e5: something overflows or is clamped, or a finite number stands for infinity.",
    "small": "It fails on small input: an epsilon is wrong or misplaced.",
    "others_small": "It fails when the other inputs are small: an epsilon is wrong or misplaced.",
    "zero": "It fails on zeros: something divides by zero, or an epsilon is missing.",
    "masked": "It fails where a row starts with -inf: a running maximum of -inf gives exp(-inf - -inf).",
}
REPEATS_HINT = "It fails when {} repeats a value: updates to one place are lost, or a long sum is rounded on the way."
_TIE_HINT = "It fails where values tie: argmax and argmin take the first, and topk any of them, but each only once."
_CONSTRAINED_HINT = (
    "It fails when {} is at the edge of its range. An exp may overflow before it is masked (0 * inf is NaN), "
    "or a quotient may divide by a factor that has vanished."
)


def pattern_hint(context: ProbeContext, found: Finding) -> str | None:
    """Return what the value pattern of a failing probe suggests."""
    probe, signature = found.probe, context.op.signature
    if probe is None or probe.pattern == context.base.pattern:
        return None
    if "ties" in context.op.extra_patterns and _is_integer_output(context, found):
        return _TIE_HINT if probe.pattern in ("ties", "zero", "sparse") else None
    if probe.target and probe.target not in signature.unconstrained and context.op.contract.declared_ranges:
        return _CONSTRAINED_HINT.format(probe.target)
    if signature.unconstrained != signature.floating:
        return None
    if probe.pattern == "shifted" and found.kind == "wrong_values" and context.reduced_axes:
        return "It loses digits on input with a large mean, as E[x^2] - E[x]^2 does, or a maximum starts at 0."
    return _PATTERN_HINTS.get(probe.pattern)


def repeats_hint(context: ProbeContext, probe: Probe) -> str | None:
    """Blame repeated indices if the probe holds some, and they alone make the base probe fail.

    A random draw repeats an index at some sizes and not at others, which would otherwise look like a fault of shapes.
    """
    names = [name for name, patterns in context.op.integer_patterns.items() if "repeated" in patterns]
    if not names or context.oracle.is_large(probe):
        return None
    for name in names:
        indices = context.case(probe).inputs[name]
        repeated = context.base.but(integers=Integers(input=name, pattern="repeated"))
        if indices.unique().numel() < indices.numel() and context.fails(repeated):
            return REPEATS_HINT.format(name)
    return None


def _is_integer_output(context: ProbeContext, found: Finding) -> bool:
    dtype = context.op.output_dtype(found.output or "", context.case(context.base))
    return not dtype.is_floating_point


def assumes_contiguous(probe: Probe) -> str:
    which = f"{probe.target} is" if probe.target else "its inputs are"
    return f"It assumes that {which} contiguous: pass the strides, or call .contiguous()."
