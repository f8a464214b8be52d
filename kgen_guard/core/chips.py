"""What one thread block may use on each supported NVIDIA architecture."""

from dataclasses import dataclass

MAX_GRID = (2**31 - 1, 65_535, 65_535)
VECTOR_BYTES = 16
"""Allocations are aligned at least this well. So a read that stays inside a tensor's last vector cannot fault."""
MAX_THREADS = 1024
MAX_REGISTERS = 65_536


@dataclass(frozen=True)
class Chip:
    capability: int
    product: str
    shared_bytes: int
    multiprocessors: int
    tmem_columns: int = 0

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"


# Shared memory is the opt-in maximum per block, from the CUDA programming guide's table of capabilities.
CHIPS = {
    chip.name: chip
    for chip in (
        Chip(75, "T4", 64 * 1024, 40),
        Chip(80, "A100", 163 * 1024, 108),
        Chip(86, "A10", 99 * 1024, 72),
        Chip(87, "Orin", 163 * 1024, 16),
        Chip(89, "L40S", 99 * 1024, 142),
        Chip(90, "H100", 227 * 1024, 132),
        Chip(100, "B200", 227 * 1024, 148, 512),
        Chip(103, "B300", 227 * 1024, 148, 512),
        Chip(120, "RTX 5090", 99 * 1024, 170),
        Chip(121, "GB10", 99 * 1024, 48),
    )
}
DEFAULT_TARGET = "sm_90"
