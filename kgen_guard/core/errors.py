"""The exceptions that cross package boundaries."""

from kgen_guard.core.records import ReasonCode

OUT_OF_MEMORY = "the GPU ran out of memory"


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the GPU is full. torch's allocator, the driver, Triton and cuBLAS each word it differently."""
    said = ("CUDA out of memory", "CUDA error: out of memory", "[CUDA]: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return type(error).__name__ == "OutOfMemoryError" or any(words in str(error) for words in said)


class UsageError(ValueError):
    """The caller asked for something that cannot be done. The message is one line naming the cause."""


class VerifierError(RuntimeError):
    """The verifier or its environment failed. Never the candidate's fault."""

    def __init__(self, message: str, code: ReasonCode = "verifier_fault") -> None:
        super().__init__(message)
        self.code = code
