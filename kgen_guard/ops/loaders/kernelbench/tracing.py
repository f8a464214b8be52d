"""What a problem's forward pass does at given sizes, found without computing it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kgen_guard.ops.loaders.execution import Placement, seeded
from kgen_guard.ops.loaders.kernelbench.program import Program
from kgen_guard.toolchain.dispatch import PRODUCTS, OpMode, computes, op_name

Shape = tuple[int, ...]
_META, _CPU = torch.device("meta"), torch.device("cpu")
PRODUCTS_PER_ELEMENT = 64
_ELEMENTS_PER_OP = 32
_MAX_OPS = 1500
_SMALL = 2**20
_ALONG_ONE_DIM = ("_softmax", "_log_softmax", "_safe_softmax", "cumsum", "cumprod", "logcumsumexp")


@dataclass(frozen=True)
class Outline:
    """The shapes and the amount of work of a problem at some sizes."""

    inputs: tuple[Shape | None, ...]
    weights: dict[str, Shape]
    outputs: tuple[Shape, ...]
    model_globals: str
    constructor: str
    """The constructor's arguments."""
    lengths: tuple[int, ...]
    """For each arithmetic operator, how many terms it reduces into one value."""
    largest_tensor: int
    work: int


class _TooLong(BaseException):
    pass


class _Counter(OpMode):
    def __init__(self) -> None:
        super().__init__()
        self.lengths: list[int] = []
        self.largest = self.products = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given, made = ([x for x in tree_leaves(tree) if isinstance(x, Tensor)] for tree in (args, result))
        if made and not func.is_view:
            self.largest = max(self.largest, *(x.numel() for x in made))
        if computes(func) and given and made:
            name = op_name(func)
            self.lengths.append(reduced_length(name, args, given, made))
            if name in PRODUCTS or name == "convolution":
                self.products += self.lengths[-1] * made[0].numel()
            if len(self.lengths) > _MAX_OPS:
                raise _TooLong
        return result


def reduced_length(name: str, args: Any, given: list[Tensor], made: list[Tensor]) -> int:
    """Return how many terms one call of an operator reduces into each value."""
    if name in PRODUCTS:
        return given[-2].shape[-1]
    if name == "convolution":
        weight, transposed, groups = args[1], args[6], args[8]
        return int(weight.numel() // (weight.shape[1] * groups if transposed else weight.shape[0]))
    if name in _ALONG_ONE_DIM:
        return given[0].shape[args[1]] if given[0].ndim else 1
    if "attention" in name:
        return max(given[1].shape[-2:])
    return max(given[0].numel() // max(min((x.numel() for x in made if x.numel()), default=1), 1), 1)


def outline(program: Program, sizes: Mapping[str, int], needs_values: bool = False) -> Outline:
    """Trace the problem at these sizes, and raise whatever it raises.

    Tensors on the meta device have shapes and no values. A problem that needs values (`needs_values`) is traced
    for real if it is small, and otherwise from its inputs and weights alone.
    """

    def prepare(device: torch.device) -> tuple[dict[str, Any], Any, list[Any]]:
        with Placement(device):
            namespace = program.run(sizes)
            return (
                namespace,
                namespace["Model"](*namespace["get_init_inputs"]()),
                list(namespace["get_inputs"]()),
            )

    with seeded(0, _CPU), torch.no_grad():
        namespace, model, inputs = prepare(_META)
        with Placement(_META):
            constructor = repr(namespace["get_init_inputs"]())
        held = [x for x in (*inputs, *model.parameters(), *model.buffers()) if isinstance(x, Tensor)]
        counter, outputs = _Counter(), []
        counter.largest = max((x.numel() for x in held), default=1)
        if needs_values and counter.largest <= _SMALL:
            namespace, model, inputs = prepare(_CPU)
        if not needs_values or counter.largest <= _SMALL:
            try:
                with Placement(_CPU if needs_values else _META), counter:
                    outputs = [y for y in tree_leaves(model(*inputs)) if isinstance(y, Tensor)]
            except _TooLong:
                counter.largest = max(counter.largest, _SMALL)
    if not all(y.numel() for y in outputs):
        raise ValueError("an output is empty")
    read = {name: namespace.get(name) for name in sorted(program.model_globals)}
    return Outline(
        inputs=tuple(tuple(x.shape) if isinstance(x, Tensor) else None for x in inputs),
        weights={name: tuple(x.shape) for name, x in (*model.named_parameters(), *model.named_buffers())},
        outputs=tuple(tuple(y.shape) for y in outputs),
        model_globals=repr({name: x for name, x in read.items() if isinstance(x, (int, float, tuple, list))}),
        constructor=constructor,
        lengths=tuple(counter.lengths),
        largest_tensor=counter.largest,
        work=max(
            counter.largest,
            counter.products // PRODUCTS_PER_ELEMENT,
            len(counter.lengths) * _ELEMENTS_PER_OP,
        ),
    )
