"""How a front end follows a run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from kgen_guard.core.records import Progress
from kgen_guard.loop.records import Job, Round


class Watcher:
    """Receives a call at each step of a run. This one ignores them, and the terminal's prints them."""

    def opened(self, job: Job, folder: Path, stored: Sequence[Round]) -> None: ...

    def started(self, number: int) -> None: ...

    def note(self, message: str) -> None: ...

    def waiting(self, what: str) -> AbstractContextManager[object]:
        return nullcontext()

    def verifying(self) -> AbstractContextManager[Progress | None]:
        return nullcontext()

    def finished(self, round: Round) -> None: ...
