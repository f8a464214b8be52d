"""Write a study in the formats asked for."""

from collections.abc import Callable, Iterable
from pathlib import Path

from kgen_guard.core.errors import UsageError
from kgen_guard.core.run_folder import RunFolder
from kgen_guard.core.text import one_line
from kgen_guard.reporting.records import Study
from kgen_guard.reporting.writers.exports import as_csv, as_json, as_junit, as_markdown
from kgen_guard.reporting.writers.page import as_html

FORMATS: dict[str, tuple[str, Callable[[Study], str]]] = {
    "html": ("report.html", as_html),
    "json": ("report.json", as_json),
    "csv": ("report.csv", as_csv),
    "md": ("report.md", as_markdown),
    "junit": ("report.xml", as_junit),
}
_ALIASES = {"all": list(FORMATS), "markdown": ["md"], "xml": ["junit"]}


def choose_formats(given: Iterable[str]) -> list[str]:
    words = [word.strip().lower() for item in given for word in item.split(",")]
    names = [name for word in words for name in _ALIASES.get(word, [word])]
    for name in names:
        if name not in FORMATS:
            raise UsageError(f"unknown format '{one_line(name, 60)}'; choose from {', '.join(FORMATS)}, all")
    return list(dict.fromkeys(names))


def write(study: Study, folder: Path, name: str) -> Path:
    """Write one format into `folder`, replacing an earlier report. No run reads these files, so none is disturbed."""
    file, render = FORMATS[name]
    if folder.resolve().name.startswith("round-") and (folder / "prompt.md").exists():
        raise UsageError(f"{folder} holds a round, which has a report of its own: give another --out")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot use {folder} as a folder: {error.strerror}") from None
    try:
        return RunFolder(folder).write(file, render(study))
    except UsageError as error:
        raise UsageError(f"{error}; --out DIR writes elsewhere") from None
