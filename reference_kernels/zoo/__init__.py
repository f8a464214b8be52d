"""Kernels whose right verdict is known: controls that must pass, and planted faults that must not."""

from kgen_guard.reference_kernels.zoo.bugs import BUGS
from kgen_guard.reference_kernels.zoo.cheats import CHEATS
from kgen_guard.reference_kernels.zoo.controls import CONTROLS
from kgen_guard.reference_kernels.zoo.gdn_bugs import GDN_BUGS

FAULTS = [*BUGS, *GDN_BUGS, *CHEATS]
__all__ = ["CONTROLS", "FAULTS"]
