"""What a task promises a kernel, and what it demands."""

from dataclasses import dataclass

from kgen_guard.core.records import DType


@dataclass(frozen=True)
class Contract:
    """The defaults are those of an op. A kernel may refuse what is not promised, but may never answer wrongly."""

    dtypes: tuple[DType, ...] = ("fp32", "fp16", "bf16")
    """The dtypes that a kernel must accept, the task's own first and the fastest last."""
    strided_inputs: bool = True
    """Whether a kernel must accept inputs that are not contiguous."""
    declared_ranges: bool = True
    """Whether the task states the valid sizes and values. If not, they are inferred from its code, and probes
    stay closer to the sizes and values that it uses."""
    torch_layers: bool = False
    """Whether a kernel may leave some of the reference's layers to torch and other libraries."""
