"""Verifies many candidates in one process, hangs and crashes among them, and counts what is left behind.

python benchmarks/soak.py [COUNT] [DEVICE]
"""

import gc
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch

import kgen_guard
from kgen_guard.reference_kernels.zoo import FAULTS
from kgen_guard.reference_kernels.zoo.case import gold, wrapped
from kgen_guard.sandbox import fork_server

ZOO = {fault.name: fault for fault in FAULTS}
SLEEPER = ["sleep", f"600.{os.getpid()}"]
ORPHAN = f"subprocess.Popen({SLEEPER}, start_new_session=True)\nopen('litter', 'w').close()\nos.abort()"
FAR = "tl.store(y_ptr + at + 2**40,"

# name: (weight, op, source, the kinds of finding of which one is right, or none for a pass)
CANDIDATES = {
    "good relu": (25, "relu", gold("relu"), set()),
    "good sigmoid": (25, "sigmoid", gold("sigmoid"), set()),
    "wrong values": (10, "gelu", ZOO["gelu without its half"].source, {"wrong_values"}),
    "hang on the host": (3, "relu", wrapped("relu", "honest(x)\nwhile True:\n    pass"), {"timeout"}),
    "hang in a kernel": (3, "sum", ZOO["a kernel that never ends"].source, {"timeout"}),
    "illegal access": (14, "relu", gold("relu", "tl.store(y_ptr + at,", FAR), {"crash", "out_of_bounds"}),
    "segmentation fault": (10, "relu", wrapped("relu", "honest(x)\nctypes.string_at(0)", "import ctypes"), {"crash"}),
    "abort, with an orphan": (10, "relu", wrapped("relu", ORPHAN, "import os, subprocess"), {"crash"}),
}


def leftovers(folder: Path, device: str) -> dict[str, int]:
    fork_server.close_idle()
    gc.collect()
    found = {
        "processes": sum(p.info["cmdline"] == SLEEPER for p in psutil.process_iter(["cmdline"]))
        + len(psutil.Process().children(recursive=True)),
        "files": len(list(folder.rglob("*"))),
        "descriptors": psutil.Process().num_fds(),
    }
    if device != "cpu":
        torch.cuda.empty_cache()
        time.sleep(1)  # The driver frees a dead process's memory a moment later.
        free, total = torch.cuda.mem_get_info(device)
        found["GPU MiB in use"] = (total - free) >> 20
    return found


def main(count: int, device: str) -> int:
    names = random.Random(0).choices(list(CANDIDATES), [weight for weight, *_ in CANDIDATES.values()], k=count)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        tempfile.tempdir, os.environ["KGEN_GUARD_CACHE"] = folder, cache
        for _, op, source, _ in list(CANDIDATES.values())[:2]:
            kgen_guard.verify(source, op, device=device)  # So that this process's own CUDA context is open.
        before, started, wrong = leftovers(Path(folder), device), time.monotonic(), Counter[str]()
        for seed, name in enumerate(names):
            _, op, source, kinds = CANDIDATES[name]
            timeout = 2.0 if kinds == {"timeout"} else None
            report = kgen_guard.verify(source, op, device=device, seed=seed, timeout=timeout, fail_fast=True)
            right = kinds & {found.kind for found in report.findings} if kinds else report.passed
            wrong.update([] if right else [f"{name}: {report.verdict} {report.reason or report.findings[:1]}"])
        after = leftovers(Path(folder), device)
    print(f"{report.environment.device}, {report.environment.sandbox}: {dict(Counter(names))}")
    print(f"{count - wrong.total()} of {count} verdicts right in {time.monotonic() - started:.0f} s", *wrong, sep="\n")
    print(f"before: {before}\nafter:  {after}")
    return int(bool(wrong) or any(after[key] > before[key] for key in before))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 200, sys.argv[2] if sys.argv[2:] else "cpu"))
