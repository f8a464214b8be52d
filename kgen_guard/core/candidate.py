"""The kernel under test."""

from __future__ import annotations

import hashlib
import io
import os
import re
import tokenize
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kgen_guard.core import sources
from kgen_guard.core.errors import UsageError
from kgen_guard.core.extract import extract_code


@dataclass(frozen=True)
class Language:
    """What must be known of a kernel language before a candidate is imported. Its `LaunchBackend` does the rest."""

    name: str
    markers: tuple[str, ...]
    """Names of which code in this language mentions at least one."""
    builds_on_import: bool = False
    """Whether importing the candidate may run a slow compiler, and so is given more time."""


TRITON = Language("triton", ("triton",))
CUDA_CPP = Language("cuda_cpp", ("cpp_extension", "load_inline"), builds_on_import=True)
LANGUAGES = (TRITON, CUDA_CPP)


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

    def languages(self, preamble: str = "") -> frozenset[Language]:
        """Return the languages that the code may use, with `preamble` run before it."""
        names = _names_in(preamble) | _names_in(self.source)
        return frozenset(language for language in LANGUAGES if names.intersection(language.markers))

    def extracted(self, entry_names: Sequence[str]) -> Candidate:
        """Return the candidate without any prose or Markdown round the code that defines one of `entry_names`."""
        if not (self.is_reply or self.has_fences):
            return self
        return Candidate(extract_code(self.source, entry_names) or self.source, self.path)


def _names_in(code: str) -> set[str]:
    """Return the names in Python code. Those in strings count, for `import_module` and `exec`; comments do not."""
    names: set[str] = set()
    with suppress(tokenize.TokenError, SyntaxError):  # The worker will report it.
        for token in tokenize.generate_tokens(io.StringIO(code, newline=None).readline):
            if token.type != tokenize.COMMENT:
                names.update(re.findall(r"\w+", token.string))
    return names
