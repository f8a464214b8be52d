"""Reads a `shapes.py`, which lists further sizes of the problem beside it as `SHAPES = [{"M": 1, ...}, ...]`."""

import ast
from collections.abc import Iterator

from kgen_guard.core.errors import UsageError
from kgen_guard.core.parsing import parse_python
from kgen_guard.core.text import one_line

_MOST_SHAPES = 64


def parse_shapes(text: str, constants: dict[str, int]) -> list[dict[str, int]]:
    """Return each listed shape under the names of the problem's `constants`, which may differ in case.

    The file is not run. Raises UsageError if it is not such a list.
    """
    try:
        (listed,) = _values_of_shapes(parse_python(text))
        shapes = [dict(shape) for shape in ast.literal_eval(listed)]
    except (SyntaxError, ValueError, TypeError):
        raise UsageError("it does not set SHAPES, once, to a literal list of dicts") from None
    if len(shapes) > _MOST_SHAPES:
        raise UsageError(f"it lists more than {_MOST_SHAPES} shapes")
    names = {name.lower(): name for name in constants} | {name: name for name in constants}
    found = []
    for shape in shapes:
        sizes = {}
        for key, size in shape.items():
            name = names.get(key) or names.get(str(key).lower())
            if name is None or type(size) is not int or size < 1:
                raise UsageError(one_line(f"{key!r}: {size!r} is not a positive size for a constant of the problem"))
            sizes[name] = size
        found.append(sizes)
    return found


def _values_of_shapes(tree: ast.Module) -> Iterator[ast.expr]:
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and target.id == "SHAPES":
                yield node.value
