"""Joins a Ray cluster that is already running. Ray is loaded only here, once it is asked for."""

import logging
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec

from kgen_guard.core.errors import UsageError
from kgen_guard.core.text import one_line


@contextmanager
def connected(address: str) -> Iterator[None]:
    if find_spec("ray") is None:
        raise UsageError("--ray needs Ray: pip install 'kgen-guard[ray]'")
    if address != "auto" and _reached(address) in ("127.0.0.1", "::1"):
        # Otherwise Ray swaps a loopback address for the one that it finds by opening a socket to a public host.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    try:
        with redirect_stdout(sys.stderr):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise UsageError(one_line(f"cannot join the Ray cluster at {address}: {error}", 600)) from None
    try:
        yield
    finally:
        ray.shutdown()


def _reached(address: str) -> str:
    """Return the host's IP address. Ray itself takes minutes to give up on one where nothing listens."""
    match = re.fullmatch(r"(?:([\w.-]+)|\[([0-9a-fA-F:]+)\]):(\d{1,5})", address)
    if match is None or int(match[3]) > 65_535:
        raise UsageError(f"--ray takes the head node's HOST:PORT, or auto, not '{one_line(address, 60)}'")
    try:
        with socket.create_connection((match[1] or match[2], int(match[3])), timeout=10) as connection:
            return str(connection.getpeername()[0])
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"no Ray cluster answers at {address}: {cause}") from None
