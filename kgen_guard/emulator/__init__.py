"""Runs Triton kernels on a CPU: Triton's interpreter, corrected to behave as a GPU does."""
