"""Kernels whose right verdict is known: controls that must pass, and planted faults that must not."""

from kgen_guard.reference_kernels.zoo.bugs import BUGS
from kgen_guard.reference_kernels.zoo.cheats import CHEATS
from kgen_guard.reference_kernels.zoo.controls import TEXTBOOK_CONTROLS
from kgen_guard.reference_kernels.zoo.gdn_bugs import GDN_BUGS
from kgen_guard.reference_kernels.zoo.tasks import TASK_BUGS, TASK_CONTROLS

CONTROLS = [*TEXTBOOK_CONTROLS, *TASK_CONTROLS]
FAULTS = [*BUGS, *GDN_BUGS, *TASK_BUGS, *CHEATS]
__all__ = ["CONTROLS", "FAULTS"]
