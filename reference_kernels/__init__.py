"""Gold kernels: for each built-in op, one self-contained Triton file that passes every gate."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kgen_guard.reference_kernels.dispatch import gdn_backward

__all__ = ["gdn_backward"]

_MODULES = {"gdn_backward": "gdn", "matmul": "tiled_matmul", "softmax": "online_softmax"}


def gold_source(op_name: str) -> str:
    return Path(__file__).with_name(f"{_MODULES[op_name]}.py").read_text(encoding="utf-8")


def __getattr__(name: str) -> object:
    """Load on first use, so that reading a kernel's source does not import torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.dispatch"), name)
