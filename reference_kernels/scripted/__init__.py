"""Kernels that the bundled scripted model replies with."""
