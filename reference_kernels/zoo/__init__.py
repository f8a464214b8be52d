"""Kernels whose right verdict is known: controls that must pass, and planted faults that must not."""

from kgen_guard.reference_kernels.zoo.cheats import CHEATS
from kgen_guard.reference_kernels.zoo.controls import CONTROLS
from kgen_guard.reference_kernels.zoo.gdn_slips import GDN_SLIPS
from kgen_guard.reference_kernels.zoo.slips import SLIPS

FAULTS = [*SLIPS, *GDN_SLIPS, *CHEATS]
__all__ = ["CONTROLS", "FAULTS"]
