"""What a kernel must compute: built-in ops, users' ops and KernelBench problems, behind one `Op` type."""
