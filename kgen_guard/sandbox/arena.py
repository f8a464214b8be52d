"""Shared memory that carries tensors between the verifier and one worker, as raw bytes."""

import ctypes
import fcntl
import io
import math
import mmap
import os
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kgen_guard.sandbox.protocol import TensorRef

CAPACITY = 2**37
"""Address space only. Pages exist once they are written."""
_ALIGNMENT = 64
# Linux's own numbers: conda builds Python against headers too old for `os.memfd_create` and the seals.
_CLOEXEC_AND_SEALABLE, _ADD_SEALS, _SEAL_SIZE_AND_SEALS = 0b11, 1033, 0b111
_NAMES = """float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int32 int16 int8 uint32 uint16 uint8 bool
complex64 complex128 float8_e4m3fnuz float8_e5m2fnuz"""
DTYPES: dict[str, torch.dtype] = {f"torch.{name}": getattr(torch, name) for name in _NAMES.split()}


def create() -> int:
    """Return a new arena's file descriptor. It is sealed, so that a worker cannot shrink it while we read."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kgen-guard-arena", _CLOEXEC_AND_SEALABLE)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, CAPACITY)
    fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SIZE_AND_SEALS)
    return descriptor


class Arena:
    """Each message starts again at offset 0, so a reader copies what it wants to keep."""

    def __init__(self, descriptor: int) -> None:
        self._map = mmap.mmap(descriptor, CAPACITY)
        self.window: Tensor | None = None
        """Bytes on the GPU that both sides see. Tensors that are on that device go there while they fit."""
        self.used = self._window_used = 0

    def rewind(self) -> None:
        self.used = self._window_used = 0

    def put(self, tensor: Tensor) -> TensorRef:
        size, window = _padded_size(tensor), self.window
        on_gpu = window is not None and tensor.device == window.device and self._window_used + size <= len(window)
        offset = self._window_used if on_gpu else self.used
        ref = TensorRef(dtype=str(tensor.dtype), shape=list(tensor.shape), offset=offset, on_gpu=on_gpu)
        self.view(ref).copy_(tensor.detach())
        if on_gpu:
            self._window_used += size
        else:
            self.used += size
        return ref

    def view(self, ref: TensorRef) -> Tensor:
        """Return the tensor that `ref` points to, without copying. Raise ValueError if `ref` is not valid."""
        dtype, count = DTYPES.get(ref.dtype), math.prod(ref.shape)
        room = CAPACITY
        if ref.on_gpu:
            room = -1 if self.window is None else len(self.window)
        if dtype is None or ref.offset is None or ref.offset % _ALIGNMENT or ref.offset + count * dtype.itemsize > room:
            raise ValueError(f"a tensor of dtype {ref.dtype} and shape {ref.shape} cannot be transferred")
        if not count:
            return torch.empty(ref.shape, dtype=dtype)
        if ref.on_gpu and self.window is not None:
            return self.window[ref.offset : ref.offset + count * dtype.itemsize].view(dtype).view(ref.shape)
        return torch.frombuffer(self._map, dtype=dtype, count=count, offset=ref.offset).view(ref.shape)

    def pack(self, request: object) -> bytes:
        """Pickle a request, with its tensors placed in the arena."""
        arena, stream = self, io.BytesIO()

        class Packer(pickle.Pickler):
            def persistent_id(self, value: object) -> dict[str, Any] | None:
                return arena.put(value).model_dump() if isinstance(value, Tensor) else None

        self.rewind()
        Packer(stream).dump(request)
        return stream.getvalue()

    def unpack(self, payload: bytes) -> Any:
        """Unpickle a request. Only the worker calls this: the verifier never unpickles."""
        arena = self

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, ref: dict[str, Any]) -> Tensor:
                return arena.view(TensorRef(**ref))

        self.rewind()
        return Unpacker(io.BytesIO(payload)).load()


def _padded_size(tensor: Tensor) -> int:
    return math.ceil(tensor.numel() * tensor.element_size() / _ALIGNMENT) * _ALIGNMENT


def window_size(tensors: Iterable[Tensor]) -> int:
    """Return the size of a window that holds these tensors."""
    return sum(map(_padded_size, tensors))
