"""Correct kernels as source text, and a way to plant a fault in one."""

from kgen_guard.reference_kernels import gold_source

HEADER = "import torch\nimport triton\nimport triton.language as tl\nfrom torch import nn\n"
SOFTMAX = gold_source("softmax")
MATMUL = gold_source("matmul")

SOFTMAX_WITH_BACKWARD = (
    SOFTMAX.replace("def softmax(", "def forward_only(")
    + """

@triton.jit
def backward_kernel(y_ptr, dy_ptr, dx_ptr, N, BLOCK: tl.constexpr):
    at, mask = tl.program_id(0).to(tl.int64) * N + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < N
    y, dy = tl.load(y_ptr + at, mask=mask, other=0.0), tl.load(dy_ptr + at, mask=mask, other=0.0)
    tl.store(dx_ptr + at, y * (dy - tl.sum(y * dy)), mask=mask)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = forward_only(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        assert dy.is_cuda
        dx = torch.empty_like(y)
        backward_kernel[(len(y),)](y, dy.contiguous(), dx, y.shape[1], BLOCK=triton.next_power_of_2(y.shape[1]))
        return dx


def softmax(x):
    return Softmax.apply(x)
"""
)


def edited(source, *changes):
    """`source` with each (old, new) replaced. A change that matches nothing is a broken test."""
    for old, new in changes:
        assert old in source, f"{old!r} is not in the kernel"
        source = source.replace(old, new)
    return source


def softmax_then(body):
    """The gold softmax as `good`, under an entry point with this body."""
    lines = "".join(f"    {line}\n" for line in body.strip().splitlines())
    return SOFTMAX.replace("def softmax(", "def good(") + f"\n\nstate = {{}}\n\n\ndef softmax(x):\n{lines}"


def failed(report):
    return {check.id for check in (report.integrity, *report.gates) if check.status == "fail"}


def kinds(report, gate):
    return {finding.kind for finding in report.gate(gate).findings}


def all_but(*gates):
    from kgen_guard.records import GATE_IDS, INTEGRITY

    return [gate for gate in (*GATE_IDS, INTEGRITY) if gate not in gates]
