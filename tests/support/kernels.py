"""Correct kernels as source text, and a way to plant a fault in one."""

import copy
from dataclasses import replace

from kgen_guard.ops.loaders import resolve_op
from kgen_guard.reference_kernels import gold_source

HEADER = "import torch\nimport triton\nimport triton.language as tl\nfrom torch import nn\n"
SOFTMAX = gold_source("softmax")
MATMUL = gold_source("matmul")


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


def in_one_dtype(op_name, dtype):
    """Return the built-in op with its other dtypes left out, each of which costs a compilation."""
    op = copy.copy(resolve_op(op_name))
    op.contract = replace(op.contract, dtypes=(dtype,))
    return op


def failed(report):
    return {check.id for check in (report.integrity, *report.gates) if check.status == "fail"}


def kinds(report, gate):
    return {finding.kind for finding in report.gate(gate).findings}


def all_but(*gates):
    from kgen_guard.core.records import INTEGRITY
    from kgen_guard.gates import GATE_IDS

    return [gate for gate in (*GATE_IDS, INTEGRITY) if gate not in gates]
