"""Two scripted softmax kernels, which stand in for a model's in the other examples."""

from repair_with_a_function import KERNEL

OVERFLOWING = KERNEL.format(shift="")
CORRECT = KERNEL.format(shift="x -= tl.max(x, 0)")
