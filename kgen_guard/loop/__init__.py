"""The repair loop: ask a model for a kernel, verify it, and feed the findings back."""

from kgen_guard.loop.records import LoopResult
from kgen_guard.loop.start import repair_loop

__all__ = ["LoopResult", "repair_loop"]
