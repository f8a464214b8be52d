"""Refuses what the training functions cannot honour, by name."""

from __future__ import annotations

from torch import Tensor

_ADVICE = {
    "cp_context": "there is no context parallelism",
    "head_first": "inputs are always [B, T, H, ...]",
    "max_num_seqs": "the number of sequences is taken from cu_seqlens",
    "return_intermediate_states": "only the final state can be returned",
    "transpose_state_layout": "pass state_v_first",
    "use_graph": "there is no separate mode for CUDA graphs",
}


class UnsupportedArgumentError(TypeError):
    """An unknown keyword, or an option of flash-linear-attention that the gold kernels lack."""

    @property
    def argument(self) -> str:
        return str(self).split("`")[1]


def refuse(function: str, unknown: dict[str, object], **unsupported: object) -> None:
    """Raises for any unknown keyword, and for any unsupported option that is not off."""
    for name, value in unsupported.items():
        if value is not None and value is not False:
            raise _refusal(function, name)
    for name in unknown:
        raise _refusal(function, name)


def _refusal(function: str, name: str) -> UnsupportedArgumentError:
    return UnsupportedArgumentError(f"{function} does not support `{name}`: {_ADVICE.get(name, 'unknown argument')}")


def check_chunk_size(chunk_size: int | None) -> None:
    """The kernels choose their own chunks. This catches a value that was meant for another parameter."""
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive integer, not {chunk_size!r}")


def check_rank(name: str, x: object, axes: str) -> None:
    """The kernels tell the members apart by their gates' ranks, so a wrong rank would run another member."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor of shape [{axes}], not {type(x).__name__}")
    if x.ndim != axes.count(",") + 1:
        raise ValueError(f"{name} must have shape [{axes}], not {list(x.shape)}")


def check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_rank("q", q, "B, T, H, K")
    check_rank("k", k, "B, T, H, K")
    check_rank("v", v, "B, T, HV, V")
    if q.shape[3] == 0:
        raise ValueError("q has head size K = 0")
