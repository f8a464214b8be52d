"""KernelBench problems as ops. A problem file is trusted: it runs in the verifier's process."""

from functools import lru_cache
from pathlib import Path

from kgen_guard.core.records import DType
from kgen_guard.ops.loaders.kernelbench.problem import Problem


@lru_cache(maxsize=8)
def load_problem(source: str, path: Path | None = None, dtype: DType = "fp32") -> Problem:
    """Return a problem as an op. Raises UsageError, naming the cause, if it is unusable."""
    return Problem(source, path, dtype)
