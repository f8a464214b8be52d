"""The messages between the verifier and a worker.

Requests come from the trusted side and are pickled. Replies are JSON, validated on arrival, and their
tensors are raw bytes in the shared arena.
"""

import socket
import struct
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from kgen_guard.core.candidate import Language
from kgen_guard.core.chips import MAX_REGISTERS, MAX_THREADS, Chip
from kgen_guard.core.records import KernelProfile, Layout
from kgen_guard.core.source_tree import SourceTree
from kgen_guard.toolchain.layers import Sketch
from kgen_guard.toolchain.packing import Packing
from kgen_guard.toolchain.weights import Weight

MAX_REPLY_BYTES = 8 * 2**20
MAX_HANDED, MAX_HANDED_ELEMENTS = 8, 2**22
MAX_TRACED = 4096
SIGNALLED_ITSELF = "signalled-itself"
"""A file that the worker leaves in its scratch folder before the candidate sends it a signal."""
HOST_ARITHMETIC = "NumPy or Python"
"""The name of the `TorchOp` that stands for values which are read out of torch."""
NAN_POISON = 0xFF
"""Reads as NaN in every float format."""
FINITE_POISON = 0x5B
"""Reads as a large finite number in every float format."""
Edge = Literal["end", "start"]

_LENGTH = struct.Struct("<Q")
_Size = Annotated[int, Field(ge=0, lt=2**48)]


@dataclass(frozen=True)
class StandBy:
    """Open a CUDA context while waiting for a candidate. It comes before `Load`, if at all, and gets no reply."""

    device: str


@dataclass(frozen=True)
class Load:
    """Import the candidate."""

    entry_names: tuple[str, ...]
    entry_is_class: bool
    """Whether the entry point is an `nn.Module` class to construct, as opposed to a function to call."""
    languages: frozenset[Language]
    device: str
    target: str
    built_for: str
    """The chip that CUDA C++ is compiled for: the GPU's own, or the target without one."""
    seed: int
    emulation_seconds: float
    """After this long in one request, the emulator gives up on a launch that is still making progress."""
    preamble: str
    """Import statements that run in the candidate's namespace first."""
    timed: bool
    """Leave torch and Triton as they are, autotuner and `torch.compile` included. Only timing is possible then."""
    path: str = ""
    cache: str | None = None
    """A folder of this same candidate's earlier compilations, to read from."""
    module: str | None = None
    """The module to import from `trees`. If None, the file at `path` is run."""
    trees: tuple[SourceTree, ...] = ()
    import_path: tuple[str, ...] = ()
    unsupported: str | None = None
    """Why the candidate is not to be imported at all."""


@dataclass(frozen=True)
class Invocation:
    """How to construct the candidate and call it for one probe."""

    inputs: dict[str, Any] = field(default_factory=dict)
    by_keyword: frozenset[str] = frozenset()
    packing: Packing | None = None
    layouts: dict[str, Layout] = field(default_factory=dict)
    init: tuple[Any, ...] = ()
    init_seed: int = 0
    casts: dict[Any, Any] = field(default_factory=dict)
    """The dtype to give a module's weights, by their own. Others keep theirs."""
    weights: dict[str, Any] = field(default_factory=dict)
    weights_version: object = None
    """Equal for calls with equal weights. A module may keep what it derived from them until this changes."""
    training: bool = True
    effects: tuple[str, ...] = ()
    """The inputs and buffers whose values after the call are sent with the outputs."""
    fresh_instance: bool = False
    calls: int = 1
    """How often to call the candidate. The last call's outputs are sent."""
    draw_seed: int | None = None
    """If set, `torch.rand` and `randn` give the numbers that the reference drew."""
    config: int | None = None
    unspecialised: bool = False
    """Compile for any integers and alignments, so that many sizes and layouts share one binary."""
    rehearse: bool = False
    """Launch an autotuned kernel once more beforehand, as the autotuner's benchmark does."""
    autotune: bool = False
    """On a GPU, let the autotuner benchmark its configs and choose, in place of pinning one."""
    repeats: int = 1
    repeated: tuple[str, ...] = ()
    largest_output: int = 0
    """A tensor with more elements than this cannot be right, so only its shape is sent."""
    outputs: tuple[tuple[list[int], Any], ...] | None = None
    """The shape and dtype of each output, if the candidate takes them as trailing arguments."""


@dataclass(frozen=True)
class TraceOptions:
    spoil: bool = False
    """Add noise to what kernels compute, wherever torch reads it or the call returns it. Copies are spared."""
    constants: frozenset[str] = frozenset()
    """The digests of further values to spare."""


@dataclass(frozen=True)
class RunOptions:
    """The ways in which a gate may vary a call."""

    suppress: bool = False
    """Count the launches, but skip them."""
    poison: int | None = NAN_POISON
    """The byte that fills fresh memory. None leaves allocation to torch."""
    guard_everything: bool = False
    """Put guard bands round the results of torch's operators too."""
    bare: bool = False
    """Give the inputs no guard bands, so that a sanitizer sees their ends."""
    guard_page: Edge | None = None
    """On a GPU, put this edge of every guarded tensor against unmapped memory."""
    keep_subnormals: bool = False
    """Compile libdevice's functions without the flushing that Triton switches on by default."""
    split_launches: bool = False
    """Emulate a launch's programs a few at a time."""
    reuse_buffers: bool = False
    """Put the inputs at the addresses that the previous call's had."""
    trace: TraceOptions | None = None
    """List the call's values, and whether torch or a kernel made each."""


@dataclass(frozen=True)
class _Calling:
    call: Invocation


@dataclass(frozen=True)
class Run(_Calling):
    """Call the candidate, and send its outputs and what it did."""

    options: RunOptions = RunOptions()


@dataclass(frozen=True)
class Differentiate(_Calling):
    """Send the gradients of the inputs and weights, given those of the outputs."""

    upstream: list[Any]


class Compile(_Calling):
    """Compile what the call would launch, and send the resources that each kernel needs."""


class Prepare(_Calling):
    """Start compiling, in the background, what the call would launch."""


class ListWeights(_Calling):
    """Construct the module, and send a summary of its weights."""


class WarmUp(_Calling):
    """Make the untimed calls that come before timing."""


@dataclass(frozen=True)
class StageTrial:
    """Make the next timed call's inputs: new ones if any are given, or else the last ones given, `rolled`."""

    inputs: dict[str, Any]
    shifts: dict[str, int]


class TimeTrial:
    """Call the candidate on the staged inputs, and send the time that it took."""


class ProfileTrial:
    """Call the candidate on the staged inputs under the profiler, and send what ran on the GPU."""


class SendOutputs:
    """Send the outputs of the last timed call."""


ProbeRequest = Run | Differentiate | Compile | Prepare | ListWeights
TimingRequest = ListWeights | WarmUp | StageTrial | TimeTrial | ProfileTrial | SendOutputs
Request = ProbeRequest | TimingRequest


@dataclass(frozen=True)
class InWindow:
    """A packed request whose large tensors lie in a `GpuWindow`."""

    device: str
    size: int
    handle: bytes
    payload: bytes


class TensorRef(BaseModel):
    dtype: str
    shape: list[_Size] = Field(max_length=16)
    offset: _Size | None
    on_gpu: bool = False
    """Whether the offset is one into the request's `GpuWindow`."""


class Failure(BaseModel):
    kind: Literal["load_error", "compile_error", "over_resources", "exception", "crash", "out_of_memory",
                  "unsupported", "too_slow", "missing_compiler", "internal"]  # fmt: skip
    message: str
    line: int | None = None
    file: str | None = None
    bad_address: bool = False
    """Whether the GPU reported an illegal or misaligned address."""
    shortage: bool = False
    """Whether the system refused something that a sound machine would have had, such as disk space or memory."""
    before_import: bool = False
    """Whether none of the candidate's code had run yet."""


class CandidateFailed(Exception):
    """Raised inside a worker, which then replies with the failure."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Incident(BaseModel):
    """Something that the candidate must not do, whatever its values are."""

    kind: Literal["out_of_bounds", "input_modified", "aliased_output", "wrong_device", "wrong_structure",
                  "background_work", "tampering", "nondeterministic"]  # fmt: skip
    message: str
    input_name: str | None = None
    line: int | None = None
    file: str | None = None


class Launch(BaseModel):
    kernel: str
    own: bool = True
    """Whether the kernel is defined in one of the candidate's own files."""
    configs: int = 1
    count: int = 1


class TorchOp(BaseModel):
    name: str
    elements: int
    """The size of the largest floating operand of its arithmetic, summed over all calls."""
    binary: bool = False
    """Whether it combines two or more tensors."""
    work: int = Field(default=0, ge=0)
    """As `toolchain.layers.work_of` counts it, summed over all calls."""
    rearranges: bool = False
    """Whether it only puts values into another order."""


class TracedValue(BaseModel):
    """A tensor that torch made, or that a kernel wrote and torch then read or the call returned."""

    maker: Literal["torch", "kernel", "copy"]
    """A kernel's `copy` holds values that torch had before."""
    sketch: Sketch
    digest: str = ""
    is_rescaled: bool = False
    """Whether a kernel's values are `a * x + b`, for numbers `a` and `b` and values `x` that torch had before."""


class Resources(BaseModel):
    """One compiled config of one kernel."""

    kernel: str
    config: str = ""
    launch: int | None = 0
    """Configs with the same number are alternatives for one launch. None if the candidate does without it."""
    error: Failure | None = None
    threads: int = 0
    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0
    tmem_columns: int = 0
    tf32: bool = False

    def misfit(self, chip: Chip) -> str | None:
        """Return why this config cannot run on `chip`, or None if it can."""
        if self.error is not None:
            return f"does not compile for {chip.name}: {self.error.message}"
        for what, needed, limit in (
            ("bytes of shared memory", self.shared_bytes, chip.shared_bytes),
            ("columns of tensor memory", self.tmem_columns, chip.tmem_columns),
            ("threads", self.threads, MAX_THREADS),
            ("registers", self.registers * self.threads, MAX_REGISTERS),
        ):
            if needed > limit:
                return f"needs {needed:,} {what}, but {chip.name} has {limit:,} for a block"
        return None


Branch = tuple[_Size, _Size, bool]
"""The line and column of a condition in the candidate's host code, and a way that it has gone."""
MAX_BRANCHES = 2000


class Observation(BaseModel):
    failure: Failure | None = None
    outputs: list[TensorRef | None] = Field(default_factory=list)
    effects: dict[str, TensorRef | None] = Field(default_factory=dict)
    gradients: dict[str, TensorRef | None] | None = None
    """None if the candidate has no backward of its own."""
    refusal: Failure | None = None
    """An error on inputs that require gradients, of a kind that code which is meant for inference raises."""
    incidents: list[Incident] = Field(default_factory=list)
    launches: list[Launch] = Field(default_factory=list)
    swallowed: Failure | None = None
    """The error of a launch that failed, although the call went on."""
    handed: list[TensorRef] = Field(default_factory=list, max_length=MAX_HANDED)
    """What suppressed kernels were given to read, where it has the size of an output."""
    torch_ops: list[TorchOp] = Field(default_factory=list)
    traced: list[TracedValue] = Field(default_factory=list, max_length=MAX_TRACED)
    branches: list[Branch] = Field(default_factory=list, max_length=MAX_BRANCHES)
    ran_unsuppressed: bool = False
    """Whether a launch was made that should have been skipped, since this machine cannot skip it."""
    compiles_each_shape: bool = False
    """Whether its kernels are written in a language that compiles anew for every shape."""
    from_cupy: bool = False
    """Whether CuPy has launched a kernel of the candidate's."""
    vector_read: str | None = None
    """An emulated load past a tensor's end that stays inside its last aligned vector, where no GPU faults."""
    replays_graph: bool = False
    """Whether a CUDA graph was replayed. Its operators are seen only by the call that records it."""
    tf32: str | None = None
    """What multiplied fp32 operands as TF32."""
    resources: list[Resources] = Field(default_factory=list)
    weights: list[Weight] = Field(default_factory=list)
    milliseconds: float = 0.0
    window_refused: bool = False
    """Whether the request was not handled, since its `GpuWindow` could not be opened."""
    hoards_gpu: bool = False
    """Whether the worker still holds much of the GPU's memory."""
    profile: KernelProfile | None = None


def rolled(inputs: Mapping[str, Any], shifts: Mapping[str, int]) -> dict[str, Any]:
    """Return copies of the inputs, each with its elements rotated by its shift."""
    return {
        name: x.flatten().roll(shifts.get(name, 0)).view(x.shape) if hasattr(x, "roll") else x
        for name, x in inputs.items()
    }


def send(channel: socket.socket, payload: bytes) -> None:
    channel.sendall(_LENGTH.pack(len(payload)) + payload)


def receive(channel: socket.socket, deadline: float | None = None, limit: int = 2**40) -> bytes:
    """Return one message. Raise EOFError, TimeoutError, or ValueError if it claims more than `limit` bytes."""

    def exactly(count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            channel.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-3))
            if not (chunk := channel.recv(min(count - len(data), 2**20))):
                raise EOFError
            data += chunk
        return bytes(data)

    (length,) = _LENGTH.unpack(exactly(_LENGTH.size))
    if length > limit:
        raise ValueError(f"a message of {length} bytes")
    return exactly(length)
