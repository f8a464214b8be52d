from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from kgen_guard.core.records import Finding, Probe
from kgen_guard.gates.base import Gate
from kgen_guard.ops.base import VoidProbe
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import finding


class Resources(Gate):
    """Every config of every launch is compiled for the target chip, at the op's own size, in each declared
    dtype. A launch fails if none of its configs fits. A config that does not fit beside one that does is
    named, as are a launch whose error the candidate catches, and register spills.
    """

    id = "RES-02"
    title = "resources"
    contract = "compiles for the target chip, and fits its registers, shared memory and tensor memory"

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        for dtype in context.op.dtypes:
            yield context.base.but(sizes=context.op.compile_only, dtype=dtype, pattern="own")

    def judge(self, context: ProbeContext, probe: Probe) -> list[Finding]:
        chip = context.settings.chip
        observation, _ = context.client.call(probe, context.case(probe), lambda: None, action="compile")
        if not observation.resources:
            raise VoidProbe("the candidate launches no kernel")
        findings = []
        for kernel in {usage.kernel for usage in observation.resources if usage.tf32}:
            context.compiled_to_tf32(kernel, probe)
        for launch, group in groupby(observation.resources, key=lambda usage: usage.launch):
            configs = list(group)
            misfits = [(usage, why) for usage in configs if (why := usage.misfit(chip))]
            if len(misfits) == len(configs) and launch is not None:
                usage, why = misfits[0]
                if usage.error is not None:
                    findings.append(finding("compile_error", f"{usage.kernel} {why}", probe, line=usage.error.line))
                else:
                    cause = "Use smaller tiles, fewer warps or fewer pipeline stages."
                    findings.append(finding("over_resources", f"{usage.kernel} {why}", probe, cause=cause))
                continue
            for usage, why in misfits:
                context.ledger.note(f"in {probe.dtype}, {usage.kernel} {_brief(usage.config)} {why}")
            if (spiller := max(configs, key=lambda usage: usage.spill_bytes)).spill_bytes:
                context.ledger.note(f"in {probe.dtype}, {spiller.kernel} spills {spiller.spill_bytes} bytes a thread")
        return findings


def _brief(config: str) -> str:
    brief = config.replace(", num_ctas: 1", "").replace(", maxnreg: None", "")
    return f"with {brief}" if brief else "in a launch whose error is caught"
