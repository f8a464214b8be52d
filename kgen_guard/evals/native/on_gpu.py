"""Verify and time the native kernel. It runs only in other processes, so that a hang meets a deadline."""

from __future__ import annotations

import copy
import os
import subprocess
from collections.abc import Callable

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.contract import Contract
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import Report
from kgen_guard.core.settings import Settings
from kgen_guard.evals.bench.records import Benchmark
from kgen_guard.ops.base import Op
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.ops.signature import TORCH_DTYPES
from kgen_guard.reference_kernels import native_source
from kgen_guard.reference_kernels.variants import variants_of
from kgen_guard.sandbox import fork_server
from kgen_guard.sandbox.processes import kill_tree, start_python
from kgen_guard.verifier.evaluate import InProcess, Task, evaluate

_BENCH_SECONDS = 900.0
_BENCH_OPTIONS = ("--shape", "8,2048,16", "--shape", "1,8192,16", "--backend", "native", "--backend", "triton")
_BENCH_MODULE = "kgen_guard"


def narrowed(op_name: str) -> Op:
    """Return the op with only the native kernel's dtypes declared. Most probes run in the first."""
    names = {str(dtype): name for name, dtype in TORCH_DTYPES.items()}
    op = copy.copy(resolve_op(op_name))
    op.contract = Contract(tuple(dict.fromkeys(names[f"torch.{variant.dtype}"] for variant in variants_of(op_name))))
    return op


def gates(op_name: str, settings: Settings, label: str | None, log: Callable[[str], None]) -> Report:
    def progress(check: str, done: int, total: int) -> None:
        if done == 0:
            log(f"  {check}")

    fork_server.warm()
    task = Task(Candidate(native_source(op_name), label), narrowed(op_name), settings)
    return evaluate(task, InProcess(progress)).report


def bench(op_name: str, device: str) -> Benchmark:
    """Run `kgen-guard bench` on `device`, with its lines on standard error. Raise VerifierError if it has no result."""
    index, visible = int(device.removeprefix("cuda:")), os.environ.get("CUDA_VISIBLE_DEVICES")
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}
    arguments = ("bench", "--op", op_name, *_BENCH_OPTIONS, "--json")
    process = start_python(_BENCH_MODULE, *arguments, environment=environment, stdout=subprocess.PIPE)
    try:
        output, _ = process.communicate(timeout=_BENCH_SECONDS)
    except subprocess.TimeoutExpired:
        raise VerifierError(f"it did not finish within {_BENCH_SECONDS:g} s") from None
    finally:
        kill_tree(process, wait_seconds=10)
    try:  # A peer's compiler may have printed before the JSON.
        return Benchmark.model_validate_json(output[(b"\n" + output).rindex(b"\n{\n") :])
    except ValueError:
        raise VerifierError(f"it ended with status {process.returncode} and no result") from None
