"""What the readers of all three kinds of run do alike."""

from __future__ import annotations

import os
from typing import Any

from kgen_guard.core.run_folder import RunFolder
from kgen_guard.core.settings import Conditions
from kgen_guard.reporting.readers.entries import Entries
from kgen_guard.reporting.records import Study


def study_of(folder: RunFolder, job: Conditions, entries: Entries, **fields: Any) -> Study:
    return Study(
        run=os.fsencode(folder.path.resolve().name).decode(errors="backslashreplace"),
        conditions=Conditions(**job.model_dump(include=set(Conditions.model_fields))),
        environments=entries.environments,
        gates=entries.gates,
        **fields,
    )


def labelled(name: str, scripted: bool) -> str:
    return f"{name} (scripted)" if scripted and "scripted" not in name else name
