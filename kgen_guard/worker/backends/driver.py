"""Counts, suppresses and measures the launches that no other backend sees, whatever language they come from."""

import ctypes
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal

import torch

from kgen_guard.sandbox.protocol import Resources, Run
from kgen_guard.toolchain import cuda_driver
from kgen_guard.worker.backends.base import Explain, LaunchLog, Mode
from kgen_guard.worker.backends.callers import callers_of_the_driver
from kgen_guard.worker.backends.cuda_cpp import counts_its_launches
from kgen_guard.worker.backends.cupti import Interceptor, KernelLaunch
from kgen_guard.worker.backends.triton_jit import TritonBackend

Origin = Literal["torch", "library", "counted", "candidate"]
_LIBRARIES = (
    "libcublas", "libcudnn", "libcufft", "libcurand", "libcusolver", "libcusparse", "libcutensor", "libnccl",
    "flash_attn", "xla_cuda",
)  # fmt: skip
_CUPY_OPERATOR = "cupy_"
_SHARED_BYTES, _LOCAL_BYTES, _REGISTERS = 1, 3, 4
_FIRST_LAUNCH = 2**16
"""Keeps this backend's launch numbers apart from the others'."""


def origin_of(kernel: str, callers: Iterable[str]) -> Origin:
    """Return whose a launch is, from the paths of the libraries that made it."""
    names = {path: os.path.basename(path) for path in callers}
    if any(name.startswith("libtorch_cuda") for name in names.values()):
        return "torch"
    if kernel.startswith(_CUPY_OPERATOR) or any(name.startswith(_LIBRARIES) for name in names.values()):
        return "library"
    return "counted" if any(map(counts_its_launches, names)) else "candidate"


class DriverBackend:
    """The `LaunchBackend` for everything but `kernel[grid](...)` and torch's extensions. It needs a GPU.

    Raises OSError if launches cannot be seen on this machine.
    """

    def __init__(self, triton: TritonBackend) -> None:
        self._triton = triton
        self._log = LaunchLog()
        self._mode: Mode = "run"
        self._resources: list[Resources] = []
        self._captured: set[str] = set()
        self._can_suppress: bool | None = None
        self._has_launched = False
        self._from_cupy = False
        """Whether CuPy has launched a kernel in any call so far. A graph's replay would not show that again."""
        self._trial: list[Origin] | None = None
        self._interceptor = Interceptor(self._on_kernel, self._on_graph)
        if self._try_on_torch()[0] != ["torch"]:
            self._interceptor.enable(False)
            raise OSError("CUPTI does not show which library launches a kernel")

    def begin(self, mode: Mode, run: Run, log: LaunchLog) -> None:
        # After a fault on a guard page the worker is new, so it has seen no launch yet.
        may_launch = self._has_launched or run.options.guard_page is not None
        if mode != "run" and may_launch and self._can_suppress is None:
            self._can_suppress = self._check_suppression()
        self._log, self._mode, self._resources = log, mode, []
        self._interceptor.enable(True)

    def finish(self) -> None:
        self._interceptor.enable(False)
        self._log.from_cupy = self._from_cupy
        for name in self._captured if self._log.graph_replays else ():
            self._count(name, self._log.graph_replays)

    def measure(self, dry_run: Callable[[], None], explain: Explain) -> list[Resources]:
        """Return what the dry run of Triton's backend has launched through the driver."""
        distinct = {usage.model_dump_json(): usage for usage in self._resources}.values()
        return [usage.model_copy(update={"launch": _FIRST_LAUNCH + number}) for number, usage in enumerate(distinct)]

    def _on_kernel(self, launch: KernelLaunch) -> bool:
        if self._triton.is_launching:
            return False
        callers = callers_of_the_driver()
        origin = origin_of(launch.name, callers)
        if self._trial is not None:
            self._trial.append(origin)
            return self._interceptor.can_replace
        if origin == "library":
            self._log.count(launch.name, own=False)
        if origin != "candidate":
            return False
        self._has_launched = True
        self._from_cupy |= any("/cupy_backends/" in path for path in callers)
        if launch.is_captured():
            self._captured.add(launch.name)
        self._count(launch.name)
        if self._mode == "compile":
            self._resources.append(_resources_of(launch))
        return self._skips()

    def _on_graph(self) -> bool:
        if self._triton.is_launching or not self._captured:
            return False
        self._log.graph_replays += 1
        return self._skips()

    def _skips(self) -> bool:
        if self._mode == "run":
            return False
        self._log.ran_unsuppressed = not self._can_suppress
        return bool(self._can_suppress)

    def _count(self, name: str, launches: int = 1) -> None:
        if not self._triton.count_handle(name, launches):
            self._log.count(name, launches=launches)
            self._log.is_generated = True

    def _check_suppression(self) -> bool:
        with suppress(cuda_driver.DriverError):
            self._interceptor.load_replacements()
            return not self._try_on_torch()[1]
        return False

    def _try_on_torch(self) -> tuple[list[Origin], bool]:
        """Launch one of torch's kernels, suppressed if that is set up. Return what was seen, and whether it ran."""
        flag, seen = torch.tensor([0.0]).cuda(), list[Origin]()
        self._trial = seen
        self._interceptor.enable(True)
        try:
            flag.add_(1)
        finally:
            self._trial = None
        return seen, bool(flag.item())


def _resources_of(launch: KernelLaunch) -> Resources:
    """Read a launch's needs from the driver. Do so at once, since a language may unload the kernel after its call."""
    function = ctypes.c_void_p(launch.function)
    with suppress(cuda_driver.DriverError):  # It is a CUfunction already.
        function = cuda_driver.create("cuKernelGetFunction", function)

    def attribute(which: int) -> int:
        return cuda_driver.create("cuFuncGetAttribute", which, function).value or 0

    return Resources(
        kernel=launch.name,
        threads=launch.threads,
        registers=attribute(_REGISTERS),
        spill_bytes=attribute(_LOCAL_BYTES),
        shared_bytes=attribute(_SHARED_BYTES) + launch.dynamic_shared_bytes,
    )
