"""The six members of the family, with the parameters of flash-linear-attention 0.6.2 in its order.

`chunk_size`, `chunk_indices`, `disable_recompute`, `safe_gate`, `use_graph` and `max_num_seqs` only choose among that
library's kernels. They have no effect here, and neither has an unknown keyword. `backend` chooses the implementation.
"""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from kgen_guard.reference_kernels.training.activations import constant_decay, log_decay, write_strength
from kgen_guard.reference_kernels.training.adapter import run, run_normalised
from kgen_guard.reference_kernels.training.arguments import check_chunk_size, check_keywords, check_qkv, check_rank

Backend = Literal["auto", "triton", "native"]


def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
    *,
    backend: Backend = "auto",
    **keywords: object,
) -> tuple[Tensor, Tensor | tuple[Tensor, Tensor] | None]:
    """Linear attention. With `normalize`, a state is a pair: the matrix, and the sum of the keys as [N, 1, HV, K]."""
    check_keywords("chunk_linear_attn", keywords)
    check_qkv(q, k, v)
    key_sum = None
    if isinstance(initial_state, tuple):
        if not normalize or len(initial_state) != 2:
            raise ValueError("initial_state must be a tensor or, with normalize=True, a pair (state, key sum)")
        initial_state, key_sum = initial_state
    if normalize:
        return run_normalised(q, k, v, scale, initial_state, key_sum, output_final_state, cu_seqlens, backend)
    return run(q, k, v, None, None, None, scale, initial_state, output_final_state, False, cu_seqlens, None, backend)


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int | None = None,
    backend: Backend = "auto",
    **keywords: object,
) -> tuple[Tensor, Tensor | None]:
    """SSD (Mamba-2): a log-decay for each head, given for every token as `g` or once as `g_gamma`."""
    check_keywords("chunk_simple_gla", keywords)
    check_chunk_size(chunk_size)
    check_qkv(q, k, v)
    if g_gamma is not None:
        if g is not None:
            raise ValueError("pass g or g_gamma, not both")
        g = constant_decay(g_gamma, v)
    elif g is not None:
        check_rank("g", g, "B, T, HV")
    return run(
        q, k, v, g, None, None, scale, initial_state, output_final_state, state_v_first,
        cu_seqlens, cu_seqlens_cpu, backend,
    )  # fmt: skip


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
    *,
    backend: Backend = "auto",
    **keywords: object,
) -> tuple[Tensor, Tensor | None]:
    """Gated linear attention: a log-decay for each key channel."""
    check_keywords("chunk_gla", keywords, return_intermediate_states=return_intermediate_states)
    check_qkv(q, k, v)
    check_rank("g", g, "B, T, HV, K")
    return run(
        q, k, v, g, None, None, scale, initial_state, output_final_state, state_v_first,
        cu_seqlens, cu_seqlens_cpu, backend,
    )  # fmt: skip


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int | None = None,
    backend: Backend = "auto",
    **keywords: object,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet: the delta rule with a log-decay for each head, or with none if `g` is None."""
    state_v_first = bool(keywords.pop("transpose_state_layout", False)) or state_v_first
    check_keywords(
        "chunk_gated_delta_rule", keywords, cp_context=cp_context, return_intermediate_states=return_intermediate_states
    )
    check_chunk_size(chunk_size)
    check_qkv(q, k, v)
    check_rank("beta", beta, "B, T, HV")
    if g is not None:
        check_rank("g", g, "B, T, HV")
        g = log_decay(g, use_gate_in_kernel, A_log, dt_bias)
    elif use_gate_in_kernel or A_log is not None or dt_bias is not None:
        raise ValueError("use_gate_in_kernel, A_log and dt_bias need g")
    else:
        g = beta.new_zeros(beta.shape).float()
    beta = write_strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return run(
        q, k, v, g, beta, None, scale, initial_state, output_final_state, state_v_first,
        cu_seqlens, cu_seqlens_cpu, backend, use_qk_l2norm_in_kernel,
    )  # fmt: skip


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int | None = None,
    backend: Backend = "auto",
    **keywords: object,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention: the delta rule with a log-decay for each key channel."""
    state_v_first = bool(keywords.pop("transpose_state_layout", False)) or state_v_first
    check_keywords("chunk_kda", keywords, cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    check_chunk_size(chunk_size)
    check_qkv(q, k, v)
    check_rank("g", g, "B, T, HV, K")
    check_rank("beta", beta, "B, T, HV")
    g = log_decay(g, use_gate_in_kernel, A_log, dt_bias, lower_bound)
    beta = write_strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return run(
        q, k, v, g, beta, None, scale, initial_state, output_final_state, state_v_first,
        cu_seqlens, cu_seqlens_cpu, backend, use_qk_l2norm_in_kernel,
    )  # fmt: skip


def chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cp_context: object = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int | None = None,
    backend: Backend = "auto",
    **keywords: object,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet 2: KDA with an erase gate `b` for each key channel and a write gate `w` for each value channel."""
    state_v_first = bool(keywords.pop("transpose_state_layout", False)) or state_v_first
    check_keywords("chunk_gdn2", keywords, cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    check_chunk_size(chunk_size)
    check_qkv(q, k, v)
    check_rank("g", g, "B, T, HV, K")
    check_rank("b", b, "B, T, HV, K")
    check_rank("w", w, "B, T, HV, V")
    g = log_decay(g, use_gate_in_kernel, A_log, dt_bias, lower_bound)
    return run(
        q, k, v, g, b, w, scale, initial_state, output_final_state, state_v_first,
        cu_seqlens, cu_seqlens_cpu, backend, use_qk_l2norm_in_kernel,
    )  # fmt: skip
