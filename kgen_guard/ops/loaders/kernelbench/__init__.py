"""KernelBench problems as ops. A problem file is trusted: it runs in the verifier's process."""

from functools import lru_cache
from pathlib import Path

from kgen_guard.core.records import DType
from kgen_guard.ops.loaders.kernelbench.problem import Problem


@lru_cache(maxsize=8)
def load_problem(source: str, path: Path | None = None, precision: DType | None = None, shapes: str = "") -> Problem:
    """Return a problem as an op. Raises UsageError, naming the cause, if it is unusable.

    Each tensor keeps its own dtype, unless all are cast to `precision`. `shapes` is the text of a `shapes.py`.
    """
    return Problem(source, path, precision, shapes)
