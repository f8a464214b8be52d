"""Loads an op from a built-in name, a user's file or a problem in one of the supported formats."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from kgen_guard.core import plugins
from kgen_guard.core.errors import UsageError
from kgen_guard.core.sources import checked, read_text
from kgen_guard.core.text import one_line
from kgen_guard.ops.builtin import BUILT_IN
from kgen_guard.ops.loaders.flashinfer.files import DefinitionFiles, definition_from_text, read_definition
from kgen_guard.ops.loaders.gpu_mode.files import TaskFiles, read_task

if TYPE_CHECKING:
    from kgen_guard.ops.base import Op

ProblemFiles = DefinitionFiles | TaskFiles
_READERS: dict[str, Callable[[Path], ProblemFiles]] = {".json": read_definition, ".yml": read_task, ".yaml": read_task}
_IN_A_FOLDER = ("definition.json", "task.yml")


@dataclass(frozen=True)
class OpRef:
    """An op, in a form that can be sent to another process without loading it."""

    name: str
    spec: str | Path | None = None
    """A built-in op's name, "FILE.py:NAME" or a problem's path."""
    problem: str = ""
    """A KernelBench problem's source, where there is no `spec`."""
    problem_path: Path | None = None
    """Where that source came from. It only names the op in reports."""
    shapes: str = ""
    """The text of the `shapes.py` beside that source."""
    files: ProblemFiles | None = None
    """The contents of a definition or a GPU MODE task, where there is neither a `spec` nor a source."""

    @classmethod
    def of(cls, op: object) -> OpRef:
        """Refer to an op that the application chose. It may name a file, so never pass a model's or client's text."""
        if isinstance(op, str) and ("\n" in op or op.startswith('{"')):
            return cls.of_problem(op)
        if not isinstance(op, (str, os.PathLike)):
            raise UsageError(
                f"a pool verifies in other processes, so give the op as a name, a path, FILE.py:NAME or a problem's "
                f"source, and not as a {type(op).__name__}"
            )
        if files := problem_files(op):
            return cls.of_files(files)
        check_op(op)
        if not isinstance(op, str):
            return cls(Path(op).stem, Path(op))
        return cls(parts[1] if (parts := plugins.split(op)) else Path(op).stem, str(op))

    @classmethod
    def of_problem(cls, source: str) -> OpRef:
        """Refer to a problem by its text: KernelBench's Python, or a definition's JSON."""
        text = checked(str(source), "problem")
        return (
            cls.of_files(definition_from_text(text)) if text.lstrip().startswith("{") else cls("problem", problem=text)
        )

    @classmethod
    def of_path(cls, path: Path) -> OpRef:
        """Refer to a problem by the contents of its files, which a Ray node could not read."""
        if files := problem_files(path):
            return cls.of_files(files)
        return cls(path.stem, None, read_text(path, "problem"), path, shapes_beside(path))

    @classmethod
    def of_files(cls, files: ProblemFiles) -> OpRef:
        return cls(files.name, problem_path=files.path, files=files)


def _problem_path(op: str | os.PathLike[str] | Op) -> Path | None:
    """Return the file of a problem that is given by its path or by its folder's."""
    if isinstance(op, os.PathLike) or (isinstance(op, str) and op.lower().endswith((".py", *_READERS))):
        return problem_in(Path(op)) or Path(op)
    return problem_in(Path(op)) if isinstance(op, str) and op and op not in BUILT_IN else None


def problem_in(folder: Path) -> Path | None:
    """Return the definition or task that a folder is made for, if any."""
    return next((folder / name for name in _IN_A_FOLDER if os.path.isfile(folder / name)), None)


def is_problem_file(path: Path) -> bool:
    """Return whether a file's name or place marks it as a definition or a task."""
    return path.name in _IN_A_FOLDER or (path.suffix == ".json" and "definitions" in path.absolute().parts)


def problem_files(op: str | os.PathLike[str] | Op) -> ProblemFiles | None:
    """Read a definition or a GPU MODE task. Returns None for any other op."""
    path = _problem_path(op)
    if path and path.suffix.lower() == ".jsonl":
        raise UsageError(one_line(f"{path} is a list of workloads, and not a problem: give their definition", 600))
    if path and os.path.isdir(path):
        raise UsageError(
            one_line(f"the folder {path} holds no {' or '.join(_IN_A_FOLDER)}: name the problem's file", 600)
        )
    return _READERS[path.suffix.lower()](path) if path and path.suffix.lower() in _READERS else None


def check_op(op: str | os.PathLike[str] | Op) -> None:
    """Refuse an unknown name or an unreadable file at once, before torch has loaded."""
    if problem_files(op):
        return
    if path := _problem_path(op):
        read_text(path, "problem")
    elif isinstance(op, str) and (own := plugins.split(op)):
        read_text(own[0], "op file")
    elif isinstance(op, str):
        check_name(op)
    elif not hasattr(op, "signature"):
        raise UsageError(f"an op is a name, a path or the result of define_op, not a {type(op).__name__}")


def shapes_beside(problem: Path | None) -> str:
    """Return the text of the `shapes.py` in a problem's folder, or nothing if there is none."""
    if problem is None or not problem.with_name("shapes.py").is_file():
        return ""
    return read_text(problem.with_name("shapes.py"), "list of shapes")


def check_name(name: str) -> None:
    if name not in BUILT_IN:
        known = ", ".join(BUILT_IN)
        raise UsageError(f"unknown op '{one_line(name, 60)}'; give FILE.py:NAME, or a built-in op: {known}")


def resolve_op(op: str | os.PathLike[str] | Op | OpRef) -> Op:
    """Load a built-in op from its name, a user's from "FILE.py:NAME", or a problem from its path."""
    from kgen_guard.ops.loaders.flashinfer.op import load_definition
    from kgen_guard.ops.loaders.function import load_op
    from kgen_guard.ops.loaders.gpu_mode.op import load_task
    from kgen_guard.ops.loaders.kernelbench import load_problem

    if files := op.files if isinstance(op, OpRef) else problem_files(op):
        return load_task(files) if isinstance(files, TaskFiles) else load_definition(files)
    if isinstance(op, OpRef):
        return load_problem(op.problem, op.problem_path, None, op.shapes) if op.spec is None else resolve_op(op.spec)
    check_op(op)
    if path := _problem_path(op):
        return load_problem(read_text(path, "problem"), path, None, shapes_beside(path))
    if isinstance(op, str) and plugins.split(op):
        return load_op(op)
    if isinstance(op, (str, os.PathLike)):
        found: Op = getattr(import_module(f"kgen_guard.ops.builtin.{BUILT_IN[str(op)]}"), str(op))
        return found
    return op
