"""Times the gold GDN backward beside flash-linear-attention's (fla), on the current GPU."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
import triton
import triton.testing
from torch import Tensor

from kgen_guard.errors import UsageError
from kgen_guard.ops import gdn_math
from kgen_guard.records import Record
from kgen_guard.reference_kernels.gdn import MAX_HEAD_SIZE, gdn_backward
from kgen_guard.text import one_line

Shape = tuple[int, int, int]
Backward = Callable[[], Sequence[Tensor | None]]

GRADIENTS = ("dq", "dk", "dv", "dg", "dbeta")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_ACCURACY_LENGTH = 512
_HEAD_START_CYCLES = 20_000_000  # About 10 ms.
_GUARD_NOTE = (
    "fla refuses this backward on Hopper with this Triton, which miscompiles it at some sizes. "
    "That guard was lifted for this run: trust fla's time only if its error is small."
)


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    do: Tensor


class Timing(Record):
    """Median milliseconds for one backward at B, T, H. A ratio is gold's time over fla's.

    The plain figures include any wait for Python to launch the next kernel. The `device_` ones do not.
    """

    shape: Shape
    gold_ms: float
    fla_ms: float | None
    ratio: float | None
    device_gold_ms: float
    device_fla_ms: float | None
    device_ratio: float | None
    floor_ms: float


class Accuracy(Record):
    """Each gradient's relative L2 distance from the float64 oracle."""

    shape: Shape
    gold: dict[str, float]
    fla: dict[str, float] | None


class Benchmark(Record):
    schema_version: int = 1
    device: str
    versions: dict[str, str]
    dtype: str
    head_size: int
    copy_bytes_per_second: float
    timings: list[Timing]
    accuracy: Accuracy
    fla_guard_lifted: bool
    notes: list[str]


def run(
    shapes: Sequence[Shape],
    head_size: int = 128,
    dtype: str = "bf16",
    progress: Callable[[str], object] = lambda message: None,
) -> Benchmark:
    """Measure both backwards at each (B, T, H), with K = V = `head_size`."""
    if dtype not in _DTYPES:
        raise UsageError(f"the dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    if not 1 <= head_size <= MAX_HEAD_SIZE:
        raise UsageError(f"the head size must be from 1 to {MAX_HEAD_SIZE}, not {head_size}")
    if not shapes or min(map(min, shapes)) < 1:
        raise UsageError("give at least one shape, with B, T and H all positive")
    if not torch.cuda.is_available():
        raise UsageError("bench needs a CUDA GPU, and torch finds none")

    peer = Peer()
    bandwidth = _copy_bandwidth()
    timings = []
    for shape in shapes:
        progress(f"Compiling and timing B, T, H = {shape}. fla can take minutes to tune itself.")
        try:
            timings.append(_time(draw(shape, head_size, _DTYPES[dtype], "cuda"), peer, bandwidth))
        except torch.OutOfMemoryError:
            raise UsageError(f"B, T, H = {shape} does not fit in this GPU's free memory") from None

    # The same head count as a timed shape, so that fla is judged on the kernels that it was timed on.
    progress("Comparing with the float64 oracle.")
    small = (min(shapes[0][0], 2), min(shapes[0][1], _ACCURACY_LENGTH), shapes[0][2])
    inputs = draw(small, head_size, _DTYPES[dtype], "cuda")
    with peer.backward(inputs) as theirs:
        fla_errors = errors(theirs(), inputs) if theirs else None
    return Benchmark(
        device=torch.cuda.get_device_name(),
        versions={"torch": str(torch.__version__), "triton": triton.__version__, **peer.versions},
        dtype=dtype,
        head_size=head_size,
        copy_bytes_per_second=bandwidth,
        timings=timings,
        accuracy=Accuracy(shape=small, gold=errors(gdn_backward(*inputs), inputs), fla=fla_errors),
        fla_guard_lifted=_GUARD_NOTE in peer.notes,
        notes=peer.notes,
    )


def draw(shape: Shape, head_size: int, dtype: torch.dtype, device: str) -> Inputs:
    """Seeded inputs with a decay weak enough for the state to matter across chunks."""
    normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    q, k = (torch.nn.functional.normalize(normal(*shape, head_size), dim=-1).to(dtype) for _ in range(2))
    v, do = (normal(*shape, head_size).to(dtype) for _ in range(2))
    return Inputs(q, k, v, -0.05 * normal(shape).abs(), normal(shape).sigmoid().to(dtype), do)


def errors(gradients: Sequence[Tensor | None], inputs: Inputs) -> dict[str, float]:
    """Relative L2 distances from the oracle, or absolute ones where the true gradient is zero."""
    q, k, v, g, beta, do = (x.double() for x in inputs)
    distances = {}
    for name, got, want in zip(GRADIENTS, gradients, gdn_math.backward(q, k, v, g, beta, do), strict=False):
        assert got is not None and want is not None
        distances[name] = float((got - want).norm()) / (float(want.norm()) or 1.0)
    return distances


def least_traffic(inputs: Inputs) -> int:
    """Bytes moved if each input is read once and each gradient is written once."""
    return 2 * sum(x.nbytes for x in inputs) - inputs.do.nbytes


class Peer:
    """fla's backward, if it is installed and runs. `notes` says why not, and what it took."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.versions: dict[str, str] = {}
        self._forward: Callable[..., tuple[Tensor, object]] | None = None
        if find_spec("fla") is None:
            self._note("fla is not installed, so only gold was timed. To compare: pip install fla-core")
            return
        try:
            self._forward = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
            self.versions["fla"] = str(getattr(import_module("fla"), "__version__", "unknown"))
        except Exception as error:
            self._note(f"fla is installed but does not import: {one_line(str(error))}")

    @contextmanager
    def backward(self, inputs: Inputs) -> Iterator[Backward | None]:
        """A warmed-up call of the backward alone, through autograd. Any lifted guard is put back after."""
        with ExitStack() as cleanup:
            try:
                call = self._warm_up(inputs, cleanup)
            except Exception as error:
                self._note(f"fla failed at B, T, H = {tuple(inputs.g.shape)}: {one_line(str(error))}")
                call = None
            yield call

    def _warm_up(self, inputs: Inputs, cleanup: ExitStack) -> Backward | None:
        if self._forward is None:
            return None
        leaves = {name: getattr(inputs, name).detach().requires_grad_() for name in Inputs._fields[:5]}
        output, _ = self._forward(**leaves)
        call = partial(torch.autograd.grad, output, list(leaves.values()), inputs.do, retain_graph=True)
        try:
            call()
        except RuntimeError as error:
            if "Hopper" not in str(error):
                raise
            guarded, flag = import_module("fla.ops.common.chunk_o"), "TRITON_ABOVE_3_7_1"
            cleanup.callback(setattr, guarded, flag, getattr(guarded, flag))
            setattr(guarded, flag, True)
            self._note(_GUARD_NOTE)
            call()
        return call

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _time(inputs: Inputs, peer: Peer, bandwidth: float) -> Timing:
    ours = partial(gdn_backward, *inputs)
    gold_ms, device_gold_ms = _median_ms(ours), _device_ms(ours)
    with peer.backward(inputs) as theirs:
        fla_ms, device_fla_ms = (_median_ms(theirs), _device_ms(theirs)) if theirs else (None, None)
    batch, length, heads = inputs.g.shape
    return Timing(
        shape=(batch, length, heads),
        gold_ms=gold_ms,
        fla_ms=fla_ms,
        ratio=gold_ms / fla_ms if fla_ms else None,
        device_gold_ms=device_gold_ms,
        device_fla_ms=device_fla_ms,
        device_ratio=device_gold_ms / device_fla_ms if device_fla_ms else None,
        floor_ms=1e3 * least_traffic(inputs) / bandwidth,
    )


def _median_ms(call: Callable[[], object]) -> float:
    """Device events round each call, with the L2 cache cleared between calls."""
    return float(triton.testing.do_bench(call, warmup=50, rep=300, return_mode="median"))


def _device_ms(call: Callable[[], object]) -> float:
    """The same, but the GPU first spins for long enough that Python has queued all of the call's kernels."""
    cache = torch.empty(1 << 28, dtype=torch.int8, device="cuda")
    times = []
    for _ in range(25):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        cache.zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)))
    return statistics.median(times)


def _copy_bandwidth() -> float:
    """Bytes read plus bytes written a second, in a device-to-device copy too large for the cache."""
    source = torch.randn(1 << 27, device="cuda")
    return 2e3 * source.nbytes / _median_ms(partial(torch.empty_like(source).copy_, source))
