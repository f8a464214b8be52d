# mypy: disable-error-code="untyped-decorator"
"""Gated DeltaNet backward in fp32: one Triton program for each sequence and head, a chunk at a time.

In a chunk that starts from state S, the corrections u_t that the tokens write solve a triangular system,

    (I + beta * mix) u = beta * (v - head * (k @ S)),    mix[i, j] = exp(g[j+1] + ... + g[i]) * (k_i . k_j)

with j < i, and head[i] = exp(g[0] + ... + g[i]). The first kernel saves each chunk's S and that system's
inverse. The second walks back through the chunks with the state's gradient. Value channels do not
interact, so they are taken a block at a time, each launch adding its share to dq, dk, dg and dbeta.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG_CHUNK = tl.constexpr(5)
CHUNK, BLOCK_K, BLOCK_V = 2**LOG_CHUNK.value, 128, 32
PRECISION = tl.constexpr("tf32x3")


@triton.jit(do_not_specialize=["v0", "T", "H", "K", "V"])
def replay_kernel(
    k_ptr: tl.tensor, v_ptr: tl.tensor, g_ptr: tl.tensor, beta_ptr: tl.tensor, h0_ptr: tl.tensor,
    states_ptr: tl.tensor, solves_ptr: tl.tensor,
    v0: tl.tensor, T: tl.tensor, H: tl.tensor, K: tl.tensor, V: tl.tensor,
    C: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    bh = tl.program_id(0).to(tl.int64)
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    kr, kc, vc = tl.arange(0, BK)[:, None], tl.arange(0, BK)[None, :], tl.arange(0, BV)[None, :]
    first, n_chunks = bh // H * T * H + bh % H, (T + C - 1) // C
    k_cols, v_cols = kc < K, v0 + vc < V

    S = tl.load(h0_ptr + (bh * K + kr) * V + v0 + vc, mask=(kr < K) & v_cols, other=0.0)
    for c in range(n_chunks):
        t = c * C + i
        row, valid = first + t.to(tl.int64) * H, t < T
        k = tl.load(k_ptr + row * K + kc, mask=valid & k_cols, other=0.0)
        v = tl.load(v_ptr + row * V + v0 + vc, mask=valid & v_cols, other=0.0)
        g = tl.load(g_ptr + row, mask=valid, other=0.0)
        beta = tl.load(beta_ptr + row, mask=valid, other=0.0)

        # Each span of g is summed by itself: a difference of two running sums would lose digits.
        spans = tl.cumsum(tl.where(i > j, g, 0.0), 0)
        head = tl.exp(tl.sum(tl.where(i >= j, tl.trans(g), 0.0), 1))[:, None]
        tail = tl.exp(tl.sum(tl.where(i < j, tl.trans(g), 0.0), 1))[:, None]
        kk = tl.dot(k, tl.trans(k), input_precision=PRECISION)
        system = tl.where(i > j, beta * tl.exp(spans) * kk, 0.0)

        # Invert I + system in diagonal blocks of 2, 4, ..., C.
        solve = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -system, 0.0))
        for level in range(1, LOG_CHUNK):
            step = tl.dot(tl.where((i ^ j) >> level == 1, system, 0.0), solve, input_precision=PRECISION)
            solve -= tl.dot(solve, step, input_precision=PRECISION)

        saved = bh * n_chunks + c
        tl.store(states_ptr + saved * BK * BV + kr * BV + vc, S)
        tl.store(solves_ptr + saved * C * C + i * C + j, solve)
        error = v - head * tl.dot(k, S, input_precision=PRECISION)
        u = tl.dot(solve, beta * error, input_precision=PRECISION)
        S = tl.exp(tl.sum(g)) * S + tl.dot(tl.trans(k), tail * u, input_precision=PRECISION)


@triton.jit(do_not_specialize=["v0", "T", "H", "K", "V"])
def backward_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, g_ptr: tl.tensor, beta_ptr: tl.tensor,
    do_ptr: tl.tensor, dht_ptr: tl.tensor, states_ptr: tl.tensor, solves_ptr: tl.tensor,
    dq_ptr: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor, dg_ptr: tl.tensor, dbeta_ptr: tl.tensor,
    dh0_ptr: tl.tensor, scale: tl.tensor,
    v0: tl.tensor, T: tl.tensor, H: tl.tensor, K: tl.tensor, V: tl.tensor,
    C: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    bh = tl.program_id(0).to(tl.int64)
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    kr, kc, vc = tl.arange(0, BK)[:, None], tl.arange(0, BK)[None, :], tl.arange(0, BV)[None, :]
    first, n_chunks = bh // H * T * H + bh % H, (T + C - 1) // C
    k_cols, v_cols = kc < K, v0 + vc < V
    state_at, state_mask = (bh * K + kr) * V + v0 + vc, (kr < K) & v_cols

    dS = tl.load(dht_ptr + state_at, mask=state_mask, other=0.0)
    for back in range(n_chunks):
        c = n_chunks - 1 - back
        t = c * C + i
        row, valid = first + t.to(tl.int64) * H, t < T
        k_at, k_mask, v_at, v_mask = row * K + kc, valid & k_cols, row * V + v0 + vc, valid & v_cols
        q = tl.load(q_ptr + k_at, mask=k_mask, other=0.0)
        k = tl.load(k_ptr + k_at, mask=k_mask, other=0.0)
        v = tl.load(v_ptr + v_at, mask=v_mask, other=0.0)
        do = tl.load(do_ptr + v_at, mask=v_mask, other=0.0) * scale
        g = tl.load(g_ptr + row, mask=valid, other=0.0)
        beta = tl.load(beta_ptr + row, mask=valid, other=0.0)
        saved = bh * n_chunks + c
        S = tl.load(states_ptr + saved * BK * BV + kr * BV + vc)
        solve = tl.load(solves_ptr + saved * C * C + i * C + j)

        decay = tl.where(i >= j, tl.exp(tl.cumsum(tl.where(i > j, g, 0.0), 0)), 0.0)
        head = tl.exp(tl.sum(tl.where(i >= j, tl.trans(g), 0.0), 1))[:, None]
        tail = tl.exp(tl.sum(tl.where(i < j, tl.trans(g), 0.0), 1))[:, None]
        total = tl.exp(tl.sum(g))

        # The chunk's forward pass again.
        attn = decay * tl.dot(q, tl.trans(k), input_precision=PRECISION)
        mix = tl.where(i > j, decay * tl.dot(k, tl.trans(k), input_precision=PRECISION), 0.0)
        recalled = head * tl.dot(k, S, input_precision=PRECISION)
        u = tl.dot(solve, beta * (v - recalled), input_precision=PRECISION)

        # Back through the outputs, the next state and the triangular system.
        du_state = tail * tl.dot(k, dS, input_precision=PRECISION)
        du = du_state + tl.dot(tl.trans(attn), do, input_precision=PRECISION)
        drhs = tl.dot(tl.trans(solve), du, input_precision=PRECISION)
        dv = beta * drhs
        dattn = tl.dot(do, tl.trans(u), input_precision=PRECISION)
        dsystem = tl.where(i > j, -tl.dot(drhs, tl.trans(u), input_precision=PRECISION), 0.0)
        dbeta = (tl.sum(drhs * (v - recalled), 1) + tl.sum(dsystem * mix, 1))[:, None]
        dqk, dkk = decay * dattn, beta * decay * dsystem

        dq = tl.dot(head * do, tl.trans(S), input_precision=PRECISION)
        dhead = tl.sum(dq * q, 1) - tl.sum(dv * recalled, 1)
        dq += tl.dot(dqk, k, input_precision=PRECISION)
        tl.store(dq_ptr + k_at, tl.load(dq_ptr + k_at, mask=k_mask, other=0.0) + dq, mask=k_mask)
        dk = tl.dot(tl.trans(dqk), q, input_precision=PRECISION)
        dk += tl.dot(dkk + tl.trans(dkk), k, input_precision=PRECISION)
        dk += tl.dot(tail * u, tl.trans(dS), input_precision=PRECISION)
        dk -= tl.dot(head * dv, tl.trans(S), input_precision=PRECISION)
        tl.store(dk_ptr + k_at, tl.load(dk_ptr + k_at, mask=k_mask, other=0.0) + dk, mask=k_mask)

        # g[t] is part of head[i] for i >= t, of tail[j] for j < t, and of decay[i, j] for both.
        dspans = tl.where(i > j, dattn * attn + beta * dsystem * mix, 0.0)
        later = tl.cumsum(dspans, 0, reverse=True) + tl.sum(du_state * u, 1)[None, :]
        dg = tl.sum(tl.where(j < i, later, dhead[None, :]), 1)[:, None] + total * tl.sum(S * dS)

        tl.store(dv_ptr + v_at, dv, mask=v_mask)
        tl.store(dg_ptr + row, tl.load(dg_ptr + row, mask=valid, other=0.0) + dg, mask=valid)
        tl.store(dbeta_ptr + row, tl.load(dbeta_ptr + row, mask=valid, other=0.0) + dbeta, mask=valid)
        dS = total * dS + tl.dot(tl.trans(q), head * do, input_precision=PRECISION)
        dS -= tl.dot(tl.trans(k), head * dv, input_precision=PRECISION)
    tl.store(dh0_ptr + state_at, dS, mask=state_mask)


def fp32_copy(x: Tensor) -> Tensor:
    """Contiguous and aligned, so that each kernel is compiled once whatever the inputs."""
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def gdn_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    do: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    dht: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    (B, T, H, K), V, dtype = q.shape, v.shape[-1], q.dtype
    if K > BLOCK_K:
        raise ValueError(f"K must be at most {BLOCK_K}, not {K}")
    scale = K**-0.5 if scale is None else float(scale)
    q, k, v, g, beta, do = (fp32_copy(x) for x in (q, k, v, g, beta, do))
    h0 = q.new_zeros(B, H, K, V) if initial_state is None else fp32_copy(initial_state)
    dht = q.new_zeros(B, H, K, V) if dht is None else fp32_copy(dht)

    dq, dk, dg, dbeta = (torch.zeros_like(x) for x in (q, k, g, beta))
    dv, dh0 = torch.empty_like(v), torch.empty_like(h0)
    states = q.new_empty(B * H, triton.cdiv(T, CHUNK), BLOCK_K, BLOCK_V)
    solves = q.new_empty(B * H, triton.cdiv(T, CHUNK), CHUNK, CHUNK)
    for v0 in range(0, V, BLOCK_V):
        sizes = (v0, T, H, K, V, CHUNK, BLOCK_K, BLOCK_V)
        replay_kernel[(B * H,)](k, v, g, beta, h0, states, solves, *sizes, num_warps=8, num_stages=1)
        backward_kernel[(B * H,)](
            q, k, v, g, beta, do, dht, states, solves, dq, dk, dv, dg, dbeta, dh0, scale, *sizes,
            num_warps=8, num_stages=1,
        )  # fmt: skip
    return (
        dq.to(dtype),
        dk.to(dtype),
        dv.to(dtype),
        dg,
        dbeta.to(dtype),
        None if initial_state is None else dh0,
    )
