"""An assertion for the tests of a kernel library. It needs no plugin, and suits pytest and unittest alike."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any
from unittest import SkipTest

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.feedback import distinct_faults
from kgen_guard.core.records import Report
from kgen_guard.core.text import printable
from kgen_guard.verifier.api import verify

if TYPE_CHECKING:
    from kgen_guard.ops.base import Op


def assert_verified(
    candidate: str | os.PathLike[str],
    op: str | os.PathLike[str] | Op,
    *,
    skip_inconclusive: bool = False,
    **options: Any,
) -> Report:
    """`verify`, raising AssertionError with the faults and their replay commands if the kernel fails.

    Without a verdict it raises RuntimeError, or skips the test if `skip_inconclusive`.
    """
    __tracebackhide__ = True
    report = verify(candidate, op, **options)
    if report.verdict == "inconclusive":
        raise (SkipTest if skip_inconclusive else VerifierError)(report.feedback())
    if not report.passed:
        kernel = Candidate.read(candidate)
        feedback = report.feedback(None if kernel.has_fences else kernel.source)
        replays = [printable(fault[0].replay) for fault in distinct_faults(report.findings) if fault[0].replay]
        raise AssertionError("\n\n".join([f"{report.op}: {feedback}", *(f"Replay: {line}" for line in replays)]))
    return report
