"""The kernel under test."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kgen_guard.core import sources
from kgen_guard.core.errors import UsageError
from kgen_guard.core.extract import extract_code


@dataclass(frozen=True)
class Candidate:
    source: str
    """The text of one Python file."""
    path: str | None = None
    """Where the text came from, for replay commands."""
    is_reply: bool = False
    """Whether `source` is a model's reply, in which the code has yet to be found."""

    @classmethod
    def read(cls, candidate: str | os.PathLike[str]) -> Candidate:
        """Return the candidate for a path, or for source text: a string with a newline in it."""
        if not isinstance(candidate, (str, os.PathLike)):
            raise UsageError(f"a candidate is a path or source text, not a {type(candidate).__name__}")
        if isinstance(candidate, str) and (not candidate or "\n" in candidate):
            return cls(sources.checked(str(candidate), "candidate"))
        return cls(sources.read_text(Path(candidate), "candidate"), os.fspath(candidate))

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()

    @property
    def has_fences(self) -> bool:
        return "```" in self.source or "~~~" in self.source

    def extracted(self, entry_names: Sequence[str]) -> Candidate:
        """Return the candidate without any prose or Markdown round the code that defines one of `entry_names`."""
        if not (self.is_reply or self.has_fences):
            return self
        return Candidate(extract_code(self.source, entry_names) or self.source, self.path)
