"""Parses the JSON and YAML files of problems. A mistake is named by its line or its field. Imports no torch."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kgen_guard.core import sources
from kgen_guard.core.errors import UsageError
from kgen_guard.core.text import one_line

_Model = TypeVar("_Model", bound=BaseModel)


def read_document(path: Path, what: str) -> str:
    return sources.decode(sources.read_bytes(path, what), str(path)).rstrip("\x1a")


def parse_json(text: str, file: object, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UsageError(one_line(f"{file}, line {line}: not valid JSON: {error.msg}", 600)) from None
    except (RecursionError, ValueError):
        raise UsageError(one_line(f"{file} is nested too deeply, or holds too long a number", 600)) from None


def validated(model: type[_Model], fields: Any, where: object) -> _Model:
    """Return the fields as a `model`. Raises UsageError, naming the first field that is wrong."""
    if fields is None:
        raise UsageError(one_line(f"{where} is empty", 600))
    if not isinstance(fields, dict):
        raise UsageError(one_line(f"{where} must hold named fields, and not a {type(fields).__name__}", 600))
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "model_type":
            message = "it must hold named fields"
        given = "" if isinstance(fault["input"], dict) else f", not {one_line(repr(fault['input']), 60)}"
        field = ".".join(map(str, fault["loc"]))
        raise UsageError(one_line(f"{where}: {field}: {message[0].lower()}{message[1:]}{given}", 600)) from None
