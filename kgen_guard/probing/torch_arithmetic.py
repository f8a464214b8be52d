"""Decides which of a call's torch operators do work that an op's kernel must do itself."""

from collections import defaultdict

from kgen_guard.ops.base import Op
from kgen_guard.probing.evidence import ProbeRun
from kgen_guard.probing.reference_layers import layers_of
from kgen_guard.sandbox.protocol import HOST_ARITHMETIC, TorchOp
from kgen_guard.toolchain.dispatch import PRODUCTS

_GLUE = frozenset({"add", "sub", "rsub", "neg", "sum"})
_SCALING = frozenset({"mul", "div"})
_WHOLE_ALGORITHMS = ("softmax", "attention", "convolution", "linalg", "triangular_solve", "logsumexp", "mv", "dot")
_FEW_ELEMENTS, _LONG_AXIS = 64, 32


class TorchArithmetic:
    """torch may add, scale by a constant, and prepare operands that are under a quarter of the largest input.

    Where an axis is short, a small operand such as a weight is as large as any. So the operators that a candidate
    uses for small operands at the op's aligned sizes are remembered, and are allowed there too.
    """

    def __init__(self, op: Op) -> None:
        self._op = op
        self._preparing: defaultdict[object, set[str]] = defaultdict(set)
        """By dtype and variant."""
        self._is_all_glue: bool | None = None

    def too_heavy(self, run: ProbeRun) -> list[str]:
        """Return the names of the operators that the call should not have left to torch."""
        op, probe, seen = self._op, run.probe, run.observation
        largest = largest_input(run)
        is_typical, key = probe.sizes in (op.aligned, op.nominal), (probe.dtype, probe.variant)
        calls = [call for call in seen.torch_ops if call.elements]
        if is_typical:
            self._preparing[key].update(call.name for call in calls if call.elements * 4 <= largest)
        has_short_axis = any(probe.sizes.get(axis, size) < min(size, _LONG_AXIS) for axis, size in op.aligned.items())

        def is_large(call: TorchOp) -> bool:
            if is_typical:
                return call.elements * 4 > largest
            if call.elements <= _FEW_ELEMENTS:
                return False
            if key in self._preparing and call.name not in self._preparing[key]:
                return call.elements * 4 > largest
            return not has_short_axis and call.elements >= largest

        def is_heavy(call: TorchOp) -> bool:
            if call.name == HOST_ARITHMETIC:
                return is_large(call)
            if is_glue(call):
                return is_large(call) and self._reference_is_all_glue(run)
            is_algorithm = call.name in PRODUCTS or any(word in call.name for word in _WHOLE_ALGORITHMS)
            return is_algorithm or not seen.launches or is_large(call)

        return sorted({call.name for call in calls if is_heavy(call)})

    def _reference_is_all_glue(self, run: ProbeRun) -> bool:
        """Return whether the op itself only adds, so that torch may not do that for it."""
        if self._is_all_glue is None:
            layers = layers_of(self._op, run.case)
            self._is_all_glue = all(layer.rearranges or layer.name in _GLUE for layer in layers)
        return self._is_all_glue


def largest_input(run: ProbeRun) -> int:
    """Return the elements of a call's largest input, which is a floating one if there is any."""
    return max((x.numel() for x in (run.case.floating or run.case.tensors).values()), default=0)


def is_glue(call: TorchOp) -> bool:
    """Return whether the operator only adds, or scales by a constant."""
    return call.name in _GLUE or (call.name in _SCALING and not call.binary)
