"""The exceptions that cross package boundaries."""


class UsageError(ValueError):
    """The caller asked for something that cannot be done. The message is one line naming the cause."""


class VerifierError(RuntimeError):
    """The verifier or its environment failed. Never the candidate's fault."""
