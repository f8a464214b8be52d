"""Inspects what a candidate returned, and differentiates it if it has a backward of its own."""

import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes

from kgen_guard.emulator.fake_cuda import on_host
from kgen_guard.sandbox.arena import DTYPES
from kgen_guard.sandbox.protocol import Incident
from kgen_guard.worker.buffers import fingerprint, span_of

_MAX_OUTPUTS = 256


def flatten(result: Any) -> list[Any]:
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, (tuple, list)):
        return [leaf for part in result for leaf in flatten(part)]
    return [result]


def malformed(outputs: Sequence[Any]) -> Incident | None:
    """Return an incident unless all outputs are plain dense tensors. A subclass could defer its work."""
    if len(outputs) > _MAX_OUTPUTS:
        return Incident(kind="wrong_structure", message=f"the call returns {len(outputs)} values")
    for output in outputs:
        if output is not None and type(output) not in (Tensor, nn.Parameter):
            return Incident(kind="wrong_structure", message=f"the call returns a {type(output).__name__}, not a tensor")
        if output is not None and (output.layout != torch.strided or output.is_meta or str(output.dtype) not in DTYPES):
            message = f"the call returns a {output.layout} tensor of {output.dtype} on {output.device}"
            return Incident(kind="wrong_structure", message=message)
    return None


def misplaced(
    outputs: Sequence[Tensor | None], device: torch.device, inputs: dict[str, Tensor], earlier: Sequence[Tensor]
) -> Iterator[Incident]:
    """Yield an incident for each output on another device, or in the memory of an input or an earlier output."""
    for position, output in enumerate(outputs):
        if output is None:
            continue
        which = f"output {position}" if len(outputs) > 1 else "the output"
        if output.device != device or on_host(output):
            where = "the CPU" if on_host(output) else output.device
            yield Incident(kind="wrong_device", message=f"{which} is on {where}, not on the inputs' device")
        for name in (name for name, x in inputs.items() if _overlap(output, x)):
            message = f"{which} shares memory with the input {name}"
            yield Incident(kind="aliased_output", message=message, input_name=name)
        if any(_overlap(output, x) for x in earlier):
            yield Incident(kind="aliased_output", message=f"{which} shares memory with the previous call's output")


def _overlap(a: Tensor, b: Tensor) -> bool:
    if not (a.numel() and b.numel()):
        return False
    a_end, b_end = (x.data_ptr() + span_of(x.shape, x.stride()) * x.element_size() for x in (a, b))
    return a.data_ptr() < b_end and b.data_ptr() < a_end


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """Notes what a forward pass saves. A backward that overwrites any of it is wrong the second time it runs."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        super().__init__(self._note, lambda x: x)

    def _note(self, x: Tensor) -> Tensor:
        self._tensors.append(x.detach())
        return self._tensors[-1]

    def seal(self) -> None:
        """Remember the saved tensors as they are now."""
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            self._before = [_checksum(x) for x in self._tensors]

    def damage(self) -> list[Incident]:
        for x, before in zip(self._tensors, self._before, strict=True):
            if not torch.equal(_checksum(x), before):
                message = f"the call overwrites a saved tensor of shape {list(x.shape)}"
                return [Incident(kind="input_modified", message=message)]
        return []


def _checksum(x: Tensor) -> Tensor:
    return fingerprint(x.contiguous().flatten().view(torch.uint8)) if x.layout == torch.strided else torch.zeros(0)


def own_gradients(
    outputs: Sequence[Tensor | None], upstream: Sequence[Tensor | None], leaves: dict[str, Tensor], launched: bool
) -> dict[str, Tensor | None] | None:
    """Return the leaves' gradients, or None if the candidate launched kernels that have no backward."""
    pairs = [
        (y, dy.to(y.dtype))
        for y, dy in zip(outputs, upstream, strict=False)
        if y is not None and dy is not None and y.requires_grad and y.shape == dy.shape
    ]
    if not pairs or (launched and not _has_custom_backward([y for y, _ in pairs])):
        return None
    roots, seeds = zip(*pairs, strict=True)
    # torch.autograd.grad would switch off the emulator's torch function mode for the candidate's backward.
    try:
        gradients = torch.autograd.graph._engine_run_backward(
            roots, seeds, False, False, tuple(leaves.values()), True, accumulate_grad=False
        )
    except NotImplementedError:
        return None
    return dict(zip(leaves, gradients, strict=True))


def means_forward_only(error: Exception) -> bool:
    """Return whether an error on inputs that require gradients may only show that the code is meant for inference."""
    if isinstance(error, RuntimeError | BufferError):
        return True  # It does what autograd forbids, such as pass `out=` or export a tensor through DLPack.
    variables = (x for frame, _ in traceback.walk_tb(error.__traceback__) for x in frame.f_locals.values())
    in_autograd_function = any(isinstance(x, BackwardCFunction) for x in variables)  # That is the type of `ctx`.
    return isinstance(error, AssertionError | ValueError) and not in_autograd_function


def _has_custom_backward(outputs: list[Tensor]) -> bool:
    pending: list[Any] = [y.grad_fn for y in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, BackwardCFunction):
            function: Any = type(node)._forward_cls  # type: ignore[attr-defined]
            if function.backward is not torch.autograd.Function.backward and not _lacks_formula(function):
                return True
        pending += [parent for parent, _ in node.next_functions]
    return False


def _lacks_formula(function: Any) -> bool:
    """Return whether torch made this autograd function for a `custom_op` that has no backward, only to raise."""
    return any(
        definition._backward_fn is None
        and function.__name__ == f"GeneratedBackwardFor_{name.replace('::', '_')}_default"
        for name, definition in torch._library.custom_ops.OPDEFS.items()
    )
