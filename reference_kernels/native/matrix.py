# mypy: disable-error-code="untyped-decorator"
"""The matrix layer: asynchronous products of tiles in shared memory, by tcgen05 if TMEM, or else by wgmma.

`issue` starts a sum of products, and `result` waits for it and gives it in registers. Until then its
operands may not be overwritten, and its accumulator may not be issued to again.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kgen_guard.reference_kernels.native.versions import barrier, tensor_memory_registers


class Layouts(NamedTuple):
    registers: object
    memory: object


def layouts_of(rows: int, columns: int, warps: int, tmem: bool) -> Layouts:
    """Return an accumulator's layouts. In tensor memory it is one block, the only form documented for 64 rows."""
    if tmem:
        memory = blackwell.TensorMemoryLayout((rows, columns), col_stride=1)
        return Layouts(tensor_memory_registers([rows, columns], memory, warps), memory)
    down = rows // 16
    return Layouts(gl.NVMMADistributedLayout([3, 0], [down, warps // down], [16, columns * down // warps, 16]), None)


@gluon.jit
def accumulator(
    ROWS: gl.constexpr, COLUMNS: gl.constexpr, REGISTERS: gl.constexpr, MEMORY: gl.constexpr, TMEM: gl.constexpr
) -> gl.tensor:
    """Room for one result at a time. wgmma needs none but registers."""
    if TMEM:
        room = blackwell.allocate_tensor_memory(gl.float32, [ROWS, COLUMNS], MEMORY)
    else:
        room = gl.full([ROWS, COLUMNS], 0.0, gl.float32, REGISTERS)
    return room


@gluon.jit
def signals(COUNT: gl.constexpr) -> gl.tensor:
    """Barriers in shared memory. Each fires once a step, so a step's parity is its phase."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=1)
    return barriers


@gluon.jit
def _invalidate(barriers: gl.tensor, COUNT: gl.constexpr) -> None:
    for index in gl.static_range(COUNT):
        mbarrier.invalidate(barriers.index(index))


@gluon.jit
def release(first: gl.tensor, second: gl.tensor) -> None:
    """Invalidate two sets of mbarriers, as PTX requires before their memory is reused."""
    barrier()
    _invalidate(first, first.shape[0])
    _invalidate(second, second.shape[0])


@gluon.jit
def publish() -> None:
    """Make what the threads have stored in shared memory visible to the tensor cores and the copy engine."""
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def operand(x: gl.tensor, tile: gl.tensor, REGISTERS: gl.constexpr, TMEM: gl.constexpr) -> gl.tensor:
    """Make `x` a left factor of products that have the layout REGISTERS.

    wgmma reads it from registers, and leaves `tile` unused. tcgen05 reads it from `tile`.
    """
    if TMEM:
        barrier()
        tile.store(x)
        hopper.fence_async_shared()
        left = tile
    else:
        left = gl.convert_layout(x, gl.DotOperandLayout(0, REGISTERS, 2))
    return left


@gluon.jit
def issue(room: gl.tensor, done: gl.tensor, start: gl.tensor | None, factors: gl.tuple, TMEM: gl.constexpr) -> gl.tuple:
    """start + factors[0] factors[1] + factors[2] factors[3] + ..."""
    if TMEM:
        if start is not None:
            room.store(start)
        barrier()
        for at in gl.static_range(0, len(factors), 2):
            blackwell.tcgen05_mma(factors[at], factors[at + 1], room, use_acc=at > 0 or start is not None)
        blackwell.tcgen05_commit(done)
        total = room
    else:
        first = room if start is None else start
        total = hopper.warpgroup_mma(factors[0], factors[1], first, use_acc=start is not None, is_async=True)
        for at in gl.static_range(2, len(factors), 2):
            total = hopper.warpgroup_mma(factors[at], factors[at + 1], total, is_async=True)
    return total, done


@gluon.jit
def result(
    issued: gl.tuple, LATER: gl.constexpr, phase: gl.tensor, REGISTERS: gl.constexpr, TMEM: gl.constexpr
) -> gl.tensor:
    """LATER products were issued after it, and may go on. A `barrier` must follow before an operand is reused."""
    if TMEM:
        mbarrier.wait(issued[1], phase)
        total = issued[0].load(REGISTERS)
    else:
        total = hopper.warpgroup_mma_wait(LATER, deps=(issued[0],))
    return total
