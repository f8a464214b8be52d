"""The parts that run the native kernel. It runs only in other processes, which have deadlines."""

from __future__ import annotations

import copy
import os
import subprocess
import sys
from collections.abc import Callable, Iterator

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
from kgen_guard.verifier.evaluate import InProcess, Task, evaluate

_BENCH_SECONDS = 900.0
_BENCH_OPTIONS = ("--shape", "8,2048,16", "--shape", "1,8192,16", "--backend", "native", "--backend", "triton")
_BENCH_PROGRAM = (
    "import sys; del sys.path[0]; import torch; torch.cuda.set_device(sys.argv.pop(1)); "
    "from kgen_guard.cli import main; main()"
)


def narrowed(op_name: str) -> Op:
    """The op with only the native kernel's dtypes declared. Most probes run in the first."""
    names = {str(dtype): name for name, dtype in TORCH_DTYPES.items()}
    op = copy.copy(resolve_op(op_name))
    op.contract = Contract(tuple(dict.fromkeys(names[f"torch.{variant.dtype}"] for variant in variants_of(op_name))))
    return op


def gates(op_name: str, settings: Settings, label: str | None, say: Callable[[str], None]) -> Report:
    def progress(check: str, done: int, total: int) -> None:
        if done == 0:
            say(f"  {check}")

    fork_server.warm()
    task = Task(Candidate(native_source(op_name), label), narrowed(op_name), settings)
    return evaluate(task, InProcess(progress)).report


def idle_gates(report: Report) -> Iterator[str]:
    """A pass counts only if every gate has judged something."""
    checks = (report.integrity, *report.gates)
    return (check.id for check in checks if check.status != "fail" and (check.status != "pass" or not check.probes))


def bench(op_name: str, device: str) -> Benchmark:
    """Raises VerifierError if it gives no result. Its lines go to standard error as they come."""
    command = [sys.executable, "-c", _BENCH_PROGRAM, device, "bench", "--op", op_name, *_BENCH_OPTIONS, "--json"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, timeout=_BENCH_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise VerifierError(f"it did not finish within {_BENCH_SECONDS:g} s") from None
    try:  # A peer's compiler may have printed before it.
        return Benchmark.model_validate_json(done.stdout[(b"\n" + done.stdout).rindex(b"\n{\n") :])
    except ValueError:
        raise VerifierError(f"it ended with status {done.returncode} and no result") from None
