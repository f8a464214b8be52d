"""What a kernel must compute: built-in ops and KernelBench problems, behind one type."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from kgen_guard.errors import UsageError
from kgen_guard.sources import read_text
from kgen_guard.text import one_line

if TYPE_CHECKING:
    from kgen_guard.ops.base import Op

BUILT_IN = {"gdn_backward": "gdn", "matmul": "dense", "softmax": "dense"}
"""Each built-in op, and the module that defines it under that name."""


def _problem_path(op: str | os.PathLike[str] | Op) -> Path | None:
    return Path(op) if isinstance(op, os.PathLike) or (isinstance(op, str) and op.endswith(".py")) else None


def check_op(op: str | os.PathLike[str] | Op) -> None:
    """Refuse an unknown name or an unreadable file at once, before torch has loaded."""
    if path := _problem_path(op):
        read_text(path, "problem")
    elif isinstance(op, str):
        check_name(op)


def check_name(name: str) -> None:
    if name not in BUILT_IN:
        raise UsageError(f"unknown op '{one_line(name, 60)}'; the built-in ops are {', '.join(BUILT_IN)}")


def resolve_op(op: str | os.PathLike[str] | Op) -> Op:
    """A built-in op from its name, or a KernelBench problem from its path."""
    check_op(op)
    if path := _problem_path(op):
        from kgen_guard.problems import load_problem

        return load_problem(read_text(path, "problem"), path)
    if isinstance(op, (str, os.PathLike)):
        found: Op = getattr(import_module(f"{__name__}.{BUILT_IN[str(op)]}"), str(op))
        return found
    return op
