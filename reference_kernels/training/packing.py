"""Checks the values of `cu_seqlens`, waiting for the GPU as rarely as possible."""

from __future__ import annotations

import weakref
from itertools import pairwise

import torch
from torch import Tensor

# By id, for each live GPU tensor found to be in order: its version then, and its last offset.
_CHECKED: dict[int, tuple[int | None, int]] = {}


def check_offsets(cu_seqlens: Tensor, on_host: Tensor | None, tokens: int) -> None:
    if cu_seqlens.ndim != 1 or cu_seqlens.numel() == 0 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        found = f"{cu_seqlens.dtype} of shape {list(cu_seqlens.shape)}"
        raise ValueError(f"cu_seqlens must be int32 or int64 of shape [N + 1], not {found}")
    if on_host is not None:
        if not on_host.is_cpu or on_host.shape != cu_seqlens.shape:
            found = f"shape {list(on_host.shape)} on {on_host.device}"
            raise ValueError(f"cu_seqlens_cpu must be a copy of cu_seqlens on the CPU, but has {found}")
        end = _last_offset(on_host)
    elif not cu_seqlens.is_cuda:
        end = _last_offset(cu_seqlens)
    elif torch.cuda.is_current_stream_capturing():
        return
    else:
        end = remembered_last_offset(cu_seqlens)
    if end > tokens:
        raise ValueError(f"cu_seqlens ends at {end}, but there are only T = {tokens} tokens")


def remembered_last_offset(cu_seqlens: Tensor) -> int:
    """Reads the tensor once for each version of it. A tensor made in inference mode has no version."""
    key, version = id(cu_seqlens), None if cu_seqlens.is_inference() else cu_seqlens._version
    known = _CHECKED.get(key)
    if known is not None and known[0] == version:
        return known[1]
    end = _last_offset(cu_seqlens)
    if known is None:
        weakref.finalize(cu_seqlens, _CHECKED.pop, key, None)
    _CHECKED[key] = version, end
    return end


def _last_offset(cu_seqlens: Tensor) -> int:
    offsets: list[int] = cu_seqlens.tolist()
    if offsets[0] < 0:
        raise ValueError(f"cu_seqlens starts at {offsets[0]}, below 0")
    for index, (start, end) in enumerate(pairwise(offsets)):
        if end < start:
            raise ValueError(f"cu_seqlens must not decrease, but sequence {index} runs from {start} to {end}")
    return offsets[-1]
