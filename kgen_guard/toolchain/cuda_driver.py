"""Calls into the CUDA driver, for what torch does not offer."""

import ctypes
from functools import cache


class DriverError(RuntimeError):
    pass


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    """Call a function of the driver. Raise DriverError unless it succeeds."""
    if status := getattr(_library(), name)(*arguments):
        raise DriverError(f"{name} failed with status {status}")


def create(name: str, *arguments: object) -> ctypes.c_void_p:
    """Call a function that writes a handle, an address or a size to its first argument, and return that."""
    result = ctypes.c_void_p()
    call(name, ctypes.byref(result), *arguments)
    return result


def version() -> int:
    """Return the newest CUDA that the driver supports, as 1000 * major + 10 * minor."""
    result = ctypes.c_int()
    call("cuDriverGetVersion", ctypes.byref(result))
    return result.value
