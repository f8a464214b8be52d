"""What the worker needs from each kernel language."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kgen_guard.sandbox.protocol import MAX_HANDED, MAX_HANDED_ELEMENTS, Failure, Launch, Resources, Run
from kgen_guard.worker.failures import our_own_code

Mode = Literal["run", "suppress", "compile", "prepare"]
"""What happens to a launch: it is made, skipped, kept for `measure`, or compiled in the background."""
Explain = Callable[[BaseException], Failure]


class LaunchLog:
    """What one call launched, in all languages together."""

    def __init__(self) -> None:
        self.launches: dict[str, Launch] = {}
        self.graph_replays = 0
        """How often a `torch.cuda.CUDAGraph` was replayed. It may hold kernels of any language."""
        self.ran_unsuppressed = False
        self.is_generated = False
        """Whether a kernel came from a compiler other than Triton's own `jit` or nvcc."""
        self.from_cupy = False
        self.swallowed: Exception | None = None
        self.handed: deque[torch.Tensor] = deque(maxlen=8 * MAX_HANDED)
        self.tf32: str | None = None

    def count(self, name: str, own: bool = True, launches: int = 1, configs: int = 1) -> None:
        launch = self.launches.setdefault(name, Launch(kernel=name, own=own, count=0))
        launch.count += launches
        launch.own &= own
        launch.configs = max(launch.configs, configs)

    def keep_arguments(self, arguments: Iterable[Any]) -> None:
        """Copy the tensors that a suppressed kernel would have read."""
        with our_own_code(), torch._C.DisableTorchFunction(), _disable_current_modes():
            tensors = (x for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point())
            self.handed.extend(x.detach().clone() for x in tensors if x.numel() <= MAX_HANDED_ELEMENTS)


class LaunchBackend(Protocol):
    """Counts, suppresses and measures one language's launches. Creating one hooks them for the worker's life."""

    def begin(self, mode: Mode, run: Run, log: LaunchLog) -> None:
        """Treat launches as `mode` says from now on, and note them in `log`."""

    def finish(self) -> None:
        """Bring the log up to date. Called once, after the candidate has returned."""

    def measure(self, dry_run: Callable[[], None], explain: Explain) -> list[Resources]:
        """Return what each kernel needs of the chip. `dry_run` calls the candidate, or raises CandidateFailed."""
