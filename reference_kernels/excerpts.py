"""Cuts one self-contained candidate out of a file that holds several."""

from __future__ import annotations

import ast
from functools import cache
from pathlib import Path


@cache
def excerpt(path: Path, entry: str) -> str:
    """The file without the top-level functions and classes that `entry` never reaches."""
    text = path.read_text(encoding="utf-8")
    tree = ast.parse(text)
    definitions = {node.name: node for node in tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    needed, pending = set(), [entry]
    while pending:
        if (name := pending.pop()) in definitions and name not in needed:
            needed.add(name)
            pending += [node.id for node in ast.walk(definitions[name]) if isinstance(node, ast.Name)]
    lines = text.splitlines(keepends=True)
    for node in reversed([node for name, node in definitions.items() if name not in needed]):
        first = min(part.lineno for part in (node, *node.decorator_list))
        del lines[first - 3 : node.end_lineno]
    return "".join(lines)
