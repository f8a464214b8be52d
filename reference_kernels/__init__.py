"""Gold kernels: for the built-in ops, self-contained Triton code that passes every gate."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from kgen_guard.reference_kernels.excerpts import excerpt

if TYPE_CHECKING:
    from kgen_guard.reference_kernels.choice import choose_backend
    from kgen_guard.reference_kernels.dispatch import (
        gdn2_backward,
        gdn_backward,
        gdn_forward,
        gla_backward,
        kda_backward,
        linear_attention_backward,
        ssd_backward,
    )
    from kgen_guard.reference_kernels.training import (
        chunk_gated_delta_rule,
        chunk_gdn2,
        chunk_gla,
        chunk_kda,
        chunk_linear_attn,
        chunk_simple_gla,
        patch_transformers,
    )

__all__ = [
    "choose_backend",
    "chunk_gated_delta_rule",
    "chunk_gdn2",
    "chunk_gla",
    "chunk_kda",
    "chunk_linear_attn",
    "chunk_simple_gla",
    "gdn2_backward",
    "gdn_backward",
    "gdn_forward",
    "gla_backward",
    "kda_backward",
    "linear_attention_backward",
    "patch_transformers",
    "ssd_backward",
]

_MODULES = {
    **{name: "recurrence/members" for name in __all__ if name.endswith(("_backward", "_forward"))},
    "matmul": "tiled_matmul",
    "softmax": "online_softmax",
    **dict.fromkeys(("attention", "flash_attention"), "attention"),
    **dict.fromkeys(("layernorm", "layernorm_backward", "rmsnorm", "l2norm"), "norms"),
    **dict.fromkeys(("sum", "cumsum", "cross_entropy"), "reductions"),
    **dict.fromkeys(("gelu", "silu", "relu", "leaky_relu", "elu", "sigmoid", "tanh"), "activations"),
}
GOLD_OPS = tuple(_MODULES)
"""The built-in ops that have a gold kernel."""


def gold_source(op_name: str) -> str:
    """Return a candidate for the op, with nothing in it that the op does not need."""
    return excerpt(Path(__file__).parent / f"{_MODULES[op_name]}.py", op_name)


def native_source(op_name: str) -> str:
    """Return a candidate for a recurrence that runs the native kernels, and refuses what those do not take."""
    text = excerpt(Path(__file__).parent / "native/candidate.py", "natively", op_name)
    return f"{text}\n\n{op_name} = natively({op_name})\n"


def __getattr__(name: str) -> object:
    """Load on first use, so that reading a kernel's source does not import torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "training" if name.startswith(("chunk_", "patch_")) else "dispatch"
    return getattr(import_module(f"{__name__}.{module}"), name)
