from collections.abc import Iterator

from kgen_guard.core.records import Finding, Probe
from kgen_guard.gates.base import Gate
from kgen_guard.ops.signature import TORCH_DTYPES
from kgen_guard.probing.context import ProbeContext


class Dtypes(Gate):
    """Ordinary and large values in fp32, fp16 and bf16, in bf16 values beyond fp16's range, and in fp16 values
    whose squares are. Other scalar arguments in each declared dtype. In every call of every gate, outputs must have
    the right dtype, and an error that TF32 explains is filed here.
    """

    id = "PRC-01"
    title = "dtypes"
    contract = "returns the right dtype and is accurate in fp32, fp16 and bf16, with no silent TF32"
    cost = 8
    only_compares = True

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        for dtype in TORCH_DTYPES:
            yield context.base.but(dtype=dtype)
            yield context.base.but(dtype=dtype, pattern="own")
            if dtype != "fp32":
                yield context.base.but(dtype=dtype, pattern="large")
        for variant in _with_other_scalars(context):
            yield from (context.base.but(dtype=dtype, variant=variant) for dtype in context.op.contract.dtypes[1:])
        # After a layer that rounds values near 1e5 to eight bits, any later threshold is decided by chance.
        if not context.op.has_many_layers:
            yield context.base.but(dtype="bf16", pattern="huge")
            yield context.base.but(dtype="fp16", pattern="offset")

    def hint(self, context: ProbeContext, probe: Probe, found: Finding) -> str | None:
        if probe.dtype == "fp32" or not context.passes(probe.but(dtype="fp32")):
            return None
        if found.kind == "non_finite":
            return "The same values pass in fp32, so an intermediate overflows in fp16. Compute in fp32."
        return f"The same values pass in fp32: it does not handle {probe.dtype}, or rounds intermediates to it."


def _with_other_scalars(context: ProbeContext) -> Iterator[str]:
    """Yield the variants that pass the base probe's tensors, if the op declares several dtypes."""
    if len(context.op.contract.dtypes) > 1:
        tensors = context.case(context.base).tensors.keys()
        for variant in context.op.variants:
            if context.case(context.base.but(variant=variant)).tensors.keys() == tensors:
                yield variant
