"""Intercepts every kernel and graph launch of this process at the CUDA driver, through CUPTI's callbacks."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_uint, c_void_p
from dataclasses import dataclass
from typing import Any

import torch

from kgen_guard.toolchain import cuda_driver

_DRIVER_API, _ON_ENTRY = 1, 0
_KERNEL_CALLS = (307, 442, 477, 478)
"""cuLaunchKernel and cuLaunchCooperativeKernel. Each call has a second form, for per-thread streams."""
_KERNEL_EX_CALLS = (652, 653)
_GRAPH_CALLS = (514, 515)
_MAX_DYNAMIC_SHARED_BYTES, _LARGE_CLUSTERS = 8, 14
_EMPTY_KERNEL = b".version 7.0\n.target sm_50\n.address_size 64\n.visible .entry kgen_guard_empty() { ret; }\n"
_CONFIG_FIELDS = (("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint), ("stream", c_void_p))


class _CallbackData(Structure):
    _fields_ = (
        ("site", c_int),
        ("function_name", c_char_p),
        ("parameters", c_void_p),
        ("return_value", c_void_p),
        ("symbol_name", c_char_p),
    )


class _Config(Structure):
    _fields_ = _CONFIG_FIELDS


class _KernelParameters(Structure):
    _fields_ = (("handle", c_void_p), *_CONFIG_FIELDS)


class _KernelExParameters(Structure):
    _fields_ = (("config", POINTER(_Config)), ("handle", c_void_p))


class _GraphParameters(Structure):
    _fields_ = (("handle", c_void_p), ("stream", c_void_p))


_Callback = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_uint, POINTER(_CallbackData))


@dataclass(frozen=True)
class KernelLaunch:
    name: str
    function: int
    """A CUfunction, or a CUkernel."""
    threads: int
    dynamic_shared_bytes: int
    stream: int | None

    def is_captured(self) -> bool:
        """Return whether the launch goes into a CUDA graph."""
        status = c_int()
        if self.stream:
            cuda_driver.call("cuStreamIsCapturing", c_void_p(self.stream), byref(status))
        return bool(status.value)


class Interceptor:
    """Asks two functions about each launch. If the answer is True, an empty kernel or graph is launched in its place.

    CUPTI declares a call's parameters const, so the user of this class must check that replacing them works.
    Raises OSError if CUPTI is missing, or has another subscriber, such as a profiler.
    """

    def __init__(self, skips_kernel: Callable[[KernelLaunch], bool], skips_graph: Callable[[], bool]) -> None:
        self._skips_kernel, self._skips_graph = skips_kernel, skips_graph
        self.can_replace = False
        self._cupti = ctypes.CDLL(f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}")  # torch has loaded it.
        self._callback, self._subscriber = _Callback(self._on_call), c_void_p()
        if status := self._cupti.cuptiSubscribe(byref(self._subscriber), self._callback, None):
            raise OSError(f"cuptiSubscribe failed with status {status}")

    def load_replacements(self) -> None:
        """Load the empty kernel and graph. It takes a compilation, which most candidates do not need."""
        self._empty_kernel = _load_empty_kernel()
        graph = cuda_driver.create("cuGraphCreate", 0)
        self._empty_graph = cuda_driver.create("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        self.can_replace = True

    def enable(self, on: bool) -> None:
        for call in (*_KERNEL_CALLS, *_KERNEL_EX_CALLS, *_GRAPH_CALLS):
            self._cupti.cuptiEnableCallback(int(on), self._subscriber, _DRIVER_API, call)

    def _on_call(self, _user_data: int, _domain: int, call: int, pointer: Any) -> None:
        data = pointer.contents
        if data.site != _ON_ENTRY:
            return
        if call in _GRAPH_CALLS:
            if self._skips_graph():
                _GraphParameters.from_address(data.parameters).handle = self._empty_graph
            return
        parameters: Any
        if call in _KERNEL_EX_CALLS:
            parameters = _KernelExParameters.from_address(data.parameters)
            config = parameters.config.contents
        else:
            parameters = config = _KernelParameters.from_address(data.parameters)
        x, y, z = config.block
        name = (data.symbol_name or b"an unnamed kernel").decode(errors="replace")
        if self._skips_kernel(KernelLaunch(name, parameters.handle, x * y * z, config.shared_bytes, config.stream)):
            parameters.handle = self._empty_kernel


def _load_empty_kernel() -> c_void_p:
    """Return a kernel that does nothing, and accepts any launch's shared memory and cluster."""
    module = cuda_driver.create("cuModuleLoadData", _EMPTY_KERNEL)
    kernel = cuda_driver.create("cuModuleGetFunction", module, b"kgen_guard_empty")
    gpu: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    cuda_driver.call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED_BYTES, gpu.shared_memory_per_block_optin)
    if gpu.major >= 9:
        cuda_driver.call("cuFuncSetAttribute", kernel, _LARGE_CLUSTERS, 1)
    return kernel
