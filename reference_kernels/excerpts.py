"""Makes one self-contained candidate out of files that hold several."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from kgen_guard.core.parsing import parse_python

_PACKAGE = "kgen_guard.reference_kernels."
_FUTURE = "from __future__ import annotations\n"


@cache
def excerpt(path: Path, *entries: str) -> str:
    """The file and the gold modules that it imports, without the functions and classes that no entry reaches."""
    text, tree = _whole(path)
    definitions = {node.name: node for node in tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    statements = [node for node in tree.body if isinstance(node, (ast.Assign, ast.If))]
    needed, pending = set(), [*entries, *(name for node in statements for name in _names(node))]
    while pending:
        if (name := pending.pop()) in definitions and name not in needed:
            needed.add(name)
            pending += _names(definitions[name])
    lines = text.splitlines(keepends=True)
    for node in reversed([node for name, node in definitions.items() if name not in needed]):
        start = min(part.lineno for part in (node, *node.decorator_list))
        del lines[start - 3 : node.end_lineno]
    return "".join(lines)


@cache
def _whole(path: Path) -> tuple[str, ast.Module]:
    """The file and the gold modules that it imports, as one text, with its syntax tree."""
    first, *others = _kept_apart(_joined(path, set()))
    text = "\n\n".join([first, *(other.replace(f"{_FUTURE}\n", "") for other in others)])
    return text, parse_python(text)


@cache
def _names(node: ast.AST) -> list[str]:
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]


def _kept_apart(modules: Iterator[str]) -> Iterator[str]:
    """Renames a module's private function if an earlier module has one of that name, which it would replace."""
    taken: set[str] = set()
    for text in modules:
        for node in parse_python(text).body:
            if isinstance(node, ast.FunctionDef) and (name := node.name).startswith("_"):
                while name in taken:
                    name += "_"
                taken.add(name)
                text = re.sub(rf"(?<![\w.]){node.name}\b", name, text)
        yield text


def _joined(path: Path, seen: set[str]) -> Iterator[str]:
    """The text of each gold module that the file imports names from, and then its own without those imports."""
    text = path.read_text(encoding="utf-8")
    lines = text.splitlines(keepends=True)
    for node in parse_python(text).body:
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith(_PACKAGE):
            for line in range(node.lineno - 1, node.end_lineno or 0):
                lines[line] = ""
            if (module := node.module.removeprefix(_PACKAGE)) not in seen:
                seen.add(module)
                yield from _joined(Path(__file__).parent / f"{module.replace('.', '/')}.py", seen)
    yield "".join(lines)
