"""The ways in which an emulated launch stops early.

They derive from BaseException, so that a candidate's `except Exception` cannot swallow them.
"""

from typing import Any

from numpy.typing import NDArray


class Divergence(BaseException):
    """Programs running in lockstep disagree on a branch. `keys` holds each program's choice."""

    def __init__(self, keys: NDArray[Any]) -> None:
        self.keys = keys


class EmulatorGap(BaseException):
    """The kernel is valid Triton that the emulator cannot run, or cannot run in time."""
