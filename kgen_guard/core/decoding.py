"""Turns the bytes of a user's file into text."""

from __future__ import annotations

import codecs

from kgen_guard.core.errors import UsageError


def encoding_of(start: bytes) -> str:
    """UTF-16 if its mark says so, as in files that PowerShell writes. Otherwise UTF-8, with or without a mark."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def decode(data: bytes, name: str) -> str:
    """Text with plain line ends, or a UsageError that names the line."""
    try:
        return data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: not UTF-8 text; save the file as UTF-8") from None
