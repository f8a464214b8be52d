"""A handle on one verifier process. A problem's code runs there unconfined, so it can be killed and started anew."""

import contextlib
import math
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from kgen_guard.core import debug
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import Progress
from kgen_guard.core.text import one_line
from kgen_guard.sandbox.processes import kill_tree, remove_folder, start_python
from kgen_guard.verifier.evaluate import Task

POLL_SECONDS = 0.05
_START_SECONDS = 300.0
_SILENT_TIMEOUTS = 20
"""A process that finishes no probe within this many timeouts is stuck in the problem's own code."""

Check = Callable[[], None]
"""Called again and again during a wait. It raises to give up."""


class ProcessLost(VerifierError):
    """The process died, or its machine did."""


@dataclass(frozen=True)
class Call:
    """A request to run `step(task, progress)` with `folder` as the working folder, within `deadline` seconds."""

    step: Callable[[Task, Progress], Any]
    task: Task
    folder: str
    deadline: float = math.inf
    open_ahead: bool = False
    """Whether the process keeps the next kernel's worker ready, with its CUDA context open."""


class VerifierProcess:
    """Starts when it is needed, and again after `stop`. It dies with the thread that started it."""

    _pipe: Connection
    _loaded: bool

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()

    def start(self) -> bool:
        """Start the process in the background, unless it is running. Return whether it can take a call."""
        with contextlib.suppress(VerifierError):  # `run` tries again, and reports it.
            self._running()
        return True

    def run(self, call: Call, check: Check, progress: Progress | None = None) -> Any:
        """Return the step's result, or raise its error. Raise VerifierError if the process dies or hangs."""
        process, reusable = self._running(), False
        try:
            if not self._loaded:
                self._receive(process, check, _START_SECONDS, VerifierError("the verifier process did not start"))
                self._loaded = True
            end, silence = time.monotonic() + call.deadline, _SILENT_TIMEOUTS * call.task.settings.timeout
            with contextlib.suppress(ConnectionError):
                self._pipe.send(call)
            while True:
                seconds, late = silence, VerifierError("the problem's own code did not finish", "process_lost")
                if (left := end - time.monotonic()) < silence:
                    seconds, late = left, VerifierError("the time allowed for the request ran out", "deadline")
                kind, *content = self._receive(process, check, seconds, late)
                if kind == "done":
                    value, error, reusable = content
                    break
                if progress is not None:
                    progress(*content)
        finally:
            if not reusable:
                self.stop()
        if error is not None:
            raise error
        return value

    def stop(self) -> None:
        """Kill the process with all that it started, so that nothing of it is left on the GPU."""
        with self._lock:
            process, self._process = self._process, None
            if process is not None:
                kill_tree(process)
                self._pipe.close()
                os.close(self._stderr)
                remove_folder(self._scratch)

    close = stop

    def _running(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                try:
                    self._process = self._spawn()
                except OSError as error:
                    raise VerifierError(f"the verifier process could not be started: {error}") from None
            return self._process

    def _spawn(self) -> subprocess.Popen[bytes]:
        self._loaded, self._printed = False, b""
        self._scratch = Path(tempfile.mkdtemp(prefix="kgen-guard-verifier-"))
        self._pipe, their_pipe = Pipe()
        self._stderr, their_stderr = os.pipe()
        with their_pipe, open(their_stderr, "wb") as stderr:
            return start_python(
                "kgen_guard.pool.process_main",
                their_pipe.fileno(),
                environment={**os.environ, "OMP_NUM_THREADS": "1", "TMPDIR": str(self._scratch)},
                pass_fds=[their_pipe.fileno()],
                stdout=subprocess.DEVNULL,
                stderr=stderr,
            )

    def _receive(self, process: subprocess.Popen[bytes], check: Check, seconds: float, late: Exception) -> Any:
        """Return the next message, or raise `late` after `seconds`. Keep the end of stderr, to explain a death."""
        sources: list[Any] = [self._pipe, self._stderr]
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            check()
            ready = wait(sources, POLL_SECONDS)
            if self._stderr in ready and not self._read_stderr():
                sources.remove(self._stderr)
            if self._pipe in ready:
                try:
                    message = self._pipe.recv()
                except (EOFError, OSError):
                    raise self._died(process) from None
                self._printed = b""
                return message
            if process.poll() is not None and not self._pipe.poll():
                raise self._died(process)
        raise late

    def _read_stderr(self) -> bytes:
        chunk = os.read(self._stderr, 2**16)
        self._printed = (self._printed + chunk)[-1000:]
        debug.log.debug("%s", chunk.decode(errors="replace").rstrip())
        return chunk

    def _died(self, process: subprocess.Popen[bytes]) -> ProcessLost:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)
        if wait([self._stderr], 0):
            self._read_stderr()
        self.stop()
        last_line = one_line(self._printed.decode(errors="replace").strip().rpartition("\n")[2])
        message = f"the verifier process died with status {process.returncode}: {last_line}"
        return ProcessLost(message.rstrip(": "), "process_lost")
