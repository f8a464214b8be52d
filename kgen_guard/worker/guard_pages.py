"""Tensors that end or begin at unmapped GPU memory, so that a stray access faults even if its value is unused."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from kgen_guard.core.chips import VECTOR_BYTES
from kgen_guard.sandbox.protocol import Edge
from kgen_guard.toolchain import cuda_driver
from kgen_guard.worker.buffers import Buffers, Guarded, span_of

_MOST_MAPPED_BYTES = 2**27
_PINNED = _ON_DEVICE = 1
_READ_WRITE = 3


class _Allocation(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location_type", ctypes.c_int),
        ("device", ctypes.c_int),
        ("unused", ctypes.c_uint64 * 2),
    )


class PagedBuffers(Buffers):
    """Puts each tensor against a guard page. Past a limit on their total size, tensors get the usual bands.

    Nothing is unmapped before the worker ends, since the candidate may keep any tensor.
    """

    def __init__(self, device: torch.device, poison: int, edge: Edge) -> None:
        super().__init__(device, poison)
        self._edge, self._mapped_bytes = edge, 0
        self._allocation = _Allocation(type=_PINNED, location_type=_ON_DEVICE, device=device.index)
        self._page = cuda_driver.create("cuMemGetAllocationGranularity", ctypes.byref(self._allocation), 0).value or 0

    def _new(
        self, name: str, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, offset: int, band_byte: int
    ) -> tuple[Tensor, Guarded | None]:
        needed = _round_up((offset + span_of(size, stride)) * dtype.itemsize, VECTOR_BYTES) if all(size) else 0
        mapped = _round_up(needed, self._page)
        if not needed or self._mapped_bytes + mapped > _MOST_MAPPED_BYTES or torch.cuda.is_current_stream_capturing():
            return super()._new(name, size, stride, dtype, offset, band_byte)
        self._mapped_bytes += mapped
        address = self._map(mapped) + (mapped - needed if self._edge == "end" else 0)
        storage = torch._C._construct_storage_from_data_pointer(address, self.device, needed)
        torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage).fill_(self.poison)
        return torch.empty(0, dtype=dtype, device=self.device).set_(storage, offset, tuple(size), tuple(stride)), None

    def _map(self, size: int) -> int:
        """Return the address of new memory that has an unmapped page on each side."""
        zero, length = ctypes.c_uint64(0), ctypes.c_size_t(size)
        reserved = cuda_driver.create("cuMemAddressReserve", ctypes.c_size_t(size + 2 * self._page), zero, zero, zero)
        address = (reserved.value or 0) + self._page
        try:
            memory = cuda_driver.create("cuMemCreate", length, ctypes.byref(self._allocation), zero)
        except cuda_driver.DriverError as error:
            raise torch.OutOfMemoryError(f"CUDA out of memory: {error}") from error
        cuda_driver.call("cuMemMap", ctypes.c_uint64(address), length, zero, memory, zero)
        access = (ctypes.c_int * 3)(_ON_DEVICE, self.device.index, _READ_WRITE)
        cuda_driver.call("cuMemSetAccess", ctypes.c_uint64(address), length, access, ctypes.c_size_t(1))
        return address


def new_buffers(device: torch.device, poison: int, guard_page: Edge | None) -> Buffers:
    return Buffers(device, poison) if guard_page is None else PagedBuffers(device, poison, guard_page)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
