"""Makes text from candidates and models safe to print."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that no terminal acts on them. Newlines and tabs stay."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def clip(text: str, limit: int) -> str:
    """Cut the middle out of `text` so that at most `limit` characters remain."""
    if len(text) <= limit:
        return text
    gap = " [...] "
    kept = max(limit - len(gap), 0)
    tail = kept // 3
    return (text[: kept - tail] + gap + text[len(text) - tail :])[:limit]


def one_line(text: str, limit: int = 300) -> str:
    """Return printable text on a single line of at most `limit` characters."""
    return clip(printable(" ".join(text.split())), limit)


def natural_order(name: object) -> str:
    """Return a sort key that puts problem 9 before problem 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))
