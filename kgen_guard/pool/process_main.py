"""The inside of a pool's judge process: it runs the functions that it is sent, one at a time."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from multiprocessing.connection import Connection

from kgen_guard.core.errors import UsageError, VerifierError
from kgen_guard.sandbox import fork_server

_PR_SET_PDEATHSIG = 1


def main(descriptor: int) -> None:
    """Sends ("ready",), then for each function any ("progress", ...) and one ("done", value, error, reusable)."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    fork_server.warm()
    from kgen_guard.pool.torch_state import TorchState

    state = TorchState()
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(("ready",))
        while True:
            folder, function, arguments = pipe.recv()
            value = None
            error: Exception | None = None
            try:
                os.chdir(folder)
                value = function(*arguments, lambda *step: pipe.send(("progress", *step)))
            except UsageError as caught:
                error = UsageError(str(caught))
            except VerifierError as caught:
                error = VerifierError(str(caught))
            pipe.send(("done", value, error, state.is_intact()))
