"""How much faster this checkout verifies than another, side by side and from empty caches.

    python benchmarks/against_release.py OTHER_CHECKOUT [DEVICE [CASE ...]]

Both run in this environment, one after the other, so keep the machine idle. Each line gives both times and outcomes.
Besides the cases that run by default, `audit=KERNELS,PROBLEMS` audits a folder of kernels against a folder of problems.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
SOFTMAX = HERE / "reference_kernels/online_softmax.py"

DOUBLING = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2

def get_inputs():
    return [torch.randn(64, 1024)]

def get_init_inputs():
    return []
"""
IN_CUDA = '''
import torch
from torch.utils.cpp_extension import load_inline

extension = load_inline("doubling", "torch::Tensor twice(torch::Tensor x);", functions=["twice"], cuda_sources="""
#include <torch/extension.h>
__global__ void kernel(const float *x, float *y, long n) {
    long at = blockIdx.x * 256L + threadIdx.x;
    if (at < n) y[at] = 2 * x[at];
}
torch::Tensor twice(torch::Tensor x) {
    auto y = torch::empty_like(x);
    kernel<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
    return y;
}""")

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.twice(x.contiguous())
'''
# The pool is started, on another op, before the clock is: a trainer pays for that once.
REWARD = """
import os, sys, time
from kgen_guard import Pool, Reward
from kgen_guard.reference_kernels import gold_source

right = gold_source("softmax")
group = [(right if n % 2 else right.replace("tl.exp(", "tl.exp2(")) + f"\\nSAMPLE = {n}\\n" for n in range(16)]
jobs = min(len(os.sched_getaffinity(0)), 8)
with Pool(jobs, device=sys.argv[1]) as pool:
    others = [f"{gold_source('relu')}\\nSAMPLE = {n}" for n in range(jobs)]
    Reward("relu", pool=pool, speed_weight=0)(others)
    begun = time.monotonic()
    scores = Reward("softmax", pool=pool, speed_weight=0)(group)
    print(time.monotonic() - begun, f"{sum(scores):g} of 16 pass")
"""


def run(checkout: Path, folder: Path, *arguments: object) -> tuple[float, subprocess.CompletedProcess]:
    """Run Python with a checkout's package, and with caches inside `folder`."""
    path = os.pathsep.join(filter(None, (str(checkout), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": path, "KGEN_GUARD_CACHE": str(folder / "cache")}
    environment["TRITON_CACHE_DIR"] = str(folder / "triton")
    begun = time.monotonic()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    return time.monotonic() - begun, done


def command(checkout: Path, folder: Path, *arguments: object) -> tuple[float, str]:
    seconds, done = run(checkout, folder, "-m", "kgen_guard", *arguments)
    return seconds, f"exit {done.returncode}"


def loop(checkout: Path, folder: Path, device: str) -> tuple[float, str]:
    return command(checkout, folder, "loop", "--op", "gdn_backward", "--model", "scripted", "--device", device)


def second_verify(checkout: Path, folder: Path, device: str) -> tuple[float, str]:
    """With --warm where there is one. That process ends by itself."""
    warm = ["--warm"] if (checkout / "kgen_guard/pool/warm.py").exists() else []
    command(checkout, folder, "verify", SOFTMAX, "--op", "softmax", "--device", device, *warm)
    (folder / "edited.py").write_text(SOFTMAX.read_text() + "\nEDITED = True\n")
    return command(checkout, folder, "verify", "edited.py", "--op", "softmax", "--device", device, *warm)


def cuda(checkout: Path, folder: Path, device: str) -> tuple[float, str]:
    """Emulated, the kernel is only built, and the exit status is 3."""
    (folder / "problem.py").write_text(DOUBLING)
    (folder / "kernel.py").write_text(IN_CUDA)
    return command(checkout, folder, "verify", "kernel.py", "--problem", "problem.py", "--device", device)


def reward(checkout: Path, folder: Path, device: str) -> tuple[float, str]:
    done = run(checkout, folder, "-c", REWARD, device)[1]
    if done.returncode:
        sys.exit(done.stderr)
    seconds, _, outcome = done.stdout.strip().partition(" ")
    return float(seconds), outcome


def audit(checkout: Path, folder: Path, device: str, kernels: str, problems: str) -> tuple[float, str]:
    paths = (Path(kernels).resolve(), "--problems", Path(problems).resolve())
    seconds, _ = command(checkout, folder, "audit", *paths, "--device", device, "--out", "audit")
    rows = map(json.loads, (folder / "audit/rows.jsonl").read_text().splitlines())
    return seconds, str(dict(Counter(row["report"]["verdict"] if row.get("report") else "error" for row in rows)))


CASES = {case.__name__: case for case in (second_verify, reward, cuda, loop)}

if __name__ == "__main__":
    other, device = Path(sys.argv[1]).resolve(), sys.argv[2] if sys.argv[2:] else "auto"
    for word in sys.argv[3:] or CASES:
        name, _, paths = word.partition("=")
        case, results = {**CASES, "audit": audit}[name], []
        for checkout in (other, HERE):
            with tempfile.TemporaryDirectory() as folder:
                results.append(case(checkout, Path(folder), device, *filter(None, paths.split(","))))
        (before, was), (after, now) = results
        print(f"{name}: {before:.1f} s ({was}), and here {after:.1f} s ({now}): {before / after:.2f} times", flush=True)
