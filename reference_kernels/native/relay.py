# mypy: disable-error-code="untyped-decorator"
"""The relay: where GDN has too few sequences and heads to fill the chip, each segment is a leg that is walked apart.

A leg takes a state S to `own + transition S`. Walking it from zero gives `own`, and walking it from the identity with
v = 0 gives `transition`. A short serial pass then finds the state that each leg hands over. dstate goes back through
the same transitions, transposed. Nothing is left out, however slow the decay.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kgen_guard.reference_kernels.native.levels import split
from kgen_guard.reference_kernels.native.staging import indices, outer_state
from kgen_guard.reference_kernels.native.walks import locate_walk, rooms_for_walk, walk_forwards
from kgen_guard.reference_kernels.recurrence.tiles import PER_HEAD, RUNTIME_SIZES, dot


@gluon.jit(do_not_specialize=[*RUNTIME_SIZES, "has_initial", "legs", "every"])
def walk_legs(
    vectors_in: gl.tensor, k_in: gl.tensor, inverse_in: gl.tensor, v_in: gl.tensor,
    initial_ptr: gl.tensor, has_initial: gl.tensor, handed_ptr: gl.tensor, transitions_ptr: gl.tensor,
    legs: gl.tensor, every: gl.tensor,
    scale: gl.tensor, bounds_ptr: None, length: gl.tensor, sequences: gl.tensor, heads: gl.tensor,
    group: gl.tensor, W: gl.constexpr, BV: gl.constexpr, STAGES: gl.constexpr, TMEM: gl.constexpr,
    TOKENS: gl.constexpr, TOKENS_MEMORY: gl.constexpr, STATE: gl.constexpr, STATE_MEMORY: gl.constexpr,
) -> None:  # fmt: skip
    """Write the own state of each leg but the last, and the transition of each but the first and the last.

    A transition is stored transposed, as two bf16 matrices whose sum has 16 bits.
    """
    is_transition = gl.program_id(0) // (W // BV) % 2 == 1
    program = gl.program_id(0) // (2 * W // BV) * (W // BV) + gl.program_id(0) % (W // BV)
    stream, leg, first, place = locate_walk(program, legs, every, bounds_ptr, length, heads, group, W, BV)
    rooms = rooms_for_walk(W, BV, TMEM, TOKENS, TOKENS_MEMORY, STATE, STATE_MEMORY)
    if (leg < legs - 1) & (leg >= is_transition.to(gl.int32)):
        start, count, key_channel, value_channel, cell, _ = place
        value_channel = gl.where(is_transition, heads * W, value_channel)  # Past the last head, a copy reads zeros.
        state = gl.load(outer_state(initial_ptr, stream, first, W, BV, STATE), (leg == 0) & (has_initial != 0), 0.0)
        state = gl.where(is_transition & (first + indices(BV, 0, STATE) == indices(W, 1, STATE)), 1.0, state)
        state = walk_forwards(
            (vectors_in, None, v_in, k_in, None, None, inverse_in, None), (None, None), None, state, scale,
            (start, count, key_channel, value_channel, cell, heads), rooms,
            W, BV, PER_HEAD, PER_HEAD, STAGES, TMEM, TOKENS, STATE,
        )  # fmt: skip
        slot = program // (W // BV)
        if is_transition:
            high, low = split(state)
            at = transitions_ptr + slot.to(gl.int64) * (2 * W * W)
            at += (first + indices(BV, 0, STATE)) * W + indices(W, 1, STATE)
            gl.store(at, high)
            gl.store(at + W * W, low)
        else:
            gl.store(outer_state(handed_ptr, slot, first, W, BV, STATE), state)


@triton.jit(do_not_specialize=["legs", "heads"])
def hand_over(
    states_ptr: tl.tensor, transitions_ptr: tl.tensor, legs: tl.tensor, heads: tl.tensor,
    W: tl.constexpr, BV: tl.constexpr, BACKWARDS: tl.constexpr,
) -> None:  # fmt: skip
    """Complete the states at the legs' ends in place, or the dstates there. Each has only one leg's share so far."""
    stream, first = tl.program_id(0) // (W // BV), tl.program_id(0) % (W // BV) * BV
    keys, stride = tl.arange(0, W), heads.to(tl.int64) * (W * W)
    origin = stream // heads * legs * stride + stream % heads * (W * W)
    states = states_ptr + origin + (keys[:, None] * W + first + tl.arange(0, BV)[None, :])
    inside = keys[:, None] * W + keys[None, :] if BACKWARDS else keys[:, None] + keys[None, :] * W
    state = tl.load(states + (legs - 2 if BACKWARDS else 0) * stride)
    for step in tl.range(1, legs - 1, num_stages=3):
        leg = legs - 1 - step if BACKWARDS else step
        transition = transitions_ptr + 2 * (origin + leg * stride) + inside
        at = states + (leg - 1 if BACKWARDS else leg) * stride
        high, low, own = tl.load(transition), tl.load(transition + W * W), tl.load(at)
        rounded = state.to(tl.bfloat16)
        state = dot(high, rounded, dot(high, (state - rounded).to(tl.bfloat16), dot(low, rounded, own)))
        tl.store(at, state)
