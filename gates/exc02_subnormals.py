from collections.abc import Iterator

import torch
from torch import Tensor

from kgen_guard.core.records import Finding, Probe
from kgen_guard.gates.base import Gate
from kgen_guard.numerics.budget import THRESHOLD
from kgen_guard.ops.signature import TORCH_DTYPES
from kgen_guard.probing.client import RunOptions
from kgen_guard.probing.comparison import pinpoint
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import Evidence, Note, finding

_CLEARLY_NOT_ZERO = 16
"""In units of the smallest subnormal."""
_FLUSHED_SHARE = 0.25


class Subnormals(Gate):
    """Subnormal inputs, and fp16 results in the subnormal range, where the true result is clearly not zero.
    A kernel that loses tiny normal inputs just the same, as tanh through sigmoid does, is not flushing.
    What Triton's default build of libdevice flushes is noted, and not held against the kernel. So is what CuPy's
    compiler flushes.
    """

    id = "EXC-02"
    title = "subnormals"
    contract = "flushes subnormals to zero only where the reference does"
    not_applicable = "the op has no unconstrained floating input"
    cost = 9

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        if not context.unconstrained:
            return
        required = [name for name in context.unconstrained if name not in context.op.signature.by_keyword]
        for dtype in TORCH_DTYPES:
            probe = context.base.but(dtype=dtype, pattern="subnormal")
            if len(required) != len(context.unconstrained):
                yield probe
                probe = probe.but(variant=None)
            yield from (probe.but(target=name) for name in required)
        if not context.op.is_composite and not context.op.roundoff:
            yield context.base.but(dtype="fp16", pattern="large")

    def judge(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        smallest_normal = torch.finfo(TORCH_DTYPES[probe.dtype]).tiny
        found = _flushed(context, probe, smallest_normal)
        if found and probe.pattern == "subnormal" and _flushed(context, probe.but(pattern="tiny"), 2.0**-7):
            yield Note("tiny normal inputs are absorbed as well, which is rounding and not flushing")
        elif found and probe.dtype != "fp16" and context.client.from_cupy:  # The flag leaves fp16 alone.
            yield Note("fp32 subnormals are flushed, since CuPy compiles every kernel with -ftz=true")
        elif found and not _flushed(context, probe, smallest_normal, keep_subnormals=True):
            yield Note("libdevice flushes fp32 subnormals, as Triton has it do unless enable_reflect_ftz=False")
        elif found:
            yield found


def _flushed(context: ProbeContext, probe: Probe, below: float, keep_subnormals: bool = False) -> Finding | None:
    """Return a finding if the outputs are those that zeroing every number smaller than `below` would give."""

    def flush(x: Tensor) -> Tensor:
        return torch.where(x.double().abs() < below, 0, x.double())

    limits = torch.finfo(TORCH_DTYPES[probe.dtype])
    below = min(below, limits.tiny * 2**24)
    run = context.observe(
        probe,
        lambda: context.oracle.exact_cached(context.case(probe)),
        options=RunOptions(keep_subnormals=keep_subnormals),
    )
    free = {name: x for name, x in run.case.floating.items() if name in context.op.signature.unconstrained}
    zeroed = context.oracle.exact(run.case.with_values({name: flush(x) for name, x in free.items()}))
    for name, expected in context.oracle.exact_cached(run.case).items():
        observed, without = run.outputs[name], zeroed[name]
        if expected is None or observed is None or without is None or not expected.is_floating_point():
            continue
        without = flush(without)
        stored = torch.finfo(observed.dtype) if observed.is_floating_point() else limits  # It may be fp8.
        least = _CLEARLY_NOT_ZERO * max(limits.tiny * limits.eps, stored.tiny * stored.eps)
        telling = (expected.abs() >= least) & (without == 0)
        if context.op.is_composite and telling.any():
            telling &= expected.abs() > THRESHOLD * context.oracle.layer_noise(run.case)[name]
        lost = telling & (observed.double() == 0)
        if lost.any() and int(lost.sum()) >= _FLUSHED_SHARE * int(telling.sum()):
            return finding(
                "flushed_subnormal",
                f"{name} is zero where the true result is a small but clear number",
                probe,
                cause="Small values are cut off by a threshold, a fast-math flag or a narrower dtype.",
                **pinpoint(context.op, name, lost, observed, expected),
            )
    return None
