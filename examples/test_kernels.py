"""A kernel library gates its CI like this. Run it with: pytest examples/test_kernels.py"""

from pathlib import Path

import kgen_guard

KERNELS = Path(__file__).parents[1] / "reference_kernels"


def test_softmax():
    kgen_guard.assert_verified(KERNELS / "online_softmax.py", "softmax")
