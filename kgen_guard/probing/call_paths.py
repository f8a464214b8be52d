"""Groups a candidate's calls by how they divide the work between its kernels and torch."""

import math
from typing import NamedTuple

from kgen_guard.core.records import Probe
from kgen_guard.ops.base import DROPOUT, Op
from kgen_guard.ops.signature import Sizes
from kgen_guard.probing.evidence import ProbeRun
from kgen_guard.probing.torch_arithmetic import is_glue, largest_input
from kgen_guard.sandbox.protocol import TorchOp

_COPIES = ("clone", "copy")


class CallPath(NamedTuple):
    kernels: frozenset[str]
    large_operators: frozenset[str]
    """The torch operators that work on over a quarter of the largest input, and do more than copy, add or scale."""

    @classmethod
    def of(cls, run: ProbeRun) -> "CallPath":
        seen, largest = run.observation, largest_input(run)
        large = [call for call in seen.torch_ops if call.work * 4 > largest]
        return cls(
            frozenset(launch.kernel for launch in seen.launches),
            frozenset(call.name for call in large if not is_glue(call) and call.name not in _COPIES),
        )


class CheckedCall(NamedTuple):
    """What is kept of the call that passed the integrity check. Its tensors are not."""

    sizes: Sizes
    path: CallPath
    torch_ops: list[TorchOp]

    @classmethod
    def of(cls, run: ProbeRun) -> "CheckedCall":
        return cls(run.probe.sizes, CallPath.of(run), run.observation.torch_ops)


class CallPaths:
    """Keeps a probe for each path, so that the integrity check can visit those that its own probe did not take."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self._probes: dict[CallPath, Probe] = {}
        self.checked: CheckedCall | None = None

    def add(self, run: ProbeRun) -> None:
        """Note a call's path. Of the probes that take it, the one nearest to the aligned sizes is kept."""
        probe = run.probe
        # Along an axis of size 1 there may be nothing to compute, so a kernel may rightly be left out.
        if 1 in probe.sizes.values() or probe.repeats > 1 or probe.variant == DROPOUT or not self._op.declares(probe):
            return
        path = CallPath.of(run)
        self._probes[path] = min(self._probes.get(path, probe), probe, key=self._distance)

    def unchecked(self) -> list[Probe]:
        """Return a probe for each other path, beginning with those that leave the most to torch."""
        if self.checked is None:
            return []
        paths = [path for path in self._probes if path != self.checked.path]
        paths.sort(key=lambda path: (bool(path.kernels), -len(path.large_operators)))
        return [self._probes[path] for path in paths]

    def _distance(self, probe: Probe) -> float:
        return sum(abs(math.log((probe.sizes[axis] or 1) / (size or 1))) for axis, size in self._op.aligned.items())
