"""The members of the family, with the signatures of the built-in ops.

q and k are [B, T, H, K], and v and do are [B, T, H, V], in one of fp32, fp16 and bf16. The log-decay g <= 0
and the states, which are [B, H, K, V], are fp32. `scale` defaults to K^-0.5. Gradients come in the order of
the arguments, and the last is None without an initial state. A wrong shape or dtype raises ValueError.
"""

from __future__ import annotations

from torch import Tensor

from kgen_guard.reference_kernels.recurrence.passes import Native, backward, forward

Results = tuple[Tensor | None, ...]


def _require_axes(**gates: tuple[Tensor, int]) -> None:
    for name, (gate, axes) in gates.items():
        if gate.ndim != axes:
            raise ValueError(f"{name} must have {axes} axes, not shape {list(gate.shape)}")


def linear_attention_backward(
    q: Tensor, k: Tensor, v: Tensor, do: Tensor,
    scale: float | None = None, initial_state: Tensor | None = None, dht: Tensor | None = None,
    *, native: Native | None = None,
) -> Results:  # fmt: skip
    """Return (dq, dk, dv, dh0) of linear attention."""
    gradients = backward(q, k, v, None, None, None, do, scale, initial_state, dht, native=native)
    return *gradients[:3], gradients.dh0


def ssd_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, do: Tensor,
    scale: float | None = None, initial_state: Tensor | None = None, dht: Tensor | None = None,
    *, native: Native | None = None,
) -> Results:  # fmt: skip
    """Return (dq, dk, dv, dg, dh0) of Mamba-2's SSD. g is [B, T, H]."""
    _require_axes(g=(g, 3))
    gradients = backward(q, k, v, g, None, None, do, scale, initial_state, dht, native=native)
    return *gradients[:4], gradients.dh0


def gla_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, do: Tensor,
    scale: float | None = None, initial_state: Tensor | None = None, dht: Tensor | None = None,
    *, native: Native | None = None,
) -> Results:  # fmt: skip
    """Return (dq, dk, dv, dg, dh0) of gated linear attention. g is [B, T, H, K]."""
    _require_axes(g=(g, 4))
    gradients = backward(q, k, v, g, None, None, do, scale, initial_state, dht, native=native)
    return *gradients[:4], gradients.dh0


def gdn_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, do: Tensor,
    scale: float | None = None, initial_state: Tensor | None = None, dht: Tensor | None = None,
    *, native: Native | None = None,
) -> Results:  # fmt: skip
    """Return (dq, dk, dv, dg, dbeta, dh0) of Gated DeltaNet. g and beta are [B, T, H]."""
    _require_axes(g=(g, 3), beta=(beta, 3))
    gradients = backward(q, k, v, g, beta, None, do, scale, initial_state, dht, native=native)
    return *gradients[:5], gradients.dh0


def kda_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, do: Tensor,
    scale: float | None = None, initial_state: Tensor | None = None, dht: Tensor | None = None,
    *, native: Native | None = None,
) -> Results:  # fmt: skip
    """Return (dq, dk, dv, dg, dbeta, dh0) of Kimi Delta Attention. g is [B, T, H, K] and beta [B, T, H]."""
    _require_axes(g=(g, 4), beta=(beta, 3))
    gradients = backward(q, k, v, g, beta, None, do, scale, initial_state, dht, native=native)
    return *gradients[:5], gradients.dh0


def gdn2_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, b: Tensor, w: Tensor, do: Tensor,
    scale: float | None = None, initial_state: Tensor | None = None, dht: Tensor | None = None,
    *, native: Native | None = None,
) -> Results:  # fmt: skip
    """Return (dq, dk, dv, dg, db, dw, dh0) of Gated DeltaNet-2. g and b are [B, T, H, K], and w is [B, T, H, V]."""
    _require_axes(g=(g, 4), b=(b, 4), w=(w, 4))
    gradients = backward(q, k, v, g, b, w, do, scale, initial_state, dht, native=native)
    return *gradients[:6], gradients.dh0


def gdn_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    scale: float | None = None, initial_state: Tensor | None = None, *, native: Native | None = None,
) -> Results:  # fmt: skip
    """Return (o, final_state) of Gated DeltaNet. g and beta are [B, T, H]."""
    _require_axes(g=(g, 3), beta=(beta, 3))
    return forward(q, k, v, g, beta, None, scale, initial_state, None, True, native)[:2]
