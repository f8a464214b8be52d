"""A judge in a process of its own. A problem's code runs in its judge, so a judge can be lost too."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from kgen_guard.core.settings import Settings
from kgen_guard.pool.judges.work import JudgeLost, Result, Unjudged, Work

_DISMISSAL_SECONDS = 5.0
_SILENT_TIMEOUTS = 20
"""A judge that finishes no probe within this many timeouts is stuck in the problem's own code."""


class JudgeProcess:
    """Starts when it is first given work. With `alone`, it keeps only one worker on its GPU."""

    def __init__(self, settings: Settings, alone: bool = False, folder: Path | None = None) -> None:
        self._settings, self._alone, self._folder = settings, alone, folder
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False

    def ready(self) -> bool:
        return True

    def do(self, work: Work) -> Result:
        process = self._process or self._start()
        if self._stopped:
            process.kill()
        try:
            self._pipe.send(work)
            while self._pipe.poll(min(_SILENT_TIMEOUTS * self._settings.timeout, 1e6)):
                result: Result | None = self._pipe.recv()
                if result is not None:
                    return result
        except (EOFError, OSError):
            self.dismiss()
            raise JudgeLost(f"the process that judges it died with status {process.returncode}") from None
        process.kill()
        self.dismiss()
        return Unjudged("the problem's own code did not finish")

    def dismiss(self) -> None:
        if (process := self._process) is None:
            return
        with self._pipe, process:
            with suppress(OSError):
                self._pipe.send(None)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_DISMISSAL_SECONDS)
            process.kill()
        self._process = None

    def stop(self) -> None:
        """Its warm parent sees the connection close, and clears up."""
        self._stopped = True
        if process := self._process:
            process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        self._pipe, theirs = Pipe()
        import_path = os.pathsep.join(map(os.path.abspath, sys.path))
        # Not `-m`, which would put the working folder, perhaps full of kernels, on the import path.
        launch = f"import sys; del sys.path[0]; import runpy; runpy.run_module({__package__!r}, run_name='__main__')"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", launch, str(theirs.fileno())],
                env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": import_path},
                cwd=self._folder,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # It ends when this closes, however its parent died.
                stdout=2,  # What a problem prints must not get into `--json`.
                start_new_session=True,
            )
        self._pipe.send((self._settings, self._alone))
        return self._process
