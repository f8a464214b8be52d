"""A twelve-gate verifier and repair loop for GPU kernels written by language models."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kgen_guard.core.errors import UsageError
    from kgen_guard.core.records import Report
    from kgen_guard.gates.custom import CustomGate
    from kgen_guard.integrations.reward import Reward
    from kgen_guard.integrations.testing import assert_verified
    from kgen_guard.integrations.tools import Tools
    from kgen_guard.loop import LoopResult, repair_loop
    from kgen_guard.ops.loaders.function import define_op
    from kgen_guard.pool.api import Pool, verify_async
    from kgen_guard.verifier.api import verify

__version__ = "0.1.0"
__all__ = ["CustomGate", "LoopResult", "Report", "UsageError", "define_op", "repair_loop", "verify"]
__all__ += ["Pool", "Reward", "Tools", "assert_verified", "verify_async"]

_HOMES = {
    "CustomGate": "gates.custom",
    "LoopResult": "loop",
    "Report": "core.records",
    "UsageError": "core.errors",
    "define_op": "ops.loaders.function",
    "repair_loop": "loop",
    "verify": "verifier.api",
    "Pool": "pool.api",
    "Reward": "integrations.reward",
    "Tools": "integrations.tools",
    "assert_verified": "integrations.testing",
    "verify_async": "pool.api",
}


def __getattr__(name: str) -> object:
    """Load on first use, so that importing the package loads neither torch nor a provider SDK."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
