"""The tensors on which one op is measured at one shape, and their right answer."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from kgen_guard.evals.bench.records import Plan, Shape
from kgen_guard.ops.builtin.recurrence import MEMBERS
from kgen_guard.ops.signature import TORCH_DTYPES

Forward = Callable[..., Any]
"""Takes the inputs by keyword. The first of its results is the output."""

DTYPES: dict[str, torch.dtype] = {str(name): dtype for name, dtype in TORCH_DTYPES.items()}
COMPARED = (slice(2), slice(512))
"""The sequences and tokens that are compared with the oracle."""
_PACKING = 0.7
"""Each of twelve packed sequences but the last is this share of the one before."""


@dataclass
class Workload:
    op: str
    shape: Shape
    inputs: dict[str, Tensor]
    do: Tensor
    options: dict[str, Tensor]
    """cu_seqlens, if the sequences are packed."""
    compared: tuple[slice, slice]

    @classmethod
    def draw(cls, op: str, shape: Shape, plan: Plan, device: str) -> Workload:
        source, dtype = torch.Generator(device).manual_seed(0), DTYPES[plan.dtype]
        inputs, options, compared, (batch, length, heads) = {}, {}, COMPARED, shape
        if plan.packed:
            batch, length = 1, batch * length
            offsets = sorted({length - int(length * _PACKING**n) for n in range(12)} | {length})
            options["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32, device=device)
            compared = (COMPARED[0], slice(min(offsets[1], COMPARED[1].stop)))
        for name, operand in MEMBERS[op].inputs.items():
            sizes = {"B": batch, "T": length, "H": heads // plan.group if name in ("q", "k") else heads}
            x = torch.randn(operand.shape(sizes | dict.fromkeys("KV", plan.head_size)), generator=source, device=device)
            if name == "g":
                inputs[name] = (-plan.decay * x.abs()).clamp(min=-20)
            else:
                inputs[name] = (operand.domain(x) if operand.domain else x).to(dtype)
        do = torch.randn(inputs["v"].shape, generator=source, device=device).to(dtype)
        return cls(op, shape, {name: x.requires_grad_() for name, x in inputs.items()}, do, options, compared)

    @property
    def least_traffic(self) -> int:
        """Return the bytes that the backward moves if it reads each input once and writes each gradient once."""
        return 2 * sum(x.nbytes for x in self.inputs.values()) + self.do.nbytes

    def both(self, forward: Forward) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(**self.inputs, **self.options)[0], list(self.inputs.values()), self.do)

    def backward(self, forward: Forward) -> Callable[[], tuple[Tensor, ...]]:
        """Run the forward once, and return a call that repeats its backward."""
        output = forward(**self.inputs, **self.options)[0]
        return partial(torch.autograd.grad, output, list(self.inputs.values()), self.do, retain_graph=True)

    def errors(self, forward: Forward) -> dict[str, float]:
        """Return relative L2 distances from the oracle, or absolute ones where the right answer is zero.

        The call has the timed shape, so that it runs the timed kernels. Its upstream gradient is zero after the
        compared tokens, so that the oracle need not go further.
        """
        do = torch.zeros_like(self.do)
        do[self.compared] = self.do[self.compared]
        output = forward(**self.inputs, **self.options)[0]
        results = (output.detach(), *torch.autograd.grad(output, list(self.inputs.values()), do))
        distances = {
            name: float((got[self.compared] - want).norm()) / (float(want.norm()) or 1.0)
            for got, (name, want) in zip(results, self._expected.items(), strict=True)
        }
        return {name: math.inf if math.isnan(distance) else distance for name, distance in distances.items()}

    @cached_property
    def _expected(self) -> dict[str, Tensor]:
        member, heads = MEMBERS[self.op], self.inputs["q"].shape[2]
        wide = {name: x.detach()[self.compared].double() for name, x in self.inputs.items()}
        wide |= {name: wide[name].repeat_interleave(self.do.shape[2] // heads, 2) for name in "qk"}
        gradients = [dx for dx in member.backward(**wide, do=self.do[self.compared].double()) if dx is not None]
        gradients[:2] = (dx.unflatten(2, (heads, -1)).sum(3) for dx in gradients[:2])
        return {"o": member.forward(**wide)[0], **{f"d{name}": dx for name, dx in zip(wide, gradients, strict=True)}}
