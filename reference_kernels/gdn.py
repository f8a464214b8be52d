# mypy: disable-error-code="untyped-decorator"
"""The backward pass of the gated delta rule (Gated DeltaNet), chunked for tensor cores.

Per sequence and head (a "stream"), with a state S of shape [K, V], the forward pass is

    S <- exp(g_t) S;    u_t = beta_t (v_t - S^T k_t);    S <- S + k_t u_t^T;    o_t = scale S^T q_t

Take a chunk of 64 tokens as the rows of Q, K, V and dO. It starts from state S and ends in S'. With G the
running sum of g inside the chunk, `*` elementwise (a vector scales rows), and juxtaposition a product:

    from_start_i = exp(G_i)        to_end_j = exp(G_last - G_j)        whole = exp(G_last)
    decay_ij     = exp(G_i - G_j) for i >= j, else 0
    scores       = scale decay * (Q K^T)
    overlap      = decay * (K K^T), below the diagonal only
    inverse      = (I + beta * overlap)^-1                              the WY representation
    carry        = inverse^T (to_end * K)
    readout      = (scores inverse)^T

None of that involves a state, so `_prepare` does all chunks at once. `_scan_states` walks forwards:

    written = beta * (V - from_start * (K S))
    updates = inverse written                                           the rows u_t
    S'      = whole S + carry^T written

`_scan_state_gradients` walks backwards:

    dwritten = readout dO + carry dS'
    dV       = beta * dwritten
    dS       = whole dS' + Q^T (scale from_start * dO) - K^T (from_start * dV)

`_chunk_gradients` then finishes all chunks at once. The gradient through the inverse needs no further
solve, because d(M^-1) = -M^-1 dM M^-1 and both factors are already inside dwritten and updates:

    dqk = scale decay * (dO updates^T)
    dkk = -decay * (dV updates^T), below the diagonal only
    dQ  = dqk K + scale from_start * (dO S^T)
    dK  = dqk^T Q + (dkk + dkk^T) K + to_end * (updates dS'^T) - from_start * (dV S^T)

dbeta_t is dwritten_t . (v_t - what the state held for k_t). dg_t is the sum of the terms whose decay spans
token t. Terms with no decay in them, which would swamp it under strong decay, never enter that sum.

Precision. Sums and the running states are fp32. fp32 and fp16 inputs are multiplied as three TF32
products, which is as accurate as fp32. bf16 inputs use bf16 products: `carry`, `written` and the saved
states are rounded once, and every other intermediate enters as a high and a low half, because sums of
them telescope when keys repeat.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_HEAD_SIZE = 128
LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(1 << LEVELS.value)

# Streams are processed in groups, so that the scratch tensors stay below this size.
_SCRATCH_BYTES = 4 << 30
_RUNTIME_SIZES = ["first_stream", "length", "heads"]

# Launch options by the dtype that the kernels read.
_PREPARE = {
    torch.bfloat16: {"num_warps": 4, "num_stages": 1, "BK": 64},
    torch.float32: {"num_warps": 4, "num_stages": 1, "BK": 32},
}
_SCAN = {
    torch.bfloat16: {"num_warps": 4, "num_stages": 3, "BV": 64},
    torch.float32: {"num_warps": 8, "num_stages": 1, "BV": 32},
}
_MOST_SCAN_STAGES = {9: 3, 10: 2}  # What shared memory holds, by major compute capability; elsewhere 1.
_GRADIENTS = {
    torch.bfloat16: {"num_warps": 4, "num_stages": 3, "BK": 32, "BV": 32},
    torch.float32: {"num_warps": 4, "num_stages": 1, "BK": 32, "BV": 32},
}


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor | None, FP32: tl.constexpr) -> tl.tensor:
    """acc + a b. Unless FP32, the products are bf16, and an fp32 operand is split into two halves."""
    if FP32:
        acc = tl.dot(a, b, acc, input_precision="tf32x3")
    else:
        a_high, b_high = a.to(tl.bfloat16), b.to(tl.bfloat16)
        if a.dtype == tl.float32:
            acc = tl.dot((a - a_high.to(tl.float32)).to(tl.bfloat16), b_high, acc)
        if b.dtype == tl.float32:
            acc = tl.dot(a_high, (b - b_high.to(tl.float32)).to(tl.bfloat16), acc)
        acc = tl.dot(a_high, b_high, acc)
    return acc


@triton.jit
def _store_halves(ptr: tl.tensor, x: tl.tensor, V: tl.constexpr, FP32: tl.constexpr) -> None:
    """Store a tile of a [CHUNK, V] matrix: as it is if FP32, or else its bf16 halves, one matrix each."""
    if FP32:
        tl.store(ptr, x)
    else:
        high = x.to(tl.bfloat16)
        tl.store(ptr, high)
        tl.store(ptr + CHUNK * V, (x - high.to(tl.float32)).to(tl.bfloat16))


@triton.jit
def _tokens(stream: tl.tensor, chunk: tl.tensor, length: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's 64-bit indices into a [B, T, H] tensor, and which of them lie inside the sequence."""
    times = chunk * CHUNK + tl.arange(0, CHUNK)
    return (stream // heads * length + times) * heads + stream % heads, times < length


@triton.jit
def _decays(g: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """from_start, to_end and decay."""
    rows = tl.arange(0, CHUNK)
    # The running sum is float64, or a weak decay after strong ones would drown in its rounding. The
    # floor changes no fp32 exponential, keeps NaN, and makes g = -inf a plain reset of the state.
    g = tl.where(g < -128.0, -128.0, g).to(tl.float64)
    running = tl.cumsum(g, 0)
    spans = (running[:, None] - running[None, :]).to(tl.float32)
    decay = tl.exp(tl.where(rows[:, None] >= rows[None, :], spans, float("-inf")))
    return tl.exp(running.to(tl.float32)), tl.exp((tl.sum(g, 0) - running).to(tl.float32)), decay


@triton.jit
def _invert(lower: tl.tensor, FP32: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1 for a strictly lower triangular matrix, doubling the inverted diagonal blocks.

    Each step is [[A, 0], [C, B]]^-1 = [[A^-1, 0], [-B^-1 C A^-1, B^-1]]. Unlike the powers in a Neumann
    series, these blocks stay of order one when keys repeat, so fp16 has the range for them.
    """
    rows = tl.arange(0, CHUNK)
    apart = rows[:, None] ^ rows[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where(apart >> level == 1, lower, 0.0)
        if FP32:
            left = tl.dot(inverse, corners, input_precision="tf32x3")
            inverse -= tl.dot(left, inverse, input_precision="tf32x3")
        else:
            blocks = inverse.to(tl.float16)
            inverse -= tl.dot(tl.dot(blocks, corners.to(tl.float16)).to(tl.float16), blocks)
    return inverse


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def _prepare(
    q_ptr: tl.tensor, k_ptr: tl.tensor, g_ptr: tl.tensor, beta_ptr: tl.tensor,
    gates_ptr: tl.tensor, inverse_ptr: tl.tensor, readout_ptr: tl.tensor, carry_ptr: tl.tensor,
    scale: tl.tensor, first_stream: tl.tensor, length: tl.tensor, heads: tl.tensor,
    K: tl.constexpr, FP32: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """One program a chunk: everything that does not depend on a state."""
    slot = tl.program_id(0).to(tl.int64)
    chunks = (length - 1) // CHUNK + 1
    tokens, live = _tokens(first_stream + slot // chunks, slot % chunks, length, heads)
    rows, keys = tl.arange(0, CHUNK), tl.arange(0, BK)
    key_tile = tokens[:, None] * K + keys[None, :]
    square = slot * CHUNK * CHUNK + (rows[:, None] * CHUNK + rows[None, :])

    qk = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    kk = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    for start in range(0, K, BK):
        q = tl.load(q_ptr + start + key_tile, live[:, None], 0.0)
        k = tl.load(k_ptr + start + key_tile, live[:, None], 0.0)
        qk = _dot(q, tl.trans(k), qk, FP32)
        kk = _dot(k, tl.trans(k), kk, FP32)

    beta = tl.load(beta_ptr + tokens, live, 0.0).to(tl.float32)
    from_start, to_end, decay = _decays(tl.load(g_ptr + tokens, live, 0.0))
    tl.store(gates_ptr + slot * 2 * CHUNK + rows, from_start)
    tl.store(gates_ptr + slot * 2 * CHUNK + CHUNK + rows, beta)

    scores = scale * decay * qk
    inverse = _invert(tl.where(rows[:, None] > rows[None, :], beta[:, None] * decay * kk, 0.0), FP32)
    tl.store(inverse_ptr + square, inverse)
    tl.store(readout_ptr + square, tl.trans(_dot(scores, inverse, None, FP32)))

    reach = tl.trans(to_end[:, None] * inverse)
    carry_ptr += slot * CHUNK * K + (rows[:, None] * K + keys[None, :])
    for start in range(0, K, BK):
        k = tl.load(k_ptr + start + key_tile, live[:, None], 0.0)
        tl.store(carry_ptr + start, _dot(reach, k, None, FP32).to(k.dtype))


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def _scan_states(
    k_ptr: tl.tensor, v_ptr: tl.tensor, initial_ptr: tl.tensor,
    gates_ptr: tl.tensor, inverse_ptr: tl.tensor, carry_ptr: tl.tensor,
    states_ptr: tl.tensor, updates_ptr: tl.tensor,
    first_stream: tl.tensor, length: tl.tensor, heads: tl.tensor,
    K: tl.constexpr, V: tl.constexpr, FP32: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """One program a stream and block of value channels: each chunk's starting state and its updates."""
    member = (tl.program_id(0) // (V // BV)).to(tl.int64)
    stream = first_stream + member
    chunks = (length - 1) // CHUNK + 1
    rows, keys = tl.arange(0, CHUNK), tl.arange(0, K)
    values = tl.program_id(0) % (V // BV) * BV + tl.arange(0, BV)
    state_tile = keys[:, None] * V + values[None, :]
    inverse_tile = rows[:, None] * CHUNK + rows[None, :]
    carry_tile = rows[:, None] * K + keys[None, :]
    update_tile = rows[:, None] * V + values[None, :]

    state = tl.load(initial_ptr + stream * K * V + state_tile)
    for chunk in range(chunks):
        slot = member * chunks + chunk
        tokens, live = _tokens(stream, chunk, length, heads)
        k = tl.load(k_ptr + tokens[:, None] * K + keys[None, :], live[:, None], 0.0)
        v = tl.load(v_ptr + tokens[:, None] * V + values[None, :], live[:, None], 0.0)
        gates = gates_ptr + slot * 2 * CHUNK
        from_start, beta = tl.load(gates + rows), tl.load(gates + CHUNK + rows)
        whole = tl.load(gates + CHUNK - 1)

        rounded = state.to(k.dtype)
        tl.store(states_ptr + slot * K * V + state_tile, rounded)
        held = from_start[:, None] * _dot(k, rounded, None, FP32)
        written = (beta[:, None] * (v.to(tl.float32) - held)).to(k.dtype)
        inverse = tl.load(inverse_ptr + slot * CHUNK * CHUNK + inverse_tile)
        updates = _dot(inverse, written, None, FP32)
        _store_halves(updates_ptr + slot * (1 if FP32 else 2) * CHUNK * V + update_tile, updates, V, FP32)
        carry = tl.load(carry_ptr + slot * CHUNK * K + carry_tile)
        state = _dot(tl.trans(carry), written, whole * state, FP32)


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def _scan_state_gradients(
    q_ptr: tl.tensor, k_ptr: tl.tensor, do_ptr: tl.tensor, dfinal_ptr: tl.tensor,
    gates_ptr: tl.tensor, readout_ptr: tl.tensor, carry_ptr: tl.tensor,
    dstates_ptr: tl.tensor, dwritten_ptr: tl.tensor, dinitial_ptr: tl.tensor,
    scale: tl.tensor, first_stream: tl.tensor, length: tl.tensor, heads: tl.tensor,
    K: tl.constexpr, V: tl.constexpr, FP32: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """One program a stream and block of value channels: each chunk's dS' and dwritten, and dh0."""
    member = (tl.program_id(0) // (V // BV)).to(tl.int64)
    stream = first_stream + member
    chunks = (length - 1) // CHUNK + 1
    rows, keys = tl.arange(0, CHUNK), tl.arange(0, K)
    values = tl.program_id(0) % (V // BV) * BV + tl.arange(0, BV)
    state_tile = keys[:, None] * V + values[None, :]
    readout_tile = rows[:, None] * CHUNK + rows[None, :]
    carry_tile = rows[:, None] * K + keys[None, :]
    written_tile = rows[:, None] * V + values[None, :]

    dstate = tl.load(dfinal_ptr + stream * K * V + state_tile)
    for step in range(chunks):
        chunk = chunks - 1 - step
        slot = member * chunks + chunk
        tokens, live = _tokens(stream, chunk, length, heads)
        key_tile = tokens[:, None] * K + keys[None, :]
        do = tl.load(do_ptr + tokens[:, None] * V + values[None, :], live[:, None], 0.0)
        gates = gates_ptr + slot * 2 * CHUNK
        from_start, beta = tl.load(gates + rows), tl.load(gates + CHUNK + rows)
        whole = tl.load(gates + CHUNK - 1)

        tl.store(dstates_ptr + slot * K * V + state_tile, dstate.to(do.dtype))
        dwritten = _dot(tl.load(readout_ptr + slot * CHUNK * CHUNK + readout_tile), do, None, FP32)
        dwritten = _dot(tl.load(carry_ptr + slot * CHUNK * K + carry_tile), dstate, dwritten, FP32)
        _store_halves(dwritten_ptr + slot * (1 if FP32 else 2) * CHUNK * V + written_tile, dwritten, V, FP32)
        q = tl.load(q_ptr + key_tile, live[:, None], 0.0)
        dstate = _dot(tl.trans(q), (scale * from_start)[:, None] * do.to(tl.float32), whole * dstate, FP32)
        k = tl.load(k_ptr + key_tile, live[:, None], 0.0)
        dstate = _dot(tl.trans(k), -(beta * from_start)[:, None] * dwritten, dstate, FP32)
    tl.store(dinitial_ptr + stream * K * V + state_tile, dstate)


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def _chunk_gradients(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, g_ptr: tl.tensor, beta_ptr: tl.tensor,
    do_ptr: tl.tensor, states_ptr: tl.tensor, dstates_ptr: tl.tensor,
    updates_ptr: tl.tensor, dwritten_ptr: tl.tensor,
    dq_ptr: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor, dg_ptr: tl.tensor, dbeta_ptr: tl.tensor,
    scale: tl.tensor, first_stream: tl.tensor, length: tl.tensor, heads: tl.tensor,
    K: tl.constexpr, V: tl.constexpr, FP32: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """One program a chunk: dq, dk, dv, dg and dbeta."""
    slot = tl.program_id(0).to(tl.int64)
    chunks = (length - 1) // CHUNK + 1
    tokens, live = _tokens(first_stream + slot // chunks, slot % chunks, length, heads)
    rows, keys, values = tl.arange(0, CHUNK), tl.arange(0, BK), tl.arange(0, BV)
    below = rows[:, None] > rows[None, :]
    key_tile = tokens[:, None] * K + keys[None, :]
    value_tile = tokens[:, None] * V + values[None, :]
    scratch_tile = rows[:, None] * V + values[None, :]
    state_tile = keys[:, None] * V + values[None, :]
    states_ptr += slot * K * V
    dstates_ptr += slot * K * V
    updates_ptr += slot * (1 if FP32 else 2) * CHUNK * V
    dwritten_ptr += slot * (1 if FP32 else 2) * CHUNK * V
    beta = tl.load(beta_ptr + tokens, live, 0.0).to(tl.float32)

    # In the loops below, a loaded tile feeds products or other arithmetic, never both. Triton 3.6 gives
    # a tile that does both one buffer too few on Hopper, and refills it while a product still reads it.
    channels = tl.arange(0, V)[None, :]
    dwritten_row = dwritten_ptr + rows[:, None] * V + channels
    exact = tl.load(dwritten_row).to(tl.float32)
    if not FP32:
        exact += tl.load(dwritten_row + CHUNK * V).to(tl.float32)
    v = tl.load(v_ptr + tokens[:, None] * V + channels, live[:, None], 0.0)
    tl.store(dv_ptr + tokens[:, None] * V + channels, (beta[:, None] * exact).to(v.dtype), live[:, None])
    dbeta = tl.sum(exact * v.to(tl.float32), 1)

    # Terms between two tokens of the chunk.
    dscores = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    dlower = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    for start in range(0, V, BV):
        do = tl.load(do_ptr + start + value_tile, live[:, None], 0.0)
        updates = tl.trans(tl.load(updates_ptr + start + scratch_tile))
        dwritten = tl.load(dwritten_ptr + start + scratch_tile)
        dscores = _dot(do, updates, dscores, FP32)
        dlower = _dot(dwritten, updates, dlower, FP32)
        if not FP32:
            low = CHUNK * V + start + scratch_tile
            updates_low = tl.trans(tl.load(updates_ptr + low))
            dscores = tl.dot(do, updates_low, dscores)
            dlower = tl.dot(dwritten, updates_low, dlower)
            dlower = tl.dot(tl.load(dwritten_ptr + low), updates, dlower)

    qk = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    kk = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    for start in range(0, K, BK):
        q = tl.load(q_ptr + start + key_tile, live[:, None], 0.0)
        k = tl.load(k_ptr + start + key_tile, live[:, None], 0.0)
        qk = _dot(q, tl.trans(k), qk, FP32)
        kk = _dot(k, tl.trans(k), kk, FP32)

    from_start, to_end, decay = _decays(tl.load(g_ptr + tokens, live, 0.0))
    dqk = scale * decay * dscores
    dlower = tl.where(below, -decay * dlower, 0.0)
    dbeta += tl.sum(dlower * kk, 1)
    dkk = beta[:, None] * dlower
    pairs = tl.where(below, dqk * qk + dkk * kk, 0.0)
    dkk += tl.trans(dkk)

    # Terms through the states. `reads` span from the chunk's start to a token, and `writes` from a token to
    # its end. A pair (i, j) spans what a read by i does, less what a read by j does.
    reads = tl.sum(pairs, 1) - tl.sum(pairs, 0)
    writes = tl.full((CHUNK,), 0.0, tl.float32)
    for first_key in range(0, K, BK):
        dq = tl.full((CHUNK, BK), 0.0, tl.float32)
        dk_read = tl.full((CHUNK, BK), 0.0, tl.float32)
        dk_write = tl.full((CHUNK, BK), 0.0, tl.float32)
        for start in range(0, V, BV):
            state = tl.trans(tl.load(states_ptr + first_key * V + start + state_tile))
            dstate = tl.trans(tl.load(dstates_ptr + first_key * V + start + state_tile))
            dq = _dot(tl.load(do_ptr + start + value_tile, live[:, None], 0.0), state, dq, FP32)
            dk_read = _dot(tl.load(dwritten_ptr + start + scratch_tile), state, dk_read, FP32)
            dk_write = _dot(tl.load(updates_ptr + start + scratch_tile), dstate, dk_write, FP32)
            if not FP32:
                low = CHUNK * V + start + scratch_tile
                dk_read = tl.dot(tl.load(dwritten_ptr + low), state, dk_read)
                dk_write = tl.dot(tl.load(updates_ptr + low), dstate, dk_write)

        q = tl.load(q_ptr + first_key + key_tile, live[:, None], 0.0)
        k = tl.load(k_ptr + first_key + key_tile, live[:, None], 0.0)
        dq *= (scale * from_start)[:, None]
        dk_read *= from_start[:, None]
        dk_write *= to_end[:, None]
        held = tl.sum(dk_read * k.to(tl.float32), 1)
        dbeta -= held
        reads += tl.sum(dq * q.to(tl.float32), 1) - beta * held
        writes += tl.sum(dk_write * k.to(tl.float32), 1)
        dk = dk_write - beta[:, None] * dk_read
        tl.store(dq_ptr + first_key + key_tile, _dot(dqk, k, dq, FP32).to(q.dtype), live[:, None])
        dk = _dot(dkk, k, _dot(tl.trans(dqk), q, dk, FP32), FP32)
        tl.store(dk_ptr + first_key + key_tile, dk.to(k.dtype), live[:, None])

    # The state that passes through spans the whole chunk.
    passes = tl.full((32 * V,), 0.0, tl.float32)
    for first_key in tl.static_range(0, K, 32):
        flat = first_key * V + tl.arange(0, 32 * V)
        passes += tl.load(states_ptr + flat).to(tl.float32) * tl.load(dstates_ptr + flat).to(tl.float32)

    dg = tl.sum(tl.where(rows[:, None] >= rows[None, :], reads[:, None], writes[:, None]), 0)
    dg += tl.sum(tl.where(rows == CHUNK - 1, from_start, 0.0), 0) * tl.sum(passes, 0)
    tl.store(dg_ptr + tokens, dg, live)
    tl.store(dbeta_ptr + tokens, dbeta.to(dbeta_ptr.dtype.element_ty), live)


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
    """Return (dq, dk, dv, dg, dbeta, dh0) for upstream gradients `do` (outputs) and `dht` (final state).

    q, k are [B, T, H, K] and L2-normalised, v, do are [B, T, H, V] and beta is [B, T, H],
    all in one of fp32, fp16 and bf16. The log-decay g <= 0 is [B, T, H] and the states are [B, H, K, V], in
    fp32. `scale` defaults to K^-0.5. Each gradient has its input's dtype; dh0 is None without an initial
    state. Raises ValueError for any other shape or dtype, and for K or V above 128.
    """
    _check(q, k, v, g, beta, do, initial_state, dht)
    batch, length, heads, key_size = q.shape
    value_size, dtype = v.shape[3], q.dtype
    scale = key_size**-0.5 if scale is None else float(scale)

    # Two head widths and two dtypes are all that is ever compiled. fp16 lacks the range to stage a state.
    K, V = (64 if size <= 64 else MAX_HEAD_SIZE for size in (key_size, value_size))
    fp32 = dtype != torch.bfloat16
    work = torch.float32 if fp32 else dtype
    q, k = (_padded(x, work, K) for x in (q, k))
    v, do = (_padded(x, work, V) for x in (v, do))
    g, beta = _padded(g, torch.float32), _padded(beta, work)
    initial, dfinal = (
        g.new_zeros(batch, heads, K, V) if x is None else _padded(x, torch.float32, K, V) for x in (initial_state, dht)
    )
    dq, dk, dv, dg, dbeta, dinitial = (torch.empty_like(x) for x in (q, k, v, g, beta, initial))

    # Scratch has a slot for each chunk of each stream in a group.
    size = CHUNK.value
    streams, chunks = batch * heads, triton.cdiv(length, size)
    slot_bytes = 8 * size * (1 + size + V) + q.element_size() * K * (size + 2 * V)
    group = min(streams, max(1, _SCRATCH_BYTES // (slot_bytes * chunks)))
    slots = group * chunks
    gates, carry = g.new_empty(slots, 2, size), q.new_empty(slots, size, K)
    inverse, readout = (g.new_empty(slots, size, size) for _ in range(2))
    updates, dwritten = (q.new_empty(slots, 1 if fp32 else 2, size, V) for _ in range(2))
    states, dstates = (q.new_empty(slots, K, V) for _ in range(2))

    prepare, scan, gradients = _PREPARE[work], _SCAN[work], _GRADIENTS[work]
    if q.is_cuda:
        most = _MOST_SCAN_STAGES.get(torch.cuda.get_device_capability(q.device)[0], 1)
        scan = scan | {"num_stages": min(scan["num_stages"], most)}
    with torch.cuda.device_of(q):
        for first in range(0, streams, group):
            count, sizes = min(group, streams - first), (first, length, heads)
            scan_grid = (count * V // scan["BV"],)
            _prepare[(count * chunks,)](
                q, k, g, beta, gates, inverse, readout, carry, scale, *sizes, K, fp32, **prepare
            )
            _scan_states[scan_grid](k, v, initial, gates, inverse, carry, states, updates, *sizes, K, V, fp32, **scan)
            _scan_state_gradients[scan_grid](
                q, k, do, dfinal, gates, readout, carry, dstates, dwritten, dinitial,
                scale, *sizes, K, V, fp32, **scan,
            )  # fmt: skip
            _chunk_gradients[(count * chunks,)](
                q, k, v, g, beta, do, states, dstates, updates, dwritten, dq, dk, dv, dg, dbeta,
                scale, *sizes, K, V, fp32, **gradients,
            )  # fmt: skip

    dq, dk = (x[..., :key_size].to(dtype).contiguous() for x in (dq, dk))
    dv = dv[..., :value_size].to(dtype).contiguous()
    dh0 = None if initial_state is None else dinitial[..., :key_size, :value_size].contiguous()
    return dq, dk, dv, dg, dbeta.to(dtype), dh0


def _padded(x: Tensor, dtype: torch.dtype, *widths: int) -> Tensor:
    """`x` contiguous, 16-byte aligned and in `dtype`, its last axes filled up to `widths` with zeros."""
    shape = (*x.shape[: x.ndim - len(widths)], *widths)
    if x.shape == shape and x.dtype == dtype and x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    padded = x.new_empty(shape, dtype=dtype) if x.shape == shape else x.new_zeros(shape, dtype=dtype)
    padded[tuple(slice(size) for size in x.shape)].copy_(x.detach())
    return padded


def _check(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, do: Tensor,
    initial_state: Tensor | None, dht: Tensor | None,
) -> None:  # fmt: skip
    for name, tensor in (("q", q), ("v", v)):
        if tensor.ndim != 4 or tensor.numel() == 0:
            raise ValueError(f"{name} must have four non-empty axes, not shape {list(tensor.shape)}")
    if q.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"q must be float32, float16 or bfloat16, not {q.dtype}")
    (batch, length, heads, key_size), value_size = q.shape, v.shape[3]
    if max(key_size, value_size) > MAX_HEAD_SIZE:
        raise ValueError(f"K and V must be at most {MAX_HEAD_SIZE}, not {key_size} and {value_size}")
    tokens, state = [batch, length, heads], [batch, heads, key_size, value_size]
    for name, x, shape, dtype in (
        ("k", k, [*tokens, key_size], q.dtype),
        ("v", v, [*tokens, value_size], q.dtype),
        ("g", g, tokens, torch.float32),
        ("beta", beta, tokens, q.dtype),
        ("do", do, [*tokens, value_size], q.dtype),
        ("initial_state", initial_state, state, torch.float32),
        ("dht", dht, state, torch.float32),
    ):
        if x is None:
            continue
        if list(x.shape) != shape:
            raise ValueError(f"{name} must have shape {shape}, not {list(x.shape)}")
        if x.dtype != dtype:
            raise ValueError(f"{name} must be {dtype}, not {x.dtype}")
        if x.device != q.device:
            raise ValueError(f"{name} must be on {q.device} like q, not on {x.device}")
