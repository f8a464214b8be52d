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
JUDGED = (slice(2), slice(512))
"""The sequences and tokens that are compared with the oracle."""


@dataclass
class Workload:
    op: str
    shape: Shape
    inputs: dict[str, Tensor]
    do: Tensor

    @classmethod
    def draw(cls, op: str, shape: Shape, plan: Plan, device: str) -> Workload:
        source, dtype = torch.Generator(device).manual_seed(0), DTYPES[plan.dtype]
        inputs = {}
        for name, operand in MEMBERS[op].inputs.items():
            sizes = dict(zip("BTH", shape, strict=True)) | dict.fromkeys("KV", plan.head_size)
            x = torch.randn(operand.shape(sizes), generator=source, device=device)
            if name == "g":
                inputs[name] = (-plan.decay * x.abs()).clamp(min=-20)
            else:
                inputs[name] = (operand.domain(x) if operand.domain else x).to(dtype)
        do = torch.randn(inputs["v"].shape, generator=source, device=device).to(dtype)
        return cls(op, shape, {name: x.requires_grad_() for name, x in inputs.items()}, do)

    @property
    def least_traffic(self) -> int:
        """Bytes that the backward moves if it reads each input once and writes each gradient once."""
        return 2 * sum(x.nbytes for x in self.inputs.values()) + self.do.nbytes

    def both(self, forward: Forward) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(**self.inputs)[0], list(self.inputs.values()), self.do)

    def backward(self, forward: Forward) -> Callable[[], tuple[Tensor, ...]]:
        """Run the forward once, and return a call that repeats its backward."""
        output = forward(**self.inputs)[0]
        return partial(torch.autograd.grad, output, list(self.inputs.values()), self.do, retain_graph=True)

    def errors(self, forward: Forward) -> dict[str, float]:
        """Relative L2 distances from the oracle, or absolute ones where the truth is zero.

        The call has the timed shape, so that it runs the timed kernels. Its upstream gradient is zero after the
        judged tokens, so that the oracle need not go further.
        """
        do = torch.zeros_like(self.do)
        do[JUDGED] = self.do[JUDGED]
        output = forward(**self.inputs)[0]
        results = (output.detach(), *torch.autograd.grad(output, list(self.inputs.values()), do))
        distances = {
            name: float((got[JUDGED] - want).norm()) / (float(want.norm()) or 1.0)
            for got, (name, want) in zip(results, self._truth.items(), strict=True)
        }
        return {name: math.inf if math.isnan(distance) else distance for name, distance in distances.items()}

    @cached_property
    def _truth(self) -> dict[str, Tensor]:
        member, wide = MEMBERS[self.op], {name: x.detach()[JUDGED].double() for name, x in self.inputs.items()}
        gradients = [dx for dx in member.backward(**wide, do=self.do[JUDGED].double()) if dx is not None]
        return {"o": member.forward(**wide)[0], **{f"d{name}": dx for name, dx in zip(wide, gradients, strict=True)}}
