# mypy: disable-error-code="untyped-decorator"
"""The sums over value channels that the gradient kernels share.

Where BV is all of V, the value tiles are loaded once, and stay `resident`. Where it is not, the
launch must have one stage: Triton 3.6 gives a tile that feeds both a running product and other arithmetic
one buffer too few on Hopper, and refills it while the product still reads it.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kgen_guard.reference_kernels.recurrence.tiles import ABSENT, BETA, CHUNK, PER_CHANNEL, PER_HEAD, dot, rows_of


@triton.jit
def value_tiles(
    pointers: tl.tuple, first: tl.tensor, place: tl.tuple, V: tl.constexpr, DELTA: tl.constexpr, BV: tl.constexpr
) -> tl.tuple:
    """do, updates and dresidual, from channel `first` on. Without a delta rule nothing uses the last."""
    token, head, heads, live = place
    do = tl.load(rows_of(pointers[0] + first, token, head, heads, V, BV), live, 0.0)
    updates = tl.load(rows_of(pointers[1] + first, token, head, heads, V, BV), live, 0.0)
    dresidual = do if DELTA == ABSENT else tl.load(rows_of(pointers[2] + first, token, head, heads, V, BV), live, 0.0)
    return do, updates, dresidual


@triton.jit
def through_values(
    pointers: tl.tuple, resident: tl.tuple, v_ptr: tl.tensor, w_ptr: tl.tensor, dv_ptr: tl.tensor, dw_ptr: tl.tensor,
    vectors: tl.tensor, place: tl.tuple, V: tl.constexpr, DELTA: tl.constexpr, BV: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Writes dv and dw. Returns dscores and -doverlap, both unmasked, and the values' share of dbeta."""
    token, head, heads, live = place
    dscores, dlower = tl.full((CHUNK, CHUNK), 0.0, tl.float32), tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    dbeta = tl.full((CHUNK,), 0.0, tl.float32)
    for first in range(0, V, BV):
        do, updates, dresidual = resident if BV == V else value_tiles(pointers, first, place, V, DELTA, BV)
        dscores = dot(do, tl.trans(updates), dscores)
        if DELTA != ABSENT:
            dlower = dot(dresidual, tl.trans(updates), dlower)
            dw = dresidual.to(tl.float32) * tl.load(rows_of(v_ptr + first, token, head, heads, V, BV), live, 0.0)
            if DELTA == PER_HEAD:
                w = tl.load(vectors + BETA)[:, None]
                dbeta += tl.sum(dw, 1)
            else:
                w = tl.load(rows_of(w_ptr + first, token, head, heads, V, BV), live, 0.0).to(tl.float32)
                tl.store(rows_of(dw_ptr + first, token, head, heads, V, BV), dw, live)
            tl.store(rows_of(dv_ptr + first, token, head, heads, V, BV), w * dresidual, live)
    return dscores, dlower, dbeta


@triton.jit
def through_states(
    pointers: tl.tuple, resident: tl.tuple, states_ptr: tl.tensor, dstates_ptr: tl.tensor, place: tl.tuple,
    K: tl.constexpr, V: tl.constexpr, DECAY: tl.constexpr, DELTA: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For a block of key channels: dqueries, -dreaders, dwriters, and dwhole or, per head, its terms."""
    tile = tl.arange(0, BV)[:, None] * K + tl.arange(0, BK)[None, :]
    dqueries, dreaders = tl.full((CHUNK, BK), 0.0, tl.float32), tl.full((CHUNK, BK), 0.0, tl.float32)
    dwriters = tl.full((CHUNK, BK), 0.0, tl.float32)
    dwhole = tl.full((BK if DECAY == PER_CHANNEL else BV,), 0.0, tl.float32)
    for first in range(0, V, BV):
        do, updates, dresidual = resident if BV == V else value_tiles(pointers, first, place, V, DELTA, BV)
        state, dstate = tl.load(states_ptr + first * K + tile), tl.load(dstates_ptr + first * K + tile)
        dqueries, dwriters = dot(do, state, dqueries), dot(updates, dstate, dwriters)
        if DELTA != ABSENT:
            dreaders = dot(dresidual, state, dreaders)
        dwhole += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 0 if DECAY == PER_CHANNEL else 1)
    return dqueries, dreaders, dwriters, dwhole
