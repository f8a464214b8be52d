"""The inside of a judge process. Its argument is the descriptor of its connection."""

from __future__ import annotations

import os
import sys
import threading
from multiprocessing.connection import Connection

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import UsageError, VerifierError
from kgen_guard.core.settings import Settings
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.pool.judges.work import Result, Unjudged, Work
from kgen_guard.sandbox import fork_server
from kgen_guard.verifier.evaluate import InProcess, Task, evaluate


def _perform(work: Work, settings: Settings, pipe: Connection) -> Result:
    from kgen_guard.ops.loaders.kernelbench import load_problem
    from kgen_guard.verifier.timing import time_against_baseline

    settings = settings.model_copy(update={**work.options, "seed": settings.seed if work.seed is None else work.seed})
    try:
        op = resolve_op(work.op) if work.op else load_problem(work.problem, work.problem_path)
        if work.timed:
            return time_against_baseline(Candidate(work.kernel), op, settings, 30)
        label = str(work.kernel_path) if work.kernel_path else None
        return evaluate(Task(Candidate(work.kernel, label), op, settings), InProcess(lambda *_: pipe.send(None))).report
    except (UsageError, VerifierError) as error:
        return Unjudged(str(error))


def _serve(pipe: Connection) -> None:
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def die_with_parent() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()
    settings, alone = pipe.recv()
    # A worker that stands by would open its CUDA context while another is being timed.
    fork_server.warm(stand_by_on=None if settings.emulated or alone else settings.device)
    while (work := pipe.recv()) is not None:
        pipe.send(_perform(work, settings, pipe))
    fork_server.close_idle()
    os._exit(0)


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, BrokenPipeError, ConnectionResetError):  # Its parent was killed.
        os._exit(1)
