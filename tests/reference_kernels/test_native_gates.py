"""Both native passes of every member go through the twelve gates, in the dtypes that they take."""

import pytest

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.contract import Contract
from kgen_guard.evals.native import on_gpu
from kgen_guard.evals.native.run import idle_gates
from kgen_guard.ops.builtin.recurrence import MEMBERS, _forward_op
from kgen_guard.reference_kernels import native_source
from kgen_guard.verifier.evaluate import InProcess, Task, evaluate
from kgen_guard.verifier.options import resolve
from support.native_cases import skip_unless_native_gpu

pytestmark = pytest.mark.gpu

FORWARD = """

def work_dtype(q, b):
    return q.dtype  # Or else the probes with short keys would go to the Triton kernels.


def {name}({inputs}, scale=None, initial_state=None):
    if q.dtype != torch.bfloat16:
        raise ValueError("the native forward pass takes bfloat16")
    return forward(q, k, v, {gates}, scale, initial_state, None, True, NativeKernels(every=_CHUNKS_IN_A_SEGMENT))[:2]
"""


@pytest.fixture
def settings():
    skip_unless_native_gpu()
    return resolve(device="cuda")


def forward_report(name, settings):
    member = MEMBERS[name]
    op = _forward_op(name.replace("_backward", "_native_forward"), member)
    op.contract = Contract(("bf16",))
    gates = ", ".join([*member.gates, "None", "None", "None"][:3])
    source = native_source("gdn_forward") + FORWARD.format(name=op.name, inputs=", ".join(member.inputs), gates=gates)
    return evaluate(Task(Candidate(source), op, settings), InProcess()).report


@pytest.mark.parametrize("name", MEMBERS)
def test_the_backward_passes(name, settings):
    report = on_gpu.gates(name, settings, None, print)
    assert (report.verdict, idle_gates(report)) == ("pass", []), report.feedback()


@pytest.mark.parametrize("name", MEMBERS)
def test_the_forward_passes(name, settings):
    """CMP-02 judges gradients, so it has no probes here."""
    report = forward_report(name, settings)
    assert (report.verdict, idle_gates(report)) == ("pass", ["CMP-02"]), report.feedback()
