"""Reads Python source as people and models save it."""

from __future__ import annotations

import io
import tokenize
from pathlib import Path

from kgen_guard.core.decoding import encoding_of
from kgen_guard.core.errors import UsageError
from kgen_guard.core.text import one_line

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
