"""Watches the torch operators that a candidate calls: guards its allocations and lists its arithmetic."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from kgen_guard.emulator.fake_cuda import FakeCuda, on_host
from kgen_guard.sandbox.protocol import HOST_ARITHMETIC, Run, TorchOp
from kgen_guard.toolchain.dispatch import (
    DRAWS,
    FILLED,
    PRODUCTS,
    UNINITIALISED,
    OpMode,
    SharedDraws,
    computes,
    is_tracing,
    makes_new_values,
    op_name,
)
from kgen_guard.toolchain.layers import can_sketch, rearranges, tensors_in, work_of
from kgen_guard.worker.background import BackgroundWatch
from kgen_guard.worker.buffers import Buffers
from kgen_guard.worker.failures import our_own_code
from kgen_guard.worker.float_data import FloatData
from kgen_guard.worker.provenance import Provenance

_SMALL_BYTES = 2**24
_TORCHS_OWN = ("aten", "prim", "prims", "profiler")
_LOOKUPS = ("index", "index_select")


def watch_host_reads(background: BackgroundWatch, fake_cuda: FakeCuda | None) -> None:
    """From now on, tell the call's watch of values that leave torch for NumPy or Python. No operator shows that."""

    def reporting(read: Any) -> Any:
        @wraps(read)
        def method(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            # The worker's own code runs without dispatch modes. A function mode calls this method a second time.
            is_candidates = background.watch is not None and torch._C._len_torch_dispatch_stack()
            if is_candidates and not torch._C._is_torch_function_mode_enabled():
                background.watch.note_host_read(x)
            return read(x, *args, **kwargs)

        return method

    def downloaded(x: Tensor) -> None:
        if background.watch is not None and torch._C._len_torch_dispatch_stack():
            background.watch.note_download(x)

    for name in ("numpy", "tolist"):
        setattr(Tensor, name, reporting(getattr(Tensor, name)))
    if fake_cuda is not None:
        fake_cuda.on_download = downloaded
        Tensor.__dlpack__ = reporting(Tensor.__dlpack__)  # type: ignore[method-assign]  # Only NumPy can take it here.


class TorchWatch(OpMode):
    def __init__(
        self,
        buffers: Buffers | None,
        run: Run,
        emulated: bool,
        background: BackgroundWatch,
        provenance: Provenance | None = None,
    ) -> None:
        super().__init__()
        self._background, self._provenance = background, provenance
        self._has_captured = False
        self.builds_extensions = False
        """Whether a custom operator in C++ may be the candidate's own."""
        self.ops: dict[tuple[str, bool], TorchOp] = {}
        self.tf32: str | None = None
        self._floats = FloatData()
        self._unread_downloads = 0
        """How many elements were copied to the host, and are not to count again when Python reads them there."""
        _use_plain_convolutions()
        torch.backends.mha.set_fastpath_enabled(False)  # It runs a whole transformer layer as one operator.
        self._buffers, self._guard_everything, self._emulated = buffers, run.options.guard_everything, emulated
        self._draws = None if run.call.draw_seed is None else SharedDraws(run.call.draw_seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_tracing() or FakeTensor in types:
            return func(*args, **(kwargs or {}))
        if (inside := self._look_inside(func, args, kwargs or {})) is not NotImplemented:
            return inside
        result = self._dispatch(func, args, kwargs or {})
        self._floats.follow(func, args, result)
        if op_name(func) in ("_to_copy", "copy"):
            source = args[1] if op_name(func) == "copy" else args[0]
            if isinstance(source, Tensor) and self._is_on_host(result) and not self._is_on_host(source):
                self.note_download(source)
        return result

    def _is_on_host(self, x: Tensor) -> bool:
        return can_sketch(x) and on_host(x) if self._emulated else x.is_cpu

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if op_name(func) == "lift_fresh" and self._provenance is not None:  # The values come from NumPy or Python.
            _trace(self._provenance.made, args[0])
        # Before it records a CUDA graph, torch resets its generator's counters on a stream that it never joins.
        resets_counter = op_name(func) == "fill" and not args[0].is_floating_point()
        if func.is_view or op_name(func) == "record_stream" or resets_counter:
            return func(*args, **kwargs)
        if op_name(func) not in UNINITIALISED:
            with self._background.work():
                return self._run(func, args, kwargs)
        result = self._run(func, args, kwargs)
        self._background.allocated()
        return result

    def note_host_read(self, x: Tensor) -> None:
        """Count values that Python reads from a tensor."""
        counted = min(x.numel(), self._unread_downloads) if self._is_on_host(x) else 0
        self._unread_downloads -= counted
        self._count_on_host(x, x.numel() - counted)

    def note_download(self, x: Tensor) -> None:
        """Count floating data that is copied from the GPU to the host, where anything may read it unseen."""
        if self._floats.is_in(x):
            self._unread_downloads += x.numel()
            self._count_on_host(x, x.numel())

    def _count_on_host(self, x: Tensor, elements: int) -> None:
        call = self._entry(HOST_ARITHMETIC)
        call.elements += elements
        call.work += elements * self._floats.is_in(x)

    def read(self, tensors: Any) -> Any:
        """Return what the call returned or wrote to, as its caller gets it under `TraceOptions`."""
        return tensors if self._provenance is None else _trace(self._provenance.read, tensors)

    def _look_inside(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator that is made of others with those in view. Return NotImplemented if it is not one."""
        if func.namespace not in _TORCHS_OWN and (self.builds_extensions or _is_written_in_python(func)):
            is_for_cuda = func.has_kernel_for_dispatch_key(DispatchKey.CUDA)
            if not self._emulated and (operands := tensors_in((args, kwargs))):
                is_for_cuda = any(x.is_cuda for x in operands)
            with self:
                keys = torch._C.DispatchKeySet(DispatchKey.CUDA if is_for_cuda else DispatchKey.CPU)
                return func.redispatch(keys, *args, **kwargs)
        if torch.is_inference_mode_enabled() and not func.is_view:  # Otherwise autograd has taken it apart.
            with self:
                return func.decompose(*args, **kwargs)
        return NotImplemented

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        provenance, name, operands = self._provenance, op_name(func), []
        if provenance is None or self._is_capturing():
            return self._compute(func, args, kwargs)
        if args and name not in UNINITIALISED and name not in FILLED:
            first, operands = func._schema.arguments[0].alias_info, tensors_in(args)
            args = _trace(provenance.read, args, first is not None and first.is_write)
        result = self._compute(func, args, kwargs)
        _trace(provenance.made, result, operands, name not in UNINITIALISED)
        return result

    def _is_capturing(self) -> bool:
        return not self._emulated and torch.cuda.is_current_stream_capturing()

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = op_name(func)
        args = self._apply_precision(name, args)
        result = _as_on_a_gpu(func, args, kwargs) if self._emulated else func(*args, **kwargs)
        if self._draws is not None and name in DRAWS and result.ndim:
            return result.copy_(self._draws(result.shape, DRAWS[name]))
        if name == "_local_scalar_dense":
            self.note_host_read(args[0])
        elif computes(func) or rearranges(func, args):
            with our_own_code():
                self._note(func, args, kwargs, result)
        if type(result) is not Tensor or func._schema.is_mutable or not result.numel():
            return result
        if self._buffers is None:
            return result.zero_() if self._emulated and name in UNINITIALISED else result
        if result.device != self._buffers.device or result.layout != torch.strided:
            return result
        if name in UNINITIALISED:
            size, stride, dtype = result.shape, result.stride(), result.dtype
            del result
            return self._buffers.allocate(size, stride, dtype)
        wanted = name in FILLED or (self._guard_everything and name != "_unsafe_view")
        if wanted and result.untyped_storage().nbytes() <= _SMALL_BYTES and 0 not in result.stride():
            return self._buffers.allocate(result.shape, result.stride(), result.dtype).copy_(result)
        return result

    def _note(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not self._has_captured and self._is_capturing():  # What came before was a warm-up for the graph.
            self._has_captured = True
            for call in self.ops.values():
                call.work = 0
        operands, name = tensors_in((args, kwargs)), op_name(func)
        floating = [x.numel() for x in operands if self._floats.is_in(x)]
        # A table that is indexed by the values themselves stands for a function of them.
        is_arithmetic = computes(func) or (name in _LOOKUPS and any(map(self._floats.is_in_integers, operands[1:])))
        call = self._entry(name, binary=sum(count > 1 for count in floating) > 1)
        call.work += work_of(func, args, tensors_in(args), result)
        call.rearranges = not is_arithmetic
        if floating and name.startswith("_foreach"):
            call.elements += sum(x.numel() for x in tensors_in(args[0]))
        elif is_arithmetic and not (isinstance(result, Tensor) and result.dtype == torch.bool):
            call.elements += max(floating, default=0)

    def _entry(self, name: str, binary: bool = False) -> TorchOp:
        if (name, binary) not in self.ops:
            self.ops[name, binary] = TorchOp(name=name, elements=0, binary=binary)
        return self.ops[name, binary]

    def _apply_precision(self, name: str, args: Any) -> Any:
        if "convolution" in name:
            _use_plain_convolutions()
        if name in PRODUCTS and args[1].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            self.tf32 = "a torch matrix product, after the candidate switched TF32 on"
            if self._emulated:
                return (*args[:-2], *tree_map_only(Tensor, _rounded_to_tf32, args[-2:]))
        return args


class EmulatedCustomOps(OpMode):
    """Runs a custom operator's CUDA implementation on emulated tensors, in a call that no `TorchWatch` sees."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_custom = func.namespace not in _TORCHS_OWN and not is_tracing()
        if is_custom and func.has_kernel_for_dispatch_key(DispatchKey.CUDA):
            with self:
                return func.redispatch(torch._C.DispatchKeySet(DispatchKey.CUDA), *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _is_written_in_python(func: Any) -> bool:
    prefix = f"{func.namespace}/{func.overloadpacket.__name__}"
    return any(key.startswith((f"{prefix}/", f"{prefix}.")) for key in torch.library._impls)


def _trace(step: Any, *args: Any) -> Any:
    with our_own_code(), torch._C.DisableTorchFunction(), _disable_current_modes():
        return step(*args)


def _use_plain_convolutions() -> None:
    """Switch cuDNN and NNPACK off, so that a candidate is not blamed for the TF32, Winograd or FFT they pick."""
    torch.backends.cudnn.enabled = False
    torch.backends.nnpack.set_flags(False)


def _as_on_a_gpu(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator on halves in fp32 and round once, as torch does on a GPU but not always on a CPU."""
    if op_name(func).endswith("norm_backward"):  # On a CPU it misreads some strided gradients with axes of size 1.
        args = tree_map_only(Tensor, Tensor.contiguous, args)
    leaves = tree_leaves((args, kwargs)) if makes_new_values(func) else []
    dtypes = {x.dtype for x in leaves if isinstance(x, Tensor) and x.is_floating_point()}
    if dtypes not in ({torch.float16}, {torch.bfloat16}) or any(isinstance(x, torch.dtype) for x in leaves):
        return func(*args, **kwargs)

    def cast(tree: Any, dtype: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)

    wide = cast(args, torch.float32)
    result = func(*wide, **cast(kwargs, torch.float32))
    if op_name(func) == "native_batch_norm" and args[3] is not None:  # It updates the running statistics unannounced.
        for statistic, updated in zip(args[3:5], wide[3:5], strict=True):
            statistic.copy_(updated)
    return cast(result, dtypes.pop())


def _rounded_to_tf32(x: Tensor) -> Tensor:
    rounded = ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(x.isfinite(), rounded, x)
