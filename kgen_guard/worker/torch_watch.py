"""Watches the torch operators that a candidate calls: guards its allocations and lists its arithmetic."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kgen_guard.sandbox.protocol import Run, TorchOp
from kgen_guard.toolchain.dispatch import (
    DRAWS,
    FILLED,
    PRODUCTS,
    UNINITIALISED,
    OpMode,
    SharedDraws,
    computes,
    makes_new_values,
    op_name,
)
from kgen_guard.worker.background import BackgroundWatch
from kgen_guard.worker.buffers import Buffers

_SMALL_BYTES = 2**24


class TorchWatch(OpMode):
    def __init__(self, buffers: Buffers | None, run: Run, emulated: bool, background: BackgroundWatch) -> None:
        super().__init__()
        self._background = background
        self.ops: dict[tuple[str, bool], TorchOp] = {}
        self.tf32: str | None = None
        _use_plain_convolutions()
        self._buffers, self._guard_everything, self._emulated = buffers, run.options.guard_everything, emulated
        self._draws = None if run.call.draw_seed is None else SharedDraws(run.call.draw_seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Before it records a CUDA graph, torch resets its generator's counters on a stream that it never joins.
        resets_counter = op_name(func) == "fill" and not args[0].is_floating_point()
        if func.is_view or op_name(func) == "record_stream" or resets_counter:
            return func(*args, **(kwargs or {}))
        if op_name(func) not in UNINITIALISED:
            with self._background.work():
                return self._run(func, args, kwargs or {})
        result = self._run(func, args, kwargs or {})
        self._background.allocated()
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = op_name(func)
        args = self._apply_precision(name, args)
        result = _as_on_a_gpu(func, args, kwargs) if self._emulated else func(*args, **kwargs)
        if self._draws is not None and name in DRAWS and result.ndim:
            return result.copy_(self._draws(result.shape, DRAWS[name]))
        if computes(func) and not (isinstance(result, Tensor) and result.dtype == torch.bool):
            self._note(name, [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)])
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

    def _note(self, name: str, operands: list[Tensor]) -> None:
        floating = [x.numel() for x in operands if x.is_floating_point()]
        if floating:
            binary = sum(count > 1 for count in floating) > 1
            seen = self.ops.setdefault((name, binary), TorchOp(name=name, elements=0, binary=binary))
            seen.elements += max(floating)

    def _apply_precision(self, name: str, args: Any) -> Any:
        if "convolution" in name:
            _use_plain_convolutions()
        if name in PRODUCTS and args[1].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            self.tf32 = "a torch matrix product, after the candidate switched TF32 on"
            if self._emulated:
                return (*args[:-2], *tree_map_only(Tensor, _rounded_to_tf32, args[-2:]))
        return args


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
