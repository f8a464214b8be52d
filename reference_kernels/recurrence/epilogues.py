# mypy: disable-error-code="untyped-decorator"
"""The small kernels that follow a pass: sums over grouped heads, and zeros outside packed sequences."""

from __future__ import annotations

import triton
import triton.language as tl

BLOCK = tl.constexpr(2048)


@triton.jit(do_not_specialize=["rows", "group"])
def sum_groups(x_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, group: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Sum a [rows, group, WIDTH] tensor over its middle axis, in fp32."""
    row = tl.program_id(0).to(tl.int64) * (BLOCK // WIDTH) + tl.arange(0, BLOCK // WIDTH)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    total = tl.full((BLOCK // WIDTH, WIDTH), 0.0, tl.float32)
    for member in range(group):
        total += tl.load(x_ptr + (row * group + member) * WIDTH + columns, row < rows, 0.0).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + columns, total, row < rows)


@triton.jit
def _clear(ptr: tl.tensor, start: tl.tensor, stop: tl.tensor) -> None:
    step = tl.num_programs(0) * BLOCK
    for first in range(start + tl.program_id(0) * BLOCK, stop, step):
        at = first + tl.arange(0, BLOCK)
        tl.store(ptr + at, 0.0, at < stop)


@triton.jit(do_not_specialize=["length", "sequences", "heads"])
def clear_padding(
    x_ptr: tl.tensor, bounds_ptr: tl.tensor, length: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Zero the tokens before the first packed sequence and after the last, which no other kernel writes."""
    row = heads.to(tl.int64) * WIDTH
    start = tl.minimum(tl.maximum(tl.load(bounds_ptr), 0), length)
    stop = tl.minimum(tl.maximum(tl.load(bounds_ptr + sequences), 0), length)
    _clear(x_ptr, row * 0, row * start)
    _clear(x_ptr, row * stop, row * length)
