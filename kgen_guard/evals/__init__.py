"""Measurements built on the verifier and the gold kernels."""
