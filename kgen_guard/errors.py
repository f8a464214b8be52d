"""The exceptions that cross package boundaries."""

OUT_OF_MEMORY = "the GPU ran out of memory"
"""Part of the reason of every report that is inconclusive for lack of room."""


class UsageError(ValueError):
    """The caller asked for something that cannot be done. The message is one line naming the cause."""


class VerifierError(RuntimeError):
    """The verifier or its environment failed. Never the candidate's fault."""
