"""Time and peak memory of `kgen-guard audit` as the set grows: python benchmarks/audit_scaling.py 10 100"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from kgen_guard.reference_kernels import gold_source


def resident_bytes(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total


def measure(count: int) -> tuple[float, int]:
    """Each kernel differs by a comment, and the cache is off, so every row is compiled afresh."""
    with tempfile.TemporaryDirectory() as folder:
        rows = (json.dumps({"op": "softmax", "kernel": f"{gold_source('softmax')}# {n}\n"}) for n in range(count))
        Path(folder, "set.jsonl").write_text("\n".join(rows))
        command = [sys.executable, "-m", "kgen_guard", "audit", "set.jsonl", "--jobs", "1"]
        environment = {**os.environ, "KGEN_GUARD_CACHE": "off"}
        started, peak = time.monotonic(), 0
        audit = psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while audit.poll() is None:
            peak = max(peak, resident_bytes(audit))
            time.sleep(0.2)
        if audit.returncode:
            sys.exit(f"the audit ended with status {audit.returncode}")
        return time.monotonic() - started, peak


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or ["10", "100"]):
        seconds, peak = measure(size)
        print(f"{size} kernels: {seconds:.0f} s, peak {peak / 2**20:.0f} MiB over all processes", flush=True)
