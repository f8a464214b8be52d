"""`--debug`: print the traceback of each fault that the verifier catches."""

import logging
import os
import sys

from kgen_guard.core.text import printable

VARIABLE = "KGEN_GUARD_DEBUG"
"""Carries the choice to child processes."""
log = logging.getLogger("kgen_guard")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr)  # An error's message may quote the candidate.


def enable_if_asked() -> None:
    """Send the debug log to standard error if the variable is 1. Each verifier process calls this as it starts."""
    if os.environ.get(VARIABLE) == "1":
        log.setLevel(logging.DEBUG)
        log.handlers = [_Handler()]
