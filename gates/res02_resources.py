from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from kgen_guard.chips import MAX_REGISTERS, MAX_THREADS, Chip
from kgen_guard.gates.base import Gate
from kgen_guard.judge.evidence import finding
from kgen_guard.judge.lab import Lab
from kgen_guard.ops.base import VoidProbe
from kgen_guard.records import Finding, Probe
from kgen_guard.runner import protocol


class Resources(Gate):
    """Every config of every launch is compiled for the target chip, at the op's own size, in each declared
    dtype. A launch fails if none of its configs fits. A config that does not fit beside one that does is
    named, as are register spills.
    """

    id = "RES-02"
    title = "resources"
    contract = "compiles for the target chip, and fits its registers, shared memory and tensor memory"

    def probes(self, lab: Lab) -> Iterator[Probe]:
        for dtype in lab.op.dtypes:
            yield lab.base.but(sizes=lab.op.roomy, dtype=dtype, pattern="own")

    def judge(self, lab: Lab, probe: Probe) -> list[Finding]:
        chip = lab.settings.chip
        observation, _ = lab.subject.call(probe, lab.case(probe), lambda: None, action="compile")
        if not observation.resources:
            raise VoidProbe("the candidate launches no kernel")
        findings = []
        for kernel in {usage.kernel for usage in observation.resources if usage.tf32}:
            lab.compiled_to_tf32(kernel, probe)
        for _, group in groupby(observation.resources, key=lambda usage: usage.launch):
            configs = list(group)
            misfits = [(usage, why) for usage in configs if (why := _misfit(usage, chip))]
            if len(misfits) == len(configs):
                usage, why = misfits[0]
                if usage.error is not None:
                    findings.append(finding("compile_error", f"{usage.kernel} {why}", probe, line=usage.error.line))
                else:
                    cause = "Use smaller tiles, fewer warps or fewer pipeline stages."
                    findings.append(finding("over_resources", f"{usage.kernel} {why}", probe, cause=cause))
                continue
            for usage, why in misfits:
                lab.ledger.note(f"in {probe.dtype}, {usage.kernel} with {_brief(usage.config)} {why}")
            if (spiller := max(configs, key=lambda usage: usage.spill_bytes)).spill_bytes:
                lab.ledger.note(f"in {probe.dtype}, {spiller.kernel} spills {spiller.spill_bytes} bytes a thread")
        return findings


def _brief(config: str) -> str:
    return config.replace(", num_ctas: 1", "").replace(", maxnreg: None", "")


def _misfit(usage: protocol.Resources, chip: Chip) -> str | None:
    if usage.error is not None:
        return f"does not compile for {chip.name}: {usage.error.message}"
    for what, needed, limit in (
        ("bytes of shared memory", usage.shared_bytes, chip.shared_bytes),
        ("columns of tensor memory", usage.tmem_columns, chip.tmem_columns),
        ("threads", usage.threads, MAX_THREADS),
        ("registers", usage.registers * usage.threads, MAX_REGISTERS),
    ):
        if needed > limit:
            return f"needs {needed:,} {what}, but {chip.name} has {limit:,} for a block"
    return None
