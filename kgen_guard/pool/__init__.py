"""Verifies many kernels at a time, in local processes or on Ray."""
