"""Times one kernel again and again beside itself, to show how far the readings of a speedup scatter.

    python benchmarks/timing_spread.py [OP [COUNT]]

The kernel is the op's gold one, so the true speedup is 1. Run it on a quiet GPU, and again beside other work.
"""

import statistics
import sys

from kgen_guard.core.candidate import Candidate
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.reference_kernels import gold_source
from kgen_guard.verifier.options import resolve
from kgen_guard.verifier.timing import time_against_baseline


def main(name: str = "softmax", count: str = "20") -> None:
    op, settings, kernel = resolve_op(name), resolve(device="cuda"), Candidate(gold_source(name))
    readings = []
    for _ in range(int(count)):
        readings.append(timing := time_against_baseline(kernel, op, settings, trials=30))
        print(f"{timing.candidate_ms:.4f} ms, speedup {timing.speedup:.3f} {timing.disturbed or ''}", flush=True)
    if unmarked := [timing for timing in readings if not timing.disturbed]:
        middle = statistics.median(timing.candidate_ms for timing in unmarked)
        print(
            f"unmarked times are within {max(abs(t.candidate_ms / middle - 1) for t in unmarked):.1%} of their median"
        )
        print(f"unmarked speedups are within {max(abs(t.speedup - 1) for t in unmarked):.1%} of 1")
    print(f"{len(readings) - len(unmarked)} of {len(readings)} are marked as disturbed, on {settings.hardware}")


if __name__ == "__main__":
    main(*sys.argv[1:])
