"""Runs the zoo, to show on this machine that correct kernels pass and planted faults do not."""
