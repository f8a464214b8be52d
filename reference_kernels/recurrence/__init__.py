"""The chunked Triton kernels of the recurrence family. docs/recurrence.md derives them in these names."""
