"""Reads Python source as people and models save it."""

from __future__ import annotations

import io
import os
import tokenize
from pathlib import Path
from typing import TYPE_CHECKING

from kgen_guard.core.decoding import encoding_of
from kgen_guard.core.errors import UsageError
from kgen_guard.core.extract import extract_code
from kgen_guard.core.text import one_line

if TYPE_CHECKING:
    from kgen_guard.ops.base import Op

MAX_SOURCE_BYTES = 2**20


def read_text(path: Path, what: str) -> str:
    """A source file's text, whatever its encoding mark and line ends."""
    label = f"the {what} {one_line(str(path), 200)}"
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SOURCE_BYTES + 1)
    except FileNotFoundError:
        raise UsageError(f"{label} does not exist") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{label} cannot be read: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_SOURCE_BYTES:
        raise UsageError(f"{label} is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB")
    text = _decode(data)
    if "\0" in text:
        raise UsageError(f"{label} is not a text file")
    return checked(text, what)


def _decode(data: bytes) -> str:
    if encoding_of(data) == "utf-16":
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0])
    except (SyntaxError, UnicodeDecodeError):
        return data.decode("cp1252", errors="replace")


def checked(text: str, what: str) -> str:
    """Source text within the size limit, with plain line ends and only characters that UTF-8 can hold."""
    if len(text) > MAX_SOURCE_BYTES:
        raise UsageError(f"the {what} is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return text.encode(errors="replace").decode()


def is_path(candidate: str | os.PathLike[str]) -> bool:
    return not isinstance(candidate, str) or (bool(candidate) and "\n" not in candidate)


def read_candidate(candidate: str | os.PathLike[str]) -> str:
    """The text of a candidate given by path, or as a string with a newline in it."""
    if not isinstance(candidate, (str, os.PathLike)):
        raise UsageError(f"a candidate is a path or source text, not a {type(candidate).__name__}")
    if is_path(candidate):
        return read_text(Path(candidate), "candidate")
    return checked(str(candidate), "candidate")


def unfenced(text: str, op: Op) -> str:
    """The code inside Markdown fences, if the text is not Python as it stands."""
    return (extract_code(text, op.entry_names) or text) if "```" in text or "~~~" in text else text
