"""Parses Python on any thread. In Python 3.11 and early 3.12, two threads in `ast.parse` at once raise SystemError."""

import ast
import threading
import warnings
from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

_Parser = TypeVar("_Parser", bound=Callable[..., ast.AST])
_LOCK = threading.RLock()


def one_at_a_time(parser: _Parser) -> _Parser:
    """Return `parser` behind the lock that `parse_python` takes."""

    @wraps(parser)
    def locked(*args: object, **kwargs: object) -> ast.AST:
        with _LOCK:
            return parser(*args, **kwargs)

    return cast(_Parser, locked)


parse_python = one_at_a_time(ast.parse)  # noqa: TID251
"""`ast.parse`, for all of this package."""


def parse_or_none(source: str) -> ast.Module | None:
    """Return the tree of untrusted text, or None if it does not parse. Python's warnings are dropped."""
    try:
        with _LOCK, warnings.catch_warnings():  # The filters belong to the process, so they need the lock too.
            warnings.simplefilter("ignore")
            return parse_python(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
