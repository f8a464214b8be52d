"""A handle on a judge process. A problem's code runs there unconfined, so it can be killed and started anew."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

from kgen_guard.core.errors import VerifierError
from kgen_guard.core.text import one_line
from kgen_guard.sandbox.processes import empty_folder, kill_descendants

Progress = Callable[[str, int, int], None]
OUT_OF_TIME = "the time allowed for the request ran out"
POLL_SECONDS = 0.05
_START_SECONDS = 300.0
# Not multiprocessing, which would run the caller's main script again or fork its CUDA context.
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from kgen_guard.pool.process_main import main; main(int(sys.argv[1]))"


class Judge:
    """The process dies with the thread that made it."""

    def __init__(self) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="kgen-guard-judge-"))
        self._pipe, theirs = Pipe()
        self._ready, self._printed = False, b""
        import_path = [*map(os.path.abspath, sys.path), str(Path(__file__).absolute().parents[2])]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *import_path],
                env={**os.environ, "OMP_NUM_THREADS": "1", "TMPDIR": str(self._scratch)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        assert self._process.stderr is not None
        self._errors = self._process.stderr

    @property
    def alive(self) -> bool:
        return not self._pipe.closed and self._process.poll() is None

    def run(
        self,
        call: tuple[str, Callable[..., Any], tuple[object, ...]],
        *,
        check: Callable[[], None],
        progress: Progress | None,
        silence: float,
        limit: float = math.inf,
    ) -> Any:
        """Call a function with its arguments, in a folder. Raises VerifierError if the process is lost.

        `check` raises to abandon the call. The function must report progress every `silence` seconds, and
        return within `limit`.
        """
        if not self._ready:
            try:
                self._listen(check, time.monotonic() + _START_SECONDS, "the judging process did not start")
            except VerifierError:
                self.stop()
                raise
            self._ready = True
        end, reusable = time.monotonic() + limit, False
        try:
            with contextlib.suppress(ConnectionError):
                self._pipe.send(call)
            while True:
                stuck = (time.monotonic() + silence, "the problem's own code did not finish")
                kind, *content = self._listen(check, *min(stuck, (end, OUT_OF_TIME)))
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

    def _listen(self, check: Callable[[], None], deadline: float, late: str) -> tuple[Any, ...]:
        sources: list[Any] = [self._pipe, self._errors]
        while time.monotonic() < deadline:
            check()
            ready: list[Any] = wait(sources, POLL_SECONDS)
            if self._errors in ready:
                chunk = os.read(self._errors.fileno(), 2**16)
                self._printed = (self._printed + chunk)[-1000:]
                sources = sources if chunk else [self._pipe]
            if self._pipe in ready:
                try:
                    message: tuple[Any, ...] = self._pipe.recv()
                except (EOFError, OSError):
                    raise self._died() from None
                self._printed = b""
                return message
            if self._process.poll() is not None and not self._pipe.poll():
                raise self._died()
        raise VerifierError(late)

    def _died(self) -> VerifierError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        if wait([self._errors.fileno()], 0):
            self._printed += os.read(self._errors.fileno(), 2**16)
        self.stop()
        last_words = one_line(self._printed.decode(errors="replace").strip().rpartition("\n")[2])
        return VerifierError(
            f"the judging process died with status {self._process.returncode}: {last_words}".rstrip(": ")
        )

    def stop(self) -> None:
        """Kill it with all that it started, so that nothing of it is left on the GPU."""
        if self._pipe.closed:
            return
        if self._process.poll() is None:
            self._process.send_signal(signal.SIGSTOP)
            kill_descendants(self._process.pid)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._pipe.close()
        self._errors.close()
        empty_folder(self._scratch)
        with contextlib.suppress(OSError):
            self._scratch.rmdir()
