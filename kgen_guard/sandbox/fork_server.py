"""The verifier's handles on fork servers: processes that import torch once, and fork a worker for each candidate.

This module imports no torch, so that a server can start while the verifier is still loading.
"""

import atexit
import contextlib
import json
import os
import pickle
import socket
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kgen_guard.core.errors import VerifierError
from kgen_guard.core.text import one_line
from kgen_guard.sandbox import isolation, limits
from kgen_guard.sandbox.processes import empty_folder, kill_tree, remove_folder

_START_SECONDS = 300.0
_STOP_SECONDS = 30.0


@dataclass(frozen=True)
class WorkerExit:
    """How a worker ended."""

    abuse: str | None = None
    """The limit that it broke."""
    status: int | None = None
    output: str = ""
    starved: bool = False
    """Whether the system killed it because others had used up the memory."""
    bad_address: bool = False
    """Whether its last output reports an illegal or misaligned address on the GPU."""


class ForkServer:
    """A fork server process (`worker/supervisor.py`), and the scratch folder of whichever worker it is running."""

    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="kgen-guard-")).resolve()
        self._nodes = isolation.gpu_nodes()
        self._ready = False
        self._standing_by: tuple[socket.socket, int] | None = None
        self.sandboxed = bool(isolation.wrapper(self.scratch))
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        with theirs:
            self._process = isolation.start(
                "kgen_guard.worker.supervisor",
                theirs.fileno(),
                self.scratch,
                scratch=self.scratch,
                pass_fds=[theirs.fileno()],
                stdout=self._log,
                stderr=self._log,
            )

    @property
    def usable(self) -> bool:
        return self._process.poll() is None and self._nodes == isolation.gpu_nodes()

    def take_worker(self, memory_bytes: int) -> tuple[socket.socket, int]:
        """Return the channel and the arena of a worker that has run nothing yet."""
        standing_by, self._standing_by = self._standing_by, None
        return standing_by or self._fork(memory_bytes)

    def stand_by(self, device: str) -> None:
        """Have the next worker open its CUDA context now, while the verifier is busy with another."""
        from kgen_guard.sandbox.protocol import StandBy, send

        self._standing_by = self._fork(limits.memory_bytes())
        send(self._standing_by[0], pickle.dumps(StandBy(device)))

    def _fork(self, memory_bytes: int) -> tuple[socket.socket, int]:
        from kgen_guard.sandbox import arena

        if not self._ready and self._listen(_START_SECONDS) is None:
            self._log.seek(0)
            log = self._log.read()[-400:].decode(errors="replace")
            raise VerifierError(f"the worker process did not start: {one_line(log, 400)}")
        self._ready = True
        descriptor = arena.create()
        ours, theirs = socket.socketpair()
        with theirs:
            order = json.dumps({"memory_bytes": memory_bytes}).encode()
            socket.send_fds(self._control, [order], [theirs.fileno(), descriptor])
        return ours, descriptor

    def allow_memory(self, memory_bytes: int) -> None:
        with contextlib.suppress(OSError):
            self._control.send(json.dumps({"memory_bytes": memory_bytes}).encode())

    def end_worker(self, grace: float = 0.0) -> WorkerExit:
        """Let the worker end by itself for `grace` seconds, then kill it with all its descendants."""
        reply = self._listen(grace) if grace else None
        if reply is None:
            with contextlib.suppress(OSError):
                self._control.send(b"{}")
            reply = self._listen(_STOP_SECONDS)
        if reply is None:
            self.close()
            return WorkerExit(abuse="it stopped the process that supervises it")
        return WorkerExit(**json.loads(reply))

    def close(self) -> None:
        if self._process.poll() is None:
            kill_tree(self._process)
        if self._standing_by is not None:
            channel, descriptor = self.take_worker(0)
            channel.close()
            os.close(descriptor)
        self._control.close()
        self._log.close()
        remove_folder(self.scratch)

    def _listen(self, seconds: float) -> bytes | None:
        try:
            self._control.settimeout(seconds)
            return self._control.recv(2**16) or None
        except OSError:
            return None


_idle: list[ForkServer] = []
_stand_by_on: list[str] = []
_lock = threading.Lock()


def warm(stand_by_on: str | None = None) -> None:
    """Start a fork server in the background, unless one is idle.

    For a run of many candidates, `stand_by_on` names their GPU. Two servers then alternate, and the idle
    one holds a worker with an open CUDA context.
    """
    with _lock:
        if stand_by_on is not None:
            _stand_by_on[:] = [stand_by_on]
        while len(_idle) < (1 if stand_by_on is None else 2):
            _idle.append(ForkServer())


@contextlib.contextmanager
def borrow() -> Iterator[ForkServer]:
    """Lend a fork server to the caller alone. Concurrent callers get one each."""
    with _lock:
        server = _idle.pop(0) if _idle else None
    if server is not None and not server.usable:
        server.close()
        server = None
    server = server or ForkServer()
    try:
        yield server
    except BaseException:
        server.close()
        raise
    empty_folder(server.scratch)
    if _stand_by_on and server.usable:
        server.stand_by(_stand_by_on[0])
    with _lock:
        _idle.append(server)


@atexit.register
def close_idle() -> None:
    with _lock:
        while _idle:
            _idle.pop().close()


os.register_at_fork(after_in_child=_idle.clear)
