"""Lists the operators that an op's reference runs."""

from dataclasses import dataclass
from typing import Any

import torch

from kgen_guard.numerics.oracle import LARGE, Oracle
from kgen_guard.ops.base import Case, Op
from kgen_guard.toolchain.dispatch import OpMode, computes, op_name
from kgen_guard.toolchain.layers import Sketch, can_sketch, is_rescaled, rearranges, tensors_in, work_of

_NEARLY_LINEAR = 1e-3
_AVERAGES = ("mean", "avg_pool")


@dataclass(frozen=True)
class Layer:
    name: str
    work: int
    rearranges: bool
    sketch: Sketch | None = None
    """Of its result."""
    is_idle: bool = False
    """Whether it only reorders its operand's values, as a clamp that never bites does, or makes them all equal."""
    rescales: bool = False
    """Whether it gives `a * x + b` for an operand `x` and numbers `a` and `b`, or ends so, as a mean does."""


class _Recorder(OpMode):
    def __init__(self, sketched: bool) -> None:
        super().__init__()
        self._sketched = sketched
        self.layers: list[Layer] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        moves = rearranges(func, args)
        if not (moves or computes(func)):
            return func(*args, **(kwargs or {}))
        operands = tensors_in(args)
        given = [Sketch.of(x) for x in operands[:2] if can_sketch(x)] if self._sketched else []
        result = func(*args, **(kwargs or {}))
        made = next(filter(can_sketch, tensors_in(result)), None)
        sketch = Sketch.of(made) if self._sketched and made is not None else None
        is_flat = sketch is not None and sketch.is_constant and sketch.elements > 1
        is_idle = any(not x.is_constant and (is_flat or sketch == x) for x in given)
        name = op_name(func)
        averages = any(word in name for word in _AVERAGES)
        rescales = averages or (made is not None and is_rescaled(made, given, _NEARLY_LINEAR))
        self.layers.append(Layer(name, work_of(func, args, operands, result), moves, sketch, is_idle, rescales))
        return result


def layers_of(op: Op, case: Case, sketched: bool = False) -> list[Layer]:
    """Run the reference on a case, and return its layers in order. Raises VoidProbe if it fails."""
    if op.work(case.probe.sizes) <= LARGE:  # It is on the CPU, whose fused operators for fp32 hide their work.
        case = case.widened(torch.float64)
    with _Recorder(sketched) as recorder:
        Oracle.run(op.reference, case)
    layers: list[Layer] = recorder.layers
    return layers
