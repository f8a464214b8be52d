"""The processes that verify and time kernels for `audit` and `compare`, on this machine or on a Ray cluster."""
