"""The ways in which an emulated launch stops early.

They derive from BaseException, so that a candidate's `except Exception` cannot swallow them.
"""

from typing import Any

from numpy.typing import NDArray


class Divergence(BaseException):
    """Programs running in lockstep disagree on a branch. `keys` holds each program's choice."""

    def __init__(self, keys: NDArray[Any]) -> None:
        self.keys = keys


class CannotRun(BaseException):
    """The candidate may well be right, but this machine cannot run it."""


class TooSlow(CannotRun):
    """The emulator ran out of time on a launch that was still making progress."""
