"""Parses Python on any thread. In Python 3.11 and early 3.12, two threads in `ast.parse` at once raise SystemError."""

import ast
import threading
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
