"""Finds the smallest error that each budgeted gate catches, by injecting errors into a gold kernel's outputs."""

import bisect
from collections.abc import Sequence
from functools import partial

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import Probe
from kgen_guard.core.settings import Settings
from kgen_guard.gates import by_id
from kgen_guard.ops.base import Outputs
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.probing.client import CandidateClient, open_client
from kgen_guard.probing.context import ProbeContext
from kgen_guard.reference_kernels import gold_source
from kgen_guard.sandbox.protocol import TensorRef
from kgen_guard.toolchain.threads import single_threaded

BUDGETED = {
    **dict.fromkeys(("CMP-01", "CMP-02", "CMP-03", "ORD-01", "ORD-03"), "fp32"),
    **dict.fromkeys(("PRC-01", "PRC-02"), "fp16"),
}
"""Each gate, and the dtype of the probes into which errors are injected."""
_ERRORS = [2.0**-power for power in range(24, 0, -1)]


class _Injected(CandidateClient):
    """A client whose floating outputs come back multiplied by 1 + `error`."""

    error = 0.0

    def fetch(self, probe: Probe, refs: Sequence[TensorRef | None], expected: Outputs) -> Outputs:
        outputs = super().fetch(probe, refs, expected)
        return {name: y if y is None else (y.double() * (1 + self.error)).to(y.dtype) for name, y in outputs.items()}


def smallest_caught(op_name: str, settings: Settings) -> dict[str, float | None]:
    """Return the smallest relative error that each gate catches in the op, or None if it misses even a half."""
    op, found = resolve_op(op_name), {}
    with single_threaded(), open_client(Candidate(gold_source(op_name)), op, settings) as plain:
        client = _Injected(plain.session, op)
        context = ProbeContext(op, settings, client)
        for gate_id, dtype in BUDGETED.items():
            probes = [probe for probe in by_id(gate_id).probes(context) if probe.dtype == dtype and probe.repeats == 1]
            if probes and (gate_id != "CMP-02" or op.adjoint):
                at = bisect.bisect_left(_ERRORS, True, key=partial(_is_caught, context, client, gate_id, probes))
                found[gate_id] = _ERRORS[at] if at < len(_ERRORS) else None
    return found


def _is_caught(context: ProbeContext, client: _Injected, gate_id: str, probes: list[Probe], error: float) -> bool:
    client.error, fresh = error, context.scratch()
    for probe in probes:
        result = by_id(gate_id).run(fresh, probe)
        crashes = [found.message for found in result.findings if found.output is None]
        if problem := result.not_run or next(iter(crashes), None):
            raise VerifierError(f"the gold kernel of {context.op.name} does not run: {problem}")
        if result.findings:
            return True
    return False
