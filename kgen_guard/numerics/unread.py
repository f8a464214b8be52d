"""Finds the elements of a case that the reference never reads, such as the rest of a page past a sequence's end."""

import math

import torch
from torch import Tensor

from kgen_guard.ops.base import Case, Op, Outputs, VoidProbe


def with_unread_poisoned(op: Op, case: Case) -> Case:
    """Return the case with NaN wherever the result provably does not depend on it. Raises VoidProbe if nowhere.

    An upstream gradient of NaN reaches every element that is read, even one that is multiplied by zero. The others
    count if NaN and large values of both signs in their place change no bit of the result.
    """
    wide = case.widened(torch.float64)
    clean, poisoned = op.reference(wide), {}
    for name, gradient in _gradients(op, wide).items():
        unread = gradient == 0
        fills = (wide.inputs[name].masked_fill(unread, value) for value in (math.nan, 1e4, -1e4))
        if unread.any() and all(_same(clean, op.reference(wide.with_values({name: x}))) for x in fills):
            poisoned[name] = wide.inputs[name].masked_fill(unread, math.nan).to(case.inputs[name].dtype)
    if not poisoned:
        raise VoidProbe("the reference reads all of its inputs")
    return case.with_values(poisoned)


def _gradients(op: Op, wide: Case) -> dict[str, Tensor]:
    with torch.enable_grad():
        leaves = {name: x.detach().requires_grad_() for name, x in wide.floating.items() if name in wide.inputs}
        outputs = [y for y in op.reference(wide.with_values(leaves)).values() if y is not None and y.requires_grad]
        if not outputs:
            return {}
        upstream = [torch.full_like(y, math.nan) for y in outputs]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream, allow_unused=True)
    return {name: gradient for name, gradient in zip(leaves, gradients, strict=True) if gradient is not None}


def _same(a: Outputs, b: Outputs) -> bool:
    return all(x is None or y is None or torch.equal(x, y) for x, y in zip(a.values(), b.values(), strict=True))
