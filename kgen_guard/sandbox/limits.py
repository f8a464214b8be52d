"""What a candidate may use of the host."""

import os

import psutil

from kgen_guard.core.errors import UsageError

MAX_OUTPUT_BYTES = 8 * 2**20
MAX_FILE_BYTES = 2**30
MAX_PROCESSES = 128


def memory_bytes() -> int:
    """Return the host memory allowed to a worker and its children together, besides the probe's tensors."""
    setting = os.environ.get("KGEN_GUARD_MEMORY_GB")
    if setting is None:
        return min(8 * 2**30, psutil.virtual_memory().total // 2)
    try:
        if 0.5 <= float(setting) <= 2**20:
            return int(float(setting) * 2**30)
    except ValueError:
        pass
    raise UsageError(f"KGEN_GUARD_MEMORY_GB must be a number of at least 0.5, not {setting!r}")
