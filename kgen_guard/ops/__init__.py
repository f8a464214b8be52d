"""What a kernel must compute: built-in ops, users' ops and KernelBench problems, behind one type."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from kgen_guard import plugins
from kgen_guard.errors import UsageError
from kgen_guard.sources import read_text
from kgen_guard.text import one_line

if TYPE_CHECKING:
    from kgen_guard.ops.base import Op

RECURRENCES = (
    "linear_attention_backward", "ssd_backward", "gla_backward", "gdn_backward", "kda_backward", "gdn2_backward",
    "gdn_forward",
)  # fmt: skip
BUILT_IN = {
    **dict.fromkeys(RECURRENCES, "recurrence"),
    **dict.fromkeys(("matmul", "attention", "flash_attention"), "dense"),
    **dict.fromkeys(("softmax", "layernorm", "layernorm_backward", "rmsnorm", "l2norm"), "rows"),
    **dict.fromkeys(("sum", "cumsum", "cross_entropy"), "rows"),
    **dict.fromkeys(("gelu", "silu", "relu", "leaky_relu", "elu", "sigmoid", "tanh"), "activations"),
}
"""Each built-in op, and the module that defines it under that name."""


def _problem_path(op: str | os.PathLike[str] | Op) -> Path | None:
    return Path(op) if isinstance(op, os.PathLike) or (isinstance(op, str) and op.endswith(".py")) else None


def check_op(op: str | os.PathLike[str] | Op) -> None:
    """Refuse an unknown name or an unreadable file at once, before torch has loaded."""
    if path := _problem_path(op):
        read_text(path, "problem")
    elif isinstance(op, str) and (own := plugins.split(op)):
        read_text(own[0], "op file")
    elif isinstance(op, str):
        check_name(op)
    elif not hasattr(op, "operands"):
        raise UsageError(f"an op is a name, a path or the result of define_op, not a {type(op).__name__}")


def check_name(name: str) -> None:
    if name not in BUILT_IN:
        known = ", ".join(BUILT_IN)
        raise UsageError(f"unknown op '{one_line(name, 60)}'; give FILE.py:NAME, or a built-in op: {known}")


def resolve_op(op: str | os.PathLike[str] | Op) -> Op:
    """A built-in op from its name, a user's from "FILE.py:NAME", or a KernelBench problem from its path."""
    check_op(op)
    if path := _problem_path(op):
        from kgen_guard.problems import load_problem

        return load_problem(read_text(path, "problem"), path)
    if isinstance(op, str) and plugins.split(op):
        from kgen_guard.ops.user import load_op

        return load_op(op)
    if isinstance(op, (str, os.PathLike)):
        found: Op = getattr(import_module(f"{__name__}.{BUILT_IN[str(op)]}"), str(op))
        return found
    return op
