"""Problems in KernelBench's format, for the zoo's modules."""
