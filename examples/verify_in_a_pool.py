"""Verify several kernels side by side, in workers that stay warm."""

from scripted import CORRECT, OVERFLOWING

import kgen_guard

kernels = [OVERFLOWING, CORRECT]
with kgen_guard.Pool(jobs=2, fail_fast=True) as pool:
    futures = [pool.submit(kernel, "softmax") for kernel in kernels]
    for kernel, future in zip(kernels, futures, strict=True):
        report = future.result()
        print(f"{report.verdict}: {report.feedback(kernel)}\n")
