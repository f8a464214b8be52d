"""The kernel under test."""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import sys
import tokenize
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kgen_guard.core import entry_points, source_tree, sources
from kgen_guard.core.entry_points import Located, is_dotted_name
from kgen_guard.core.errors import UsageError
from kgen_guard.core.extract import extract_code
from kgen_guard.core.solution import Solution
from kgen_guard.core.source_tree import SourceTree
from kgen_guard.core.text import one_line

CandidateLike = str | os.PathLike[str] | Callable[..., Any]
"""What `Candidate.read` takes."""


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
    """A kernel's code. `Candidate(text)` is one self-contained file, and never names a path or a module."""

    source: str
    """The text of the Python file that has the entry point."""
    path: str | None = None
    """How the command line names the candidate, for replay commands."""
    is_reply: bool = False
    """Whether `source` is a model's reply, in which the code has yet to be found."""
    entry: str | None = None
    """The function or class to call, which may be dotted. None if it has the name that the op gives it."""
    module: str | None = None
    """The module of the first tree that has the entry point. None if `source` is run by itself."""
    is_folder: bool = False
    """Whether `module` is a package in which that module has yet to be found."""
    trees: tuple[SourceTree, ...] = ()
    """The files that count as its own work: its package and siblings, and then any other own packages."""
    import_path: tuple[str, ...] = ()
    """The caller's `sys.path` when the candidate was read. A fork server may have started before that."""
    takes_outputs: bool = False
    """Whether the entry point takes its outputs as trailing arguments, in place of returning them."""
    unsupported: str | None = None
    """Why it cannot be run, if its language rules that out."""

    @classmethod
    def read(cls, candidate: CandidateLike) -> Candidate:
        """Return the candidate that an application names. This reads files, so never pass a model's or client's text.

        It may be source text (a string with a newline in it), a file, a folder, either with ":NAME" after it,
        "PACKAGE.MODULE:NAME", a solution's JSON file, or an importable function or class.
        """
        if isinstance(candidate, str) and (not candidate or "\n" in candidate):
            return cls(sources.checked(str(candidate), "candidate"))
        if isinstance(candidate, (str, os.PathLike)):
            return cls._read_named(os.fspath(candidate))
        if not callable(candidate):
            kind = type(candidate).__name__
            raise UsageError(f"a candidate is a path or source text, or a function or class, not a {kind}")
        return cls._of(*entry_points.of_object(candidate))

    @classmethod
    def of_solution(cls, solution: Solution, path: str | None = None) -> Candidate:
        """Return the candidate in a solution of flashinfer-bench or SOL-ExecBench."""
        located = solution.locate()
        return cls(
            source=located.tree.source_of(located.module),
            path=path,
            entry=solution.entry,
            module=located.module,
            trees=(located.tree,),
            takes_outputs=solution.spec.destination_passing_style,
            unsupported=solution.unsupported,
        )

    @classmethod
    def _read_named(cls, spec: str) -> Candidate:
        where, _, name = spec.rpartition(":")
        entry = name if where and is_dotted_name(name) and not os.path.lexists(spec) else None
        if entry and is_dotted_name(where) and not os.path.isfile(where):
            if located := entry_points.of_module(where):
                return cls._of(spec, located, entry)
            if not os.path.isdir(where) and not where.endswith(".py"):
                raise UsageError(f"the module {one_line(where, 200)} is neither installed nor in the working folder")
        module, _, last = spec.rpartition(".")
        is_dotted = module and last != "py" and is_dotted_name(spec) and not os.path.lexists(spec)
        if is_dotted and entry_points.of_module(module):
            raise UsageError(f"put a colon before the function's name: {one_line(f'{module}:{last}', 200)}")
        path = Path(where if entry else spec)
        if os.path.isdir(path):
            return cls._of(spec, entry_points.of_folder(path), entry)
        text = sources.read_text(path, "candidate")
        if path.suffix.lower() == ".json" and text.lstrip()[:1] in "{[":
            kernel = cls.of_solution(Solution.parse(text, path), spec)
            return replace(kernel, entry=entry or kernel.entry)
        if not path.is_file() or (entry is None and entry_points.stands_alone(path, text)):
            return cls(text, spec, entry=entry, import_path=_import_path())
        return cls._of(spec, entry_points.of_file(path, text), entry)

    @classmethod
    def _of(cls, spec: str, located: Located, entry: str | None) -> Candidate:
        return cls(
            source=located.tree.source_of(located.module),
            path=spec,
            entry=entry,
            module=located.module,
            is_folder=located.is_folder,
            trees=(located.tree,),
            import_path=_import_path(),
        )

    @property
    def is_one_file(self) -> bool:
        """Whether `source` is all that there is to it."""
        return not (self.trees or self.entry or self.takes_outputs)

    @property
    def files(self) -> dict[str, str]:
        """The text of each file of its trees, by the path that findings give."""
        return {name: text for tree in self.trees for name, text in tree.files.items()}

    @property
    def sha256(self) -> str:
        """The hash of its one file, or else of all its own files and its entry point, wherever they lie."""
        if self.is_one_file:
            return hashlib.sha256(self.source.encode()).hexdigest()
        trees = [sorted(tree.files.items()) for tree in self.trees]
        whole = json.dumps([self.source, self.module, self.entry, self.takes_outputs, trees])
        return hashlib.sha256(whole.encode()).hexdigest()

    @property
    def has_fences(self) -> bool:
        return self.module is None and ("```" in self.source or "~~~" in self.source)

    def languages(self, preamble: str = "") -> frozenset[Language]:
        """Return the languages that the code may use, with `preamble` run before it."""
        names = _names_in(preamble) | _names_in(self.source)
        others = "\n".join(self.files.values())  # Too much to tokenise, so comments count here.
        return frozenset(
            language for language in LANGUAGES if any(word in names or word in others for word in language.markers)
        )

    def owning(self, packages: Iterable[str]) -> Candidate:
        """Return the candidate with these importable packages as its own work too."""
        new = [name for name in packages if not any(name in tree.modules for tree in self.trees)]
        if not new:
            return self
        return replace(self, trees=(*self.trees, *map(source_tree.read_package, new)), import_path=_import_path())

    def extracted(self, entry_names: Sequence[str]) -> Candidate:
        """Return the candidate narrowed to the code with the entry point: a folder's module, or a reply's code."""
        names = [self.entry] if self.entry else entry_names
        if self.is_folder and self.module:
            module = entry_points.module_defining(names, self.module, self.trees[0])
            return replace(self, source=self.trees[0].source_of(module), module=module, is_folder=False)
        if not (self.is_reply or self.has_fences):
            return self
        return replace(self, source=extract_code(self.source, names) or self.source, is_reply=False)


def _import_path() -> tuple[str, ...]:
    return tuple(filter(os.path.isabs, sys.path))


def _names_in(code: str) -> set[str]:
    """Return the names in Python code. Those in strings count, for `import_module` and `exec`; comments do not."""
    names: set[str] = set()
    with suppress(tokenize.TokenError, SyntaxError):  # The worker will report it.
        for token in tokenize.generate_tokens(io.StringIO(code, newline=None).readline):
            if token.type != tokenize.COMMENT:
                names.update(re.findall(r"\w+", token.string))
    return names
