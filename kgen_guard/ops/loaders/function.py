"""An op that a user defines from a PyTorch function and named axes."""

import copy
import inspect
import math
import re
import textwrap
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kgen_guard.core import plugins
from kgen_guard.core.contract import Contract
from kgen_guard.core.errors import UsageError, VerifierError
from kgen_guard.core.extract import fenced
from kgen_guard.core.records import DType, Probe
from kgen_guard.core.text import one_line
from kgen_guard.ops import integers
from kgen_guard.ops.base import Axis, Batch, Case, Op, Outputs
from kgen_guard.ops.loaders.execution import Placement, seeded
from kgen_guard.ops.loaders.kernelbench.sizing import ALIGNED_WORK, COMPILE_ONLY_WORK, EMULATED_WORK
from kgen_guard.ops.loaders.torch_code import TorchCodeOp
from kgen_guard.ops.schema import SchemaOp, indices_below
from kgen_guard.ops.signature import TORCH_DTYPES, Sizes, TensorSpec, output_names
from kgen_guard.toolchain.floats import roundoff_of

_CPU = torch.device("cpu")
_MOST_ELEMENTS = 2**33


def define_op(
    shapes: str,
    sizes: Mapping[str, int],
    *,
    dtypes: Sequence[DType] = tuple(TORCH_DTYPES),
    domains: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
    indices: Mapping[str, str] | None = None,
    tensor_cores: bool = False,
) -> Callable[[Callable[..., Any]], Op]:
    """Decorate a PyTorch function to make it an op. A candidate defines a function of the same name.

    Args:
        shapes: The axes of each argument and each result, such as "M K, K N -> M N".
        sizes: Each axis's size. A candidate must accept everything from 1 up to it.
        dtypes: Those that a candidate must accept, of "fp32", "fp16" and "bf16".
        domains: For an argument, a function that maps any real values to valid ones, elementwise or by row.
        indices: For an int64 argument, the axis that it indexes.
        tensor_cores: Whether a half-precision kernel may round its intermediates to that precision.
    """

    def decorate(function: Callable[..., Any]) -> Op:
        name = getattr(function, "__name__", "")
        try:
            inputs, outputs = _operands(function, shapes, sizes, domains or {}, indices or {})
            if not dtypes or not set(dtypes) <= set(TORCH_DTYPES):
                raise UsageError(f"dtypes must be a list of some of {', '.join(TORCH_DTYPES)}")
            op = UserOp(
                name=name,
                summary=(inspect.getdoc(function) or f"The op {name}.").partition("\n")[0],
                prototype=f"{name}({', '.join(inputs)}) -> {', '.join(outputs)}",
                mathematics=f"It computes what this does:\n\n{fenced(_body(function), 'python')}",
                function=function,
                axes={},
                inputs=inputs,
                outputs=outputs,
                contained_by="",
                timed_at=dict(sizes),
                roundoff={d: roundoff_of(TORCH_DTYPES[d]) for d in dtypes if tensor_cores and d != "fp32"},
            )
            op.contract = Contract(tuple(dtype for dtype in TORCH_DTYPES if dtype in dtypes))
            op.indices = indices or {}
            op.choose_sizes()
        except Exception as error:
            cause = str(error) if isinstance(error, UsageError) else f"it raises {type(error).__name__}: {error}"
            raise UsageError(one_line(f"the op {name} cannot be defined: {cause}", 600)) from error
        return op

    return decorate


def load_op(spec: str) -> Op:
    """Return the op that "FILE.py:NAME" names."""
    found, source = plugins.load(spec, "op")
    if not isinstance(found, Op):
        raise UsageError(f"{one_line(spec, 200)} is not an op: decorate it with kgen_guard.define_op")
    op = copy.copy(found)
    op.selector, op.fingerprint = ("--op", spec), plugins.digest(source + op.name)
    if isinstance(op, UserOp):
        op.file = f"{source}\n{op.name} = {spec.rpartition(':')[2]}.function\n"
    return op


def _body(function: Callable[..., Any]) -> str:
    try:
        text = textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError):
        return f"def {function.__name__}{inspect.signature(function)}: ..."
    return text[match.start() :] if (match := re.search("^def ", text, re.MULTILINE)) else text


def _operands(
    function: Callable[..., Any],
    shapes: str,
    sizes: Mapping[str, int],
    domains: Mapping[str, Callable[[Tensor], Tensor]],
    indices: Mapping[str, str],
) -> tuple[dict[str, TensorSpec], dict[str, TensorSpec]]:
    if not getattr(function, "__name__", "").isidentifier():
        raise UsageError("it must be a function with a name, which a lambda lacks")
    if shapes.count("->") != 1:
        raise UsageError("its shapes must read like 'M K, K N -> M N'")
    given, returned = ([" ".join(part.split()) for part in side.split(",")] for side in shapes.split("->"))
    names = [name for name, p in inspect.signature(function).parameters.items() if p.default is p.empty]
    if len(names) != len(given) or not all(given):
        raise UsageError(f"it takes {len(names)} tensors, but its shapes describe {len(list(filter(None, given)))}")
    axes = {*" ".join((*given, *returned, *indices.values())).split()}
    if axes != set(sizes) or not all(type(size) is int and size > 0 for size in sizes.values()):
        raise UsageError(f"sizes must give a positive integer for each of {', '.join(sorted(axes))}, and no more")
    if unknown := {*domains, *indices} - set(names):
        raise UsageError(f"it has no argument {', '.join(sorted(unknown))}")
    if set(names) <= set(indices):
        raise UsageError("it needs a floating-point argument")
    inputs = {
        name: TensorSpec(shape, integers=indices_below(indices[name], shape), note=f"From 0 to {indices[name]} - 1.")
        if name in indices
        else TensorSpec(shape, domain=domains.get(name))
        for name, shape in zip(names, given, strict=True)
    }
    return inputs, {
        label: TensorSpec(shape) for label, shape in zip(output_names(len(returned)), returned, strict=True)
    }


class UserOp(TorchCodeOp, SchemaOp):
    """The result of `define_op`. Its reference is a chain of torch layers, as a KernelBench problem's is."""

    has_many_layers = True
    indices: Mapping[str, str]
    """For each integer input, the axis that it indexes."""
    file: str | None = None
    """The source of the file that defines it, ending with the plain function under the op's name."""

    @property
    def cache_key(self) -> object:
        return self._identity

    @property
    def emulated(self) -> Sizes:
        return self._shrunk(EMULATED_WORK)

    @property
    def compile_only(self) -> Sizes:
        return self._shrunk(COMPILE_ONLY_WORK)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def reference_source(self) -> str:
        if self.file is None:
            raise VerifierError("only an op that is given as FILE.py:NAME has a baseline to be timed against")
        return self.file

    def statement(self) -> str:
        written = ", ".join(f"`{name}`" for name in self.signature.compared)
        return super().statement() + (
            f"\n\nIt must update {written} in place, as the function does." if written else ""
        )

    def build(self, probe: Probe, device: torch.device) -> Case:
        case = super().build(probe, device)
        if probe.integers is None:
            return case
        name = probe.integers.input
        drawn = integers.redraw(case.inputs[name], 0, probe.sizes[self.indices[name]], probe, name)
        return case.with_values({name: integers.change(drawn, probe, name, self.sentinels.get(name))})

    def forward(self, case: Case, seed: int) -> tuple[Outputs, dict[str, Tensor]]:
        device = next(iter(case.floating.values())).device
        with seeded(0, device), Placement(device, case.precision):
            result = self.function(**case.inputs)
        results = result if isinstance(result, (tuple, list)) else [result]
        if len(results) != len(self.outputs) or not all(isinstance(y, Tensor) for y in results):
            raise UsageError(f"it must return {len(self.outputs)} tensors, as its shapes say")
        return dict(zip(self.outputs, results, strict=True)), case.tensors

    def reference(self, case: Case) -> Outputs:
        """Return the result for a copy of the case, since which inputs are written may depend on their dtype."""
        return super().reference(case.cloned())

    def choose_sizes(self) -> None:
        """Choose the sizes to probe, and find out from the function which axes it mixes."""
        if self.work(self.timed_at) > _MOST_ELEMENTS:
            raise UsageError(f"a tensor would have more than {_MOST_ELEMENTS:,} elements")
        self._identity = uuid.uuid4()
        self.fingerprint = plugins.digest(repr((self.mathematics, self.timed_at, self.contract.dtypes, self.roundoff)))
        self.selector = ("--op", f"{self.function.__code__.co_filename}:{self.name}")
        base, ragged = self._shrunk(ALIGNED_WORK), dict[str, int]()
        for name, size in base.items():
            primes = (n for n in range(size, size // 2, -1) if all(n % d for d in range(2, n)))
            ragged[name] = next((n for n in primes if n not in ragged.values()), size)
        mixed = self._mixed_axes({name: min(size, 5 + at) for at, (name, size) in enumerate(base.items())})
        dropped = {name for name in base for y in self.outputs.values() if name not in y.axes.split()}
        self.contained_by = " ".join(name for name in base if name not in mixed)
        for name, own in self.timed_at.items():
            reduced = name in mixed | dropped
            self.axes[name] = Axis(own, base[name], ragged[name], min(own, 4099 if reduced else 1031), own, reduced)
        leading = {(y.axes.split() or [""])[0] for y in self.outputs.values()}
        if len(leading) == 1 and (axis := leading.pop()) and axis not in mixed:
            having = {name: x.axes.split() for name, x in self.inputs.items() if axis in x.axes.split()}
            writes_elsewhere = set(self.signature.compared) - set(having)
            if (
                having
                and not writes_elsewhere
                and all(axes[0] == axis and axis not in axes[1:] for axes in having.values())
            ):
                self.batch = Batch(axis, tuple(having))

    def _shrunk(self, most: int) -> Sizes:
        sizes = dict(self.timed_at)
        while self.work(sizes) > most:
            sizes[max(sizes, key=sizes.__getitem__)] //= 2
        return sizes

    def _mixed_axes(self, sizes: Sizes) -> set[str]:
        """Return the axes along which a change at one position of an input reaches another position of an output."""
        case = self.build(Probe(sizes=sizes, dtype=self.contract.dtypes[0], pattern="signed"), _CPU)
        for name, y in self.learn_behaviour(case, self.mathematics, set(self.indices)).items():
            assert y is not None
            if list(y.shape) != (wanted := self.outputs[name].shape(sizes)):
                raise UsageError(f"at {sizes} it returns the shape {list(y.shape)}, but its shapes say {wanted}")
            if not y.is_floating_point():
                self.outputs[name] = replace(self.outputs[name], integers=indices_below("", ""))
        tensors = [x.axes.split() for x in (*self.inputs.values(), *self.outputs.values())]
        mixed = {axis for axes in tensors for axis in axes if axes.count(axis) > 1}
        mixed |= set(sizes) - {axis for y in self.outputs.values() for axis in y.axes.split()}
        case = case.widened(torch.float64)
        clean = self.reference(case)
        for name, x in case.floating.items():
            for dim, axis in enumerate(self.inputs[name].axes.split()):
                middle = torch.tensor([sizes[axis] // 2])
                for value in (math.nan, 1e3, -1e3):
                    try:
                        moved = self.reference(case.with_values({name: x.index_fill(dim, middle, value)}))
                    except Exception:
                        return set(sizes)
                    for label, output in self.outputs.items():
                        before, after, axes = clean[label], moved[label], output.axes.split()
                        assert before is not None and after is not None
                        differs = ~torch.isclose(before, after, equal_nan=True)
                        if axis in axes and differs.index_fill(axes.index(axis), middle, False).any():
                            mixed.add(axis)
        return mixed
