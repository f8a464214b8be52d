"""`selfcheck --native`: compiles the native kernels, and on their own GPUs verifies and times them."""
