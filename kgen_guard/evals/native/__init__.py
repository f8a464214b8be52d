"""`selfcheck --native`: compiles the native backward, and on its own GPUs verifies and times it."""
