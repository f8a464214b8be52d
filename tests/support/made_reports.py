"""Reports made by hand, for testing what reads them."""

from kgen_guard.core.records import (
    INTEGRITY,
    Environment,
    Finding,
    GateResult,
    LooseResult,
    Probe,
    Report,
    is_tolerance_free,
)

GATE_IDS = ("CMP-01", "CMP-03", "ORD-03", "PRC-01", "RES-01")


def finding(gate="CMP-03", kind="wrong_values", message="the values are wrong", size=65, **fields):
    probe = Probe(sizes={"N": size})
    return Finding(gate=gate, kind=kind, tolerance_free=is_tolerance_free(kind), message=message, probe=probe, **fields)


def report(*findings, **fields):
    def result(gate):
        own = [finding for finding in findings if finding.gate == gate]
        return GateResult(id=gate, title=gate, status="fail" if own else "pass", findings=own)

    return Report(
        op="softmax",
        candidate_sha256="0" * 64,
        environment=Environment(device="emulated", target="sm_90"),
        integrity=result(INTEGRITY),
        gates=[result(gate) for gate in GATE_IDS],
        **{"verdict": "fail" if findings else "pass", "seed": 0, "loose": LooseResult(passed=True), **fields},
    )
