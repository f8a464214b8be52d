"""Escape untrusted text (a kernel, a reply, an id, a model's name), so that no output format acts on it."""

import re

from kgen_guard.core.text import clip, printable

# Direction marks, line separators and the two non-characters that XML forbids.
_INVISIBLE = re.compile("[\u061c\u200e\u200f\u2028\u2029\ufeff\ufffe\uffff]")
# A spreadsheet set up for semicolons starts a new cell at each one.
_FORMULA = re.compile('(^|;)(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20])')
_MARKDOWN = re.compile(r"[\\`*\[\]#~$@{}]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.", re.IGNORECASE)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "|": "&#124;"})


def visible(text: str) -> str:
    """Spell out whatever a terminal would act on, would reorder the text, or is illegal in XML."""
    return _INVISIBLE.sub(lambda match: ascii(match.group())[1:-1], printable(text.replace("\r\n", "\n")))


def line(text: str, limit: int = 2000) -> str:
    """Return `visible` text on one line of at most `limit` characters."""
    return clip(" ".join(visible(text).split()), limit)


def cell(text: str) -> str:
    """Escape a CSV cell. An apostrophe makes a spreadsheet read a formula as text."""
    return _FORMULA.sub(r"\1'", line(text))


def markdown(text: str) -> str:
    """Escape text for a Markdown table's cell, or for a place after other text in a line."""
    return _MARKDOWN.sub(r"\\\g<0>", line(text)).translate(_ENTITIES)
