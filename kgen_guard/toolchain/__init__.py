"""Helpers for torch and Triton that both the verifier and the worker use."""
