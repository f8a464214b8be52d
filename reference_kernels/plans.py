"""Launch plans: what a pass allocates and launches is recorded once for each shape, and then replayed.

A replay skips the argument checks, the choice of kernels and the views of tensors, which take longer than the
kernels of a medium problem run. At addresses that it has seen, it skips Triton's Python too. It launches the same
binaries with the same arguments, so it gives the same bits.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kgen_guard.reference_kernels.recurrence.binaries import Recording, bind_context, reusing_binaries

Tensors = Sequence[Tensor | None]

_MOST_PLANS = 512
"""Packed batches can have a new shape at every step."""
_MOST_BINDINGS = 1024
"""Each layer of a model has its own addresses, which the allocator hands out again at every step."""
_ALIGNMENT = 512


class _Address(int):
    """Stands in for the tensor behind a descriptor."""

    data_ptr = int.__int__


class _Pointer(NamedTuple):
    """An argument that points into a tensor."""

    position: int
    tensor: int
    """An index into the inputs, the results and the workspace, in that order."""
    offset: int
    descriptor: Any
    """The argument without its tensor, if it is a descriptor."""


class _Launch(NamedTuple):
    binary: Any
    programs: int
    arguments: list[Any]
    pointers: list[_Pointer]


@dataclass(frozen=True, eq=False)
class _Plan:
    device: torch.device
    buffers: list[tuple[tuple[int, ...], torch.dtype] | None]
    """The shape and dtype of each result, and last of the workspace, if there is one."""
    launches: list[_Launch]

    def replay(self, input_addresses: list[int]) -> Tensors:
        device = self.device
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.replay(input_addresses)
        buffers = [None if one is None else torch.empty(one[0], dtype=one[1], device=device) for one in self.buffers]
        for call in _bound(self, _current_stream(device), *input_addresses, *_addresses(buffers)):
            call()
        return buffers[:-1]


@lru_cache(_MOST_BINDINGS)
def _bound(plan: _Plan, stream: int, *addresses: int) -> list[Callable[[], None]]:
    """Return the plan's launches for tensors at those addresses."""
    bind_context(plan.device)
    calls = []
    for binary, programs, template, pointers in plan.launches:
        arguments = template.copy()
        for position, tensor, offset, descriptor in pointers:
            address = addresses[tensor] + offset
            arguments[position] = address if descriptor is None else _rebased(descriptor, _Address(address))
        calls.append(_encoded(binary, programs, stream, arguments))
    return calls


def _encoded(binary: Any, programs: int, stream: int, arguments: list[Any]) -> Callable[[], None]:
    """Return a call of Triton's C launcher, with all that its Python wrappers would pass it.

    Encoding descriptors is most of a launch's time, and Triton has no way to do it ahead. So copies of the wrappers
    are run, which note their last call in place of making it.
    """
    calls: list[Callable[[], None]] = []

    def noting(function: Callable[..., None]) -> Callable[..., None]:
        if not isinstance(function, FunctionType) or "launcher" not in function.__code__.co_freevars:
            return lambda *args: calls.append(partial(function, *args))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells["launcher"] = CellType(noting(cells["launcher"].cell_contents))
        return FunctionType(function.__code__, function.__globals__, closure=tuple(cells.values()))

    wrapper, hooks = copy.copy(binary.run), triton.knobs.runtime
    wrapper.launch = noting(wrapper.launch)
    described = binary.launch_metadata((programs, 1, 1), stream, *arguments)
    wrapper(
        programs, 1, 1, stream, binary.function, binary.packed_metadata, described,
        hooks.launch_enter_hook, hooks.launch_exit_hook, *arguments,
    )  # fmt: skip
    return calls[0]


def _current_stream(device: torch.device) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device.index))


_plans: dict[tuple[object, ...], _Plan | None] = {}


def planned(function: Callable[..., Tensors], device: torch.device, tensors: Tensors, *settings: object) -> Tensors:
    """Return `function(*tensors, *settings)`, by a replay if an earlier call had such tensors and settings.

    The function may depend on the tensors' shapes and dtypes, but not on their values. A call in which PyTorch
    itself computes something, such as a padded copy, gets no plan.
    """
    tensors = [x if x is None else x.contiguous() for x in tensors]
    addresses = _addresses(tensors)
    kinds = [x if x is None else (x.shape, x.dtype, x.get_device()) for x in tensors]
    key = (function, *settings, *kinds, *[address % 16 for address in addresses])
    if (plan := _plans.get(key)) is not None:
        return plan.replay(addresses)
    with reusing_binaries(device) as recording:
        results = function(*tensors, *settings)
    if key not in _plans:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[key] = _plan_of(recording, tensors, results)
    return results


def _plan_of(recording: Recording, inputs: Tensors, results: Tensors) -> _Plan | None:
    """Return None if a result or an argument was not made by `allocate`, or lies in several inputs."""
    allocated = set(map(id, recording.buffers))
    if any(x is not None and id(x) not in allocated for x in results):
        return None
    homes = [(x, index, 0) for index, x in enumerate([*inputs, *results]) if x is not None]
    workspace_bytes = 0
    for buffer in recording.buffers:
        if not any(buffer is x for x in results):
            homes.append((buffer, len(inputs) + len(results), workspace_bytes))
            workspace_bytes += -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT

    launches = []
    for binary, programs, arguments in recording.launches:
        template, pointers = list(arguments), []
        for position, argument in enumerate(arguments):
            tensor = getattr(argument, "base", argument)
            if not isinstance(tensor, Tensor):
                continue
            address = tensor.data_ptr()
            found = [home for home in homes if 0 <= address - home[0].data_ptr() < home[0].nbytes]
            if len(found) != 1:
                return None
            ((home, index, start),) = found
            descriptor = None if tensor is argument else _rebased(argument, None)
            pointers.append(_Pointer(position, index, start + address - home.data_ptr(), descriptor))
            template[position] = None
        launches.append(_Launch(binary, programs, template, pointers))
    kinds = [None if x is None else (tuple(x.shape), x.dtype) for x in results]
    return _Plan(recording.device, [*kinds, ((workspace_bytes,), torch.uint8) if workspace_bytes else None], launches)


def _addresses(tensors: Tensors) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


def _rebased(descriptor: Any, base: _Address | None) -> Any:
    """Copy a descriptor with another base, several times faster than `dataclasses.replace` would."""
    rebased = object.__new__(type(descriptor))
    rebased.__dict__ = {**descriptor.__dict__, "base": base}
    return rebased
