"""Block pointers and tensor descriptors, lowered to plain pointers and masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen_guard.emulator.formats import Array, storage_type


@dataclass(frozen=True)
class Window:
    """A block-shaped view on a strided tensor. Every array has one entry for each program."""

    base: Any
    shape: Sequence[Any]
    strides: Sequence[Any]
    block: Sequence[int]
    offsets: Sequence[Array] = ()
    pad_with_nan: bool = False

    @property
    def element(self) -> Any:
        return self.base.dtype.element_ty

    def lower(self, offsets: Sequence[Array], checked: Sequence[int]) -> tuple[Array, Array]:
        """Return the addresses of the block at `offsets`, and which of them lie inside the `checked` axes."""
        rank = len(self.block)

        def per_program(data: Array) -> Array:
            return data.astype(np.int64).reshape(-1, *[1] * rank)

        addresses, mask = per_program(self.base.data), np.ones((1, *self.block), bool)
        for axis, length in enumerate(self.block):
            lanes = np.arange(length).reshape(1, *(-1 if other == axis else 1 for other in range(rank)))
            position = per_program(offsets[axis]) + lanes
            step = per_program(self.strides[axis].data) * storage_type(self.element).itemsize
            addresses = addresses + position * step
            if axis in checked:
                mask = mask & (position >= 0) & (position < per_program(self.shape[axis].data))
        return addresses.view(np.uint64), mask
