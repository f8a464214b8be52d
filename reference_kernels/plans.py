"""Launch plans: what a pass allocates and launches is recorded once for each shape, and then replayed.

A replay skips the argument checks, the choice of kernels and the views of tensors, which take longer than the
kernels of a medium problem run. It launches the same binaries with the same arguments, so it gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen_guard.reference_kernels.recurrence.binaries import Recording, bind_context, reusing_binaries

Tensors = Sequence[Tensor | None]

_MOST_PLANS = 512
"""Packed batches can have a new shape at every step."""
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
    run: Callable[..., None]
    arguments: list[Any]
    pointers: list[_Pointer]


@dataclass(frozen=True)
class _Plan:
    device: torch.device
    results: list[tuple[torch.Size, torch.dtype] | None]
    workspace_bytes: int
    launches: list[_Launch]

    def replay(self, input_addresses: list[int]) -> Tensors:
        device = self.device
        results = [None if one is None else torch.empty(one[0], dtype=one[1], device=device) for one in self.results]
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=device)
        addresses = [*input_addresses, *_addresses(results), workspace.data_ptr()]
        with torch.cuda.device_of(workspace):
            bind_context(device)
            for run, template, pointers in self.launches:
                arguments = template.copy()
                for position, tensor, offset, descriptor in pointers:
                    address = addresses[tensor] + offset
                    arguments[position] = address if descriptor is None else _rebased(descriptor, _Address(address))
                run(*arguments)
        return results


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
        launches.append(_Launch(binary[programs, 1, 1], template, pointers))
    kinds = [None if x is None else (x.shape, x.dtype) for x in results]
    return _Plan(recording.device, kinds, workspace_bytes, launches)


def _addresses(tensors: Tensors) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


def _rebased(descriptor: Any, base: _Address | None) -> Any:
    """Copy a descriptor with another base, several times faster than `dataclasses.replace` would."""
    copy = object.__new__(type(descriptor))
    copy.__dict__ = {**descriptor.__dict__, "base": base}
    return copy
