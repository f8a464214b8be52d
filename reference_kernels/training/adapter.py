"""Brings a model's tensors to the dtypes and layouts that the kernels take, and runs the recurrence."""

from __future__ import annotations

import torch
from torch import Tensor

from kgen_guard.reference_kernels.training.arguments import check_rank
from kgen_guard.reference_kernels.training.autograd import recurrence
from kgen_guard.reference_kernels.training.l2norm import l2norm

_HALF = (torch.float16, torch.bfloat16)
_FLOAT = (*_HALF, torch.float32)
_DENOMINATOR_EPSILON = 1e-10


def run(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, b: Tensor | None, w: Tensor | None,
    scale: float | None, initial_state: Tensor | None, want_final: bool, state_v_first: bool,
    cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None, backend: str, unit_qk: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    dtype = _working_dtype(q, k, v)
    q, k = l2norm(q, k, dtype) if unit_qk else (_cast(q, dtype), _cast(k, dtype))
    h0 = _state("initial_state", initial_state, "N, HV, V, K" if state_v_first else "N, HV, K, V")
    if state_v_first and h0 is not None:
        h0 = h0.mT
    o, final = recurrence(
        q, k, _cast(v, dtype), _gate(g, torch.float32), _gate(b, dtype), _gate(w, dtype), h0,
        _offsets(cu_seqlens), cu_seqlens_cpu, _scale(scale, q), bool(want_final), backend,
    )  # fmt: skip
    return o, final.mT.contiguous() if state_v_first and final is not None else final


def run_normalised(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, initial_state: Tensor | None, key_sum: Tensor | None,
    want_final: bool, cu_seqlens: Tensor | None, backend: str,
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:  # fmt: skip
    """Linear attention over the sum of its weights, which is the same recurrence with the single value 1.

    Both run in fp32: the numerator alone can overflow fp16, and their gradients largely cancel.
    """
    dtype = _working_dtype(q, k, v)
    q, k, v = q.float(), k.float(), v.float()
    h0 = _state("initial_state", initial_state, "N, HV, K, V")
    z0 = _state("the key sum in initial_state", key_sum, "N, 1, HV, K")
    if z0 is not None:
        if z0.shape[1:] != (1, v.shape[2], q.shape[3]):
            raise ValueError(f"the key sum in initial_state must have shape [N, 1, HV, K], not {list(z0.shape)}")
        z0 = z0.permute(0, 2, 3, 1)
    options = (_offsets(cu_seqlens), None, _scale(scale, q), bool(want_final), backend)
    numerator, final = recurrence(q, k, v, None, None, None, h0, *options)
    denominator, z = recurrence(q, k, v.new_ones((*v.shape[:3], 1)), None, None, None, z0, *options)
    o = (numerator / (denominator + _DENOMINATOR_EPSILON)).to(dtype)
    return o, None if final is None or z is None else (final, z.permute(0, 3, 1, 2))


def _working_dtype(q: Tensor, k: Tensor, v: Tensor) -> torch.dtype:
    """As for a matmul: autocast's dtype if it is on, and otherwise the one that the inputs share."""
    if q.dtype in _FLOAT and k.dtype in _FLOAT and v.dtype in _FLOAT:
        device = "cuda" if q.is_cuda else "cpu"
        if torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
        if q.dtype == k.dtype == v.dtype:
            return q.dtype
    found = f"{q.dtype}, {k.dtype} and {v.dtype}"
    raise ValueError(f"q, k and v must be fp32, fp16 or bf16, and of one dtype outside autocast, not {found}")


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _gate(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Widens a half type other than `dtype`, which is exact. The kernels refuse whatever else is wrong."""
    return x.float() if x is not None and x.dtype != dtype and x.dtype in _HALF else x


def _state(name: str, state: Tensor | None, axes: str) -> Tensor | None:
    if state is not None:
        check_rank(name, state, axes)
    return _gate(state, torch.float32)


def _offsets(cu_seqlens: Tensor | None) -> Tensor | None:
    if cu_seqlens is not None:
        check_rank("cu_seqlens", cu_seqlens, "N + 1")
    return cu_seqlens


def _scale(scale: float | None, q: Tensor) -> float:
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise ValueError("scale gets no gradient: multiply q by a learned scale instead")
    return float(q.shape[3] ** -0.5 if scale is None else scale)
