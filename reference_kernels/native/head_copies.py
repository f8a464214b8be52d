# mypy: disable-error-code="untyped-decorator"
"""The producer warp of `reverse_heads`. It makes every copy, so that no warp which computes stops to describe one.

Shared memory is full at W = 128. So each tile is fetched again as soon as the consumers are done with it, and results
leave through tiles that are free by then: dv through v's, dk through k's and dq through the spare one.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kgen_guard.reference_kernels.native.staging import GATES, fetch, token_tile
from kgen_guard.reference_kernels.native.versions import copy_out
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK, VECTORS

# The mbarriers between the warps, which fire once a step. The producer gives the first four, and consumers the rest.
HAS_UPSTREAM, HAS_STATES, HAS_Q, DQ_GONE, DV_READY, STATES_USED, DQ_DK_READY, HANDOVERS = map(gl.constexpr, range(8))


class Inputs(NamedTuple):
    """The descriptors of a chunk's inputs, or their rings. Those of k and the vectors have two stages."""

    q: gl.tensor
    k: gl.tensor
    v: gl.tensor
    do: gl.tensor
    updates: gl.tensor
    state: gl.tensor
    scores: gl.tensor
    inverse: gl.tensor
    vectors: gl.tensor


class Segment(NamedTuple):
    """The chunks that a program walks, from last to first."""

    start: gl.tensor
    count: gl.tensor
    """The first token of the whole sequence, and its number of tokens."""
    last_chunk: gl.tensor
    last_cell: gl.tensor
    steps: gl.tensor
    heads: gl.tensor
    own: gl.tensor
    shared: gl.tensor
    """The first channel of the value head, and of the key head."""


@gluon.jit
def _tokens_at(segment: Segment, step: gl.tensor, channel: gl.tensor) -> gl.tuple:
    return token_tile(segment.start, segment.count, segment.last_chunk - step, channel)


@gluon.jit
def _fetch_upstream(
    sources: Inputs, rings: Inputs, handovers: gl.tensor, segment: Segment, step: gl.tensor,
    W: gl.constexpr, DELTA: gl.constexpr,
) -> None:  # fmt: skip
    """Fetch what a step starts with: do, k, the vectors, scores and, under a delta rule, inverse."""
    cell = segment.last_cell - step * segment.heads
    copies = (
        (sources.do, _tokens_at(segment, step, segment.own), rings.do.index(0)),
        (sources.k, _tokens_at(segment, step, segment.shared), rings.k.index(step & 1)),
        (sources.vectors, (cell * VECTORS,), rings.vectors.index(step & 1)),
        (sources.scores, (cell * CHUNK, 0), rings.scores.index(0)),
    )
    if DELTA:
        copies += ((sources.inverse, (cell * CHUNK, 0), rings.inverse.index(0)),)  # type: ignore[assignment]
    ELEMENTS: gl.constexpr = CHUNK * (2 * W + (1 + DELTA) * CHUNK) + 2 * GATES
    fetch(handovers.index(HAS_UPSTREAM), step < segment.steps, ELEMENTS, copies)


@gluon.jit
def _fetch_states(
    sources: Inputs, rings: Inputs, handovers: gl.tensor, segment: Segment, step: gl.tensor,
    W: gl.constexpr, DELTA: gl.constexpr,
) -> None:  # fmt: skip
    """Fetch updates, state and, under a delta rule, v."""
    cell, at = segment.last_cell - step * segment.heads, _tokens_at(segment, step, segment.own)
    copies = ((sources.updates, at, rings.updates.index(0)), (sources.state, (cell * W, 0), rings.state.index(0)))
    if DELTA:
        copies += ((sources.v, at, rings.v.index(0)),)  # type: ignore[assignment]
    fetch(handovers.index(HAS_STATES), step < segment.steps, W * (W + (1 + DELTA) * CHUNK), copies)


@gluon.jit
def _fetch_q(
    sources: Inputs, rings: Inputs, handovers: gl.tensor, segment: Segment, step: gl.tensor, W: gl.constexpr
) -> None:
    copies = ((sources.q, _tokens_at(segment, step, segment.shared), rings.q.index(0)),)
    fetch(handovers.index(HAS_Q), step < segment.steps, CHUNK * W, copies)


@gluon.jit
def copy_tiles(
    sources: Inputs, rings: Inputs, handovers: gl.tensor, segment: Segment,
    dq_out: gl.tensor, dk_out: gl.tensor, dv_out: gl.tensor, spare_ring: gl.tensor,
    W: gl.constexpr, DELTA: gl.constexpr,
) -> None:  # fmt: skip
    """Fetch each step's inputs during the step before, and send its results off."""
    first = gl.to_tensor(0)
    _fetch_upstream(sources, rings, handovers, segment, first, W, DELTA)
    _fetch_states(sources, rings, handovers, segment, first, W, DELTA)
    _fetch_q(sources, rings, handovers, segment, first, W)
    for step in tl.range(segment.steps, disable_licm=True):
        phase, here = step & 1, _tokens_at(segment, step, segment.own)
        mbarrier.wait(handovers.index(DV_READY), phase)
        copy_out(dv_out, here, rings.v.index(0))
        _fetch_upstream(sources, rings, handovers, segment, step + 1, W, DELTA)
        tma.store_wait(0)

        mbarrier.wait(handovers.index(STATES_USED), phase)
        _fetch_states(sources, rings, handovers, segment, step + 1, W, DELTA)

        mbarrier.wait(handovers.index(DQ_DK_READY), phase)
        copy_out(dq_out, here, spare_ring.index(0))
        _fetch_q(sources, rings, handovers, segment, step + 1, W)
        tma.store_wait(0)
        mbarrier.arrive(handovers.index(DQ_GONE))
        copy_out(dk_out, here, rings.k.index(phase))
        tma.store_wait(0)
