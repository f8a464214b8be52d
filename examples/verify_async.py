"""Verify from an event loop. A timeout, like any cancellation, stops the kernel."""

import asyncio

from scripted import OVERFLOWING

import kgen_guard


async def main():
    report = await asyncio.wait_for(kgen_guard.verify_async(OVERFLOWING, "softmax", fail_fast=True), timeout=600)
    print(f"{report.verdict}: {report.feedback(OVERFLOWING)}")


asyncio.run(main())
