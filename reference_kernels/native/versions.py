# mypy: disable-error-code="untyped-decorator"
"""All that differs between Gluon's releases."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.hopper import tma

if hasattr(gl, "barrier"):

    @gluon.jit
    def barrier() -> None:
        gl.barrier()

else:

    @gluon.jit
    def barrier() -> None:
        gl.thread_barrier()


if hasattr(tma, "async_load"):

    @gluon.jit
    def copy_in(source: gl.tensor, at: gl.tuple, arrived: gl.tensor, tile: gl.tensor, wanted: gl.tensor) -> None:
        tma.async_load(source, at, arrived, tile, wanted)

    @gluon.jit
    def copy_out(target: gl.tensor, at: gl.tuple, tile: gl.tensor) -> None:
        tma.async_store(target, at, tile)

else:

    @gluon.jit
    def copy_in(source: gl.tensor, at: gl.tuple, arrived: gl.tensor, tile: gl.tensor, wanted: gl.tensor) -> None:
        tma.async_copy_global_to_shared(source, at, arrived, tile, wanted)

    @gluon.jit
    def copy_out(target: gl.tensor, at: gl.tuple, tile: gl.tensor) -> None:
        tma.async_copy_shared_to_global(target, at, tile)


def tensor_memory_registers(shape: list[int], layout: object, warps: int) -> object:
    """A register layout in which fp32 tensor memory can be read. Like wgmma's, it gives a thread few rows."""
    if hasattr(blackwell, "get_tmem_reg_layout"):
        return blackwell.get_tmem_reg_layout(gl.float32, shape, layout, warps, "16x256b")
    return blackwell.tensor_memory_descriptor_type(gl.float32, shape, layout, shape).get_reg_layout(warps, "16x256b")
