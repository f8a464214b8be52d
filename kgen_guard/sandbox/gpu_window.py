"""GPU memory that the verifier lends to a worker for one request, so that large tensors never cross to the host."""

from __future__ import annotations

import ctypes
from contextlib import suppress

import torch

from kgen_guard.toolchain import cuda_driver

_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    """CUipcMemHandle."""

    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


class GpuWindow:
    """An allocation of its own, outside torch's pool, so that no expected value lies in it."""

    def __init__(self, device: torch.device, size: int, handle: bytes | None = None) -> None:
        """Allocate a window or, given its `handle`, open the verifier's. Raise DriverError if that fails."""
        self.device, self.size, self._is_borrowed = device, size, handle is not None
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # It also gives this thread the device's context.
            if handle is None:
                self._address = cuda_driver.create("cuMemAlloc_v2", ctypes.c_size_t(size))
            else:
                theirs = _Handle.from_buffer_copy(handle)
                self._address = cuda_driver.create("cuIpcOpenMemHandle_v2", theirs, _LAZY_PEER_ACCESS)
        storage = torch._C._construct_storage_from_data_pointer(self._address.value or 0, device, size)
        self.data = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
        if handle is None:
            self.data.zero_()  # The driver may hand back what this process has freed.

    def handle(self) -> bytes:
        """Return what a worker needs to open the window, once all that was copied into it has arrived."""
        with torch.cuda.device(self.device):
            torch.cuda.synchronize()
            cuda_driver.call("cuIpcGetMemHandle", ctypes.byref(handle := _Handle()), self._address)
        return bytes(handle)

    def close(self) -> None:
        """Wait for every copy into or out of the window, and give it up. After a fault on the GPU, do nothing."""
        with suppress(RuntimeError), torch.cuda.device(self.device):
            torch.cuda.synchronize()
            cuda_driver.call("cuIpcCloseMemHandle" if self._is_borrowed else "cuMemFree_v2", self._address)
