"""`define_op`: an op from a user's PyTorch function and the shapes of its tensors."""

import copy
import inspect
import itertools
import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kgen_guard.core import plugins
from kgen_guard.core.contract import Contract
from kgen_guard.core.errors import UsageError
from kgen_guard.core.extract import fenced
from kgen_guard.core.problem_code import ProblemStopped
from kgen_guard.core.records import DType
from kgen_guard.core.text import one_line
from kgen_guard.ops.base import Op
from kgen_guard.ops.index_inputs import IndexInput, Indices, Lengths, Offsets, Pages
from kgen_guard.ops.loaders.description import Description, Workload, constrain
from kgen_guard.ops.loaders.function_op import FunctionOp
from kgen_guard.ops.loaders.made_inputs import Inputs
from kgen_guard.ops.signature import DTYPE_NAMES, TORCH_DTYPES, Sizes, TensorSpec, output_names
from kgen_guard.ops.sizes import SizeSpace, names_in
from kgen_guard.toolchain.floats import roundoff_of

_MOST_ELEMENTS = 2**33
_Number = float | int | bool


def define_op(
    shapes: str,
    sizes: Mapping[str, int | Sequence[int]],
    *,
    dtypes: Sequence[DType] = tuple(TORCH_DTYPES),
    domains: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
    indices: Mapping[str, str] | None = None,
    tensor_cores: bool = False,
    offsets: Mapping[str, str] | None = None,
    lengths: Mapping[str, str] | None = None,
    pages: Mapping[str, str] | None = None,
    scalars: Mapping[str, _Number | Sequence[_Number]] | None = None,
    outputs: Sequence[str] = (),
    inputs: Callable[[Sizes], Mapping[str, Tensor]] | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Decorate a PyTorch function to make it an op. A candidate defines a function of the same name.

    Args:
        shapes: The dimensions of each tensor argument and each result, such as "M K, K N -> M N". A dimension may be
            a number or an expression without spaces, such as 2*D. A tensor with a dtype of its own reads "M K: fp8".
        sizes: For each axis, the sizes that a candidate must accept: a number for everything from 1 up to it, a
            range, or a list. A list of one size is a constant.
        dtypes: Those that a candidate must accept, of "fp32", "fp16" and "bf16".
        domains: For an argument, a function that maps any real values to valid ones, elementwise or by row.
        indices: For an integer argument, the size that its values stay below.
        tensor_cores: Whether a half-precision kernel may round its intermediates to that precision.
        offsets: For an argument that holds the boundaries of sequences, their total length.
        lengths: For an argument that holds lengths from 1 up, the largest.
        pages: For an argument of distinct indices in any order, such as a page table, the size that they stay below.
        scalars: For an argument that is a number, its value or a list of values.
        outputs: The arguments that only receive a result.
        inputs: Given the sizes, it returns some of the tensor arguments by name. The others are drawn as usual.
    """

    def decorate(function: Callable[..., Any]) -> Op:
        name = getattr(function, "__name__", "")
        try:
            if not name.isidentifier():
                raise UsageError("it must be a function with a name, which a lambda lacks")
            if not dtypes or not set(dtypes) <= set(TORCH_DTYPES):
                raise UsageError(f"dtypes must be a list of some of {', '.join(TORCH_DTYPES)}")
            kinds = ((Offsets, offsets), (Pages, pages), (Lengths, lengths), (Indices, indices))
            integers: dict[str, IndexInput] = {
                argument: kind(str(bound)) for kind, given in kinds for argument, bound in (given or {}).items()
            }
            described = _describe(function, shapes, sizes, integers, domains or {}, scalars or {}, outputs)
            described = replace(
                described,
                contract=Contract(tuple(dtype for dtype in TORCH_DTYPES if dtype in dtypes)),
                roundoff={d: roundoff_of(TORCH_DTYPES[d]) for d in dtypes if tensor_cores and d != "fp32"},
                make=None if inputs is None else _maker(inputs, described),
            )
            op = FunctionOp(function, described)
        except (Exception, ProblemStopped) as error:
            is_worded = isinstance(error, UsageError | ProblemStopped)
            cause = str(error) if is_worded else f"it raises {type(error).__name__}: {error}"
            raise UsageError(one_line(f"the op {name} cannot be defined: {cause}", 600)) from error
        identity: tuple[object, ...] = (_mathematics(function), dict(sizes), op.contract.dtypes, op.roundoff)
        if offsets or lengths or pages or scalars or outputs or inputs or ":" in shapes:
            identity += (shapes, integers, scalars, outputs, inputs and _body(inputs))
        op.fingerprint = plugins.digest(repr(identity))
        op.selector = ("--op", f"{function.__code__.co_filename}:{name}")
        return op

    return decorate


def load_op(spec: str) -> Op:
    """Return the op that "FILE.py:NAME" names."""
    found, source = plugins.load(spec, "op")
    if not isinstance(found, Op):
        raise UsageError(f"{one_line(spec, 200)} is not an op: decorate it with kgen_guard.define_op")
    op = copy.copy(found)
    op.selector, op.fingerprint = ("--op", spec), plugins.digest(source + op.name)
    if isinstance(op, FunctionOp):
        op.file = f"{source}\n{op.name} = {spec.rpartition(':')[2]}.function\n"
    return op


def _body(function: Callable[..., Any]) -> str:
    try:
        text = textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError):
        return f"def {getattr(function, '__name__', 'function')}{inspect.signature(function)}: ..."
    return text[match.start() :] if (match := re.search("^def ", text, re.MULTILINE)) else text


def _mathematics(function: Callable[..., Any]) -> str:
    return f"It computes what this does:\n\n{fenced(_body(function), 'python')}"


def _describe(
    function: Callable[..., Any],
    shapes: str,
    sizes: Mapping[str, int | Sequence[int]],
    integers: dict[str, IndexInput],
    domains: Mapping[str, Callable[[Tensor], Tensor]],
    scalars: Mapping[str, _Number | Sequence[_Number]],
    buffers: Sequence[str],
) -> Description:
    name, parameters = function.__name__, inspect.signature(function).parameters
    if shapes.count("->") != 1:
        raise UsageError("its shapes must read like 'M K, K N -> M N'")
    given, returned = ([_tensor(part) for part in side.split(",")] for side in shapes.split("->"))
    arguments = [key for key, p in parameters.items() if p.default is p.empty or key in scalars]
    tensors = [key for key in arguments if key not in scalars]
    if unknown := ({*domains, *integers, *buffers} - set(tensors)) | (set(scalars) - set(arguments)):
        raise UsageError(f"it has no argument {', '.join(sorted(unknown))}")
    if len(tensors) != len(given) or not all(x.axes for x in given):
        raise UsageError(f"it takes {len(tensors)} tensors, but its shapes describe {sum(bool(x.axes) for x in given)}")
    inputs = {
        key: replace(x, domain=domains.get(key), is_output=key in buffers)
        for key, x in zip(tensors, given, strict=True)
    }
    outputs = {} if returned == [TensorSpec("None")] else dict(zip(output_names(len(returned)), returned, strict=True))
    dims = [dim for x in (*given, *outputs.values()) for dim in x.axes.split()]
    space = _space(sizes, dims, [kind.bound for kind in integers.values()])
    inputs = constrain(space, inputs, integers)
    if (nominal := space.nearest(space.largest, {})) is None:
        raise UsageError(f"no sizes were found at which {space.broken(space.largest)[0]} holds or is a whole number")
    if max(math.prod(x.shape(space.dimensions(nominal))) for x in (*given, *outputs.values())) > _MOST_ELEMENTS:
        raise UsageError(f"a tensor would have more than {_MOST_ELEMENTS:,} elements")
    summary = (inspect.getdoc(function) or f"The op {name}.").partition("\n")[0]
    prototype = f"{name}({', '.join(arguments)}) -> {', '.join(outputs) or None}"
    return Description(
        name=name,
        introduction=f"{summary}\n\n    {prototype}\n\n{_mathematics(function)}",
        source=_body(function),
        call=lambda case: function(**case.inputs),
        entry=name,
        contract=Contract(),
        space=space,
        nominal=nominal,
        scalars=_scalar_sets(scalars),
        arguments=arguments,
        by_keyword=frozenset(key for key in scalars if _is_by_keyword(parameters[key])),
        inputs=inputs,
        outputs=outputs,
        integers=integers,
    )


def _is_by_keyword(parameter: inspect.Parameter) -> bool:
    return parameter.kind == parameter.KEYWORD_ONLY or parameter.default is not parameter.empty


def _tensor(text: str) -> TensorSpec:
    axes, _, dtype = (" ".join(part.split()) for part in text.partition(":"))
    if dtype and dtype not in DTYPE_NAMES:
        raise UsageError(f"'{dtype}' is not one of the dtypes {', '.join(DTYPE_NAMES)}")
    return TensorSpec(axes, DTYPE_NAMES.get(dtype))


def _space(sizes: Mapping[str, int | Sequence[int]], dims: list[str], bounds: list[str]) -> SizeSpace:
    axes: set[str] = set()
    for expression in (*dims, *bounds):
        try:
            axes |= {expression} if expression in sizes else names_in(expression)
        except SyntaxError:
            raise UsageError(f"'{expression}' is not a size; write expressions without spaces, as in B+1") from None
    choices = {name: _choices(size) for name, size in sizes.items()}
    if axes != set(sizes) or not all(choices.values()):
        raise UsageError(
            f"sizes must give a positive integer, or a range or list of them, for each of {', '.join(sorted(axes))}, "
            "and no more"
        )
    constants = {name: each[0] for name, each in choices.items() if len(each) == 1 and type(sizes[name]) is not int}
    allowed = {name: each for name, each in choices.items() if name not in constants}
    return SizeSpace(allowed, constants, derived={dim: dim for dim in dims if dim not in sizes})


def _choices(size: object) -> Sequence[int]:
    """Return an axis's sizes in ascending order, or nothing if they are not positive integers."""
    if type(size) is int:
        return range(1, size + 1)
    if isinstance(size, range):
        return size if size.start > 0 and size.step > 0 else ()
    if isinstance(size, list | tuple) and all(type(each) is int and each > 0 for each in size):
        return sorted(set(size))
    return ()


def _scalar_sets(scalars: Mapping[str, _Number | Sequence[_Number]]) -> list[dict[str, _Number]]:
    """Return the first value of every scalar, and then each other value on its own."""
    values = {name: list(given) if isinstance(given, Sequence) else [given] for name, given in scalars.items()}
    if not all(values.values()) or not all(isinstance(x, _Number) for x in itertools.chain(*values.values())):
        raise UsageError("scalars must give a number, or a list of numbers, for each name")
    first = {name: each[0] for name, each in values.items()}
    return [first, *(first | {name: x} for name, each in values.items() for x in each[1:])]


def _maker(
    inputs: Callable[[Sizes], Mapping[str, Tensor]], described: Description
) -> Callable[[Sizes, Workload, torch.device], Inputs]:
    def make(dimensions: Sizes, workload: Workload, device: torch.device) -> Inputs:
        made = inputs(dimensions)
        if not isinstance(made, Mapping) or not all(isinstance(x, Tensor) for x in made.values()):
            raise UsageError("its inputs function must return a dict of tensors")
        if unknown := set(made) - set(described.inputs):
            raise UsageError(f"its inputs function makes {', '.join(sorted(unknown))}, which is no tensor argument")
        return None, dict(made)

    return make
