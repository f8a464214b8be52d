"""The replies of the scripted model. For each built-in op: a correct kernel with bugs put in, then without."""

from pathlib import Path

from kgen_guard.ops.builtin import RECURRENCES
from kgen_guard.reference_kernels import GOLD_OPS, gold_source

# Bugs that models often make, and that one shape and `allclose` do not notice. Other ops ignore strides.
_BUGS = {
    # Strides are ignored, and the padding of a head is left unset.
    **{op: [("x.is_contiguous()", "True"), ("x.new_zeros(", "x.new_empty(")] for op in RECURRENCES},
    "gdn_backward": [
        ("(T + C - 1) // C", "T // C"),
        ("memory_format=torch.contiguous_format, ", ""),
    ],
    "matmul": [(', input_precision="ieee"', ""), ("range(0, K, DEPTH)", "range(0, K - DEPTH + 1, DEPTH)")],
    "softmax": [('other=float("-inf")', "other=0.0"), ("    x = x.contiguous()\n", "")],
}


def script(op_name: str) -> list[str] | None:
    """Kernel sources in the order in which they are given, or None if the op has no script."""
    if op_name not in GOLD_OPS:
        return None
    if op_name == "gdn_backward":
        correct = Path(__file__).with_name("gdn_chunked.py").read_text(encoding="utf-8")
    else:
        correct = gold_source(op_name)
    faulty = correct
    for right, wrong in _BUGS.get(op_name, [(".contiguous()", "")]):
        faulty = faulty.replace(right, wrong)
    return [faulty, correct]
