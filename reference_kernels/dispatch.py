"""The public entry point of the gold kernel, which also takes CPU tensors."""

from __future__ import annotations

from functools import partial

import torch
import triton
from torch import Tensor

from kgen_guard.reference_kernels import gdn


def gdn_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    do: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    dht: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients (dq, dk, dv, dg, dbeta, dh0) of Gated DeltaNet. CPU tensors are emulated, slowly."""
    run = partial(gdn.gdn_backward, g=g, scale=scale, initial_state=initial_state, dht=dht)
    if triton.knobs.runtime.interpret and all(x.dtype == torch.bfloat16 for x in (q, k, v, beta, do)):
        # Triton's own interpreter computes on bf16's raw bits.
        dq, dk, dv, dg, dbeta, dh0 = run(q.float(), k.float(), v.float(), beta=beta.float(), do=do.float())
        return dq.bfloat16(), dk.bfloat16(), dv.bfloat16(), dg, dbeta.bfloat16(), dh0
    if q.is_cuda or triton.knobs.runtime.interpret:
        return run(q, k, v, beta=beta, do=do)
    from kgen_guard.emulator.launch import emulated_launches

    with emulated_launches():
        return run(q, k, v, beta=beta, do=do)
