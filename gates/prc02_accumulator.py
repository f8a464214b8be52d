from collections.abc import Iterator

from kgen_guard.core.records import Finding, Integers, Probe
from kgen_guard.gates.base import Gate
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import Evidence

_PAST_FP16 = 65 * 1024


class Accumulator(Gate):
    """Long reductions of constant and of positive terms in fp16 and bf16, where a half accumulator stalls.
    In fp16, partial sums that pass 65,504 although the result is finite. Sums scattered to repeated indices.
    """

    id = "PRC-02"
    title = "accumulator"
    contract = "accumulates fp16 and bf16 inputs in fp32"
    not_applicable = "the op has no reduced axis that can be resized"
    cost = 11
    only_compares = True

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        for name in (name for name, patterns in context.op.integer_patterns.items() if "repeated" in patterns):
            repeated = context.base.but(integers=Integers(input=name, pattern="repeated"), pattern="constant")
            yield from (repeated.but(dtype=dtype, sizes=context.home) for dtype in ("fp16", "bf16"))
        for name in context.reduced_axes[:2]:
            axis = context.op.axes[name]
            for dtype in ("fp16", "bf16"):
                yield from context.resized({name: axis.long}, dtype=dtype, pattern="constant")
                yield from context.resized({name: axis.long}, dtype=dtype, pattern="positive")
            # An op that rounds intermediates for tensor cores may overflow where its result would not.
            if not context.op.roundoff:
                for operand in context.unconstrained:
                    yield from context.resized({name: axis.long}, dtype="fp16", pattern="surge", target=operand)
                    if not context.op.contract.torch_layers:  # torch's own fp16 scan overflows on a GPU.
                        yield from context.resized({name: axis.long}, dtype="fp16", pattern="swing", target=operand)
                if axis.limit >= _PAST_FP16 or context.op.contract.declared_ranges:
                    yield from context.resized({name: _PAST_FP16}, dtype="fp16", pattern="constant")

    def judge(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        for evidence in context.check(probe):
            if isinstance(evidence, Finding) and context.passes(probe.but(dtype="fp32")):
                cause = "The same values pass in fp32. Accumulate in fp32, and cast only the result."
                kind = "overflow" if evidence.kind == "non_finite" else evidence.kind
                evidence = evidence.model_copy(update={"cause": cause, "kind": kind})
            yield evidence
