"""Verifies a whole set of kernels in parallel, and counts what the loose check let through."""
