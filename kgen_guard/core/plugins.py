"""Loads the ops and gates that users define in files of their own, named as "FILE.py:NAME"."""

from __future__ import annotations

import hashlib
import inspect
import re
import sys
import traceback
from collections.abc import Iterable
from contextlib import redirect_stdout, suppress
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import GATE_IDS, INTEGRITY
from kgen_guard.core.sources import read_text
from kgen_guard.core.text import one_line

if TYPE_CHECKING:
    from kgen_guard.gates.base import Gate


def split(spec: str) -> tuple[Path, str] | None:
    """The file and the name, or None if `spec` is not of that form."""
    file, _, name = spec.rpartition(":")
    return (Path(file), name) if file and name.isidentifier() else None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def load(spec: str, what: str) -> tuple[object, str]:
    """The named object, and the source of its file. The file is trusted: it runs in this process."""
    if (parts := split(spec)) is None:
        raise UsageError(f"name the {what} as FILE.py:NAME, not '{one_line(spec, 100)}'")
    path, name = parts
    source = read_text(path, f"{what} file")
    module = _run(source, path.absolute(), what)
    if not hasattr(module, name):
        raise UsageError(f"the {what} file {one_line(str(path), 200)} defines no {name}")
    return getattr(module, name), source


@lru_cache(maxsize=32)
def _run(source: str, path: Path, what: str) -> ModuleType:
    module = ModuleType(f"kgen_guard_user_{digest(source + str(path))[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == str(path)]
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        where = f" at line {lines[-1]}" if lines else ""
        raise UsageError(one_line(f"the {what} file {path} is unusable{where}: {cause}", 600)) from error
    return module


def load_gates(given: Iterable[object]) -> list[Gate]:
    """Instances of a user's gates, each given as an instance, a class or "FILE.py:CLASS"."""
    gates = [_gate(item) for item in given]
    taken = [name.lower() for name in (*GATE_IDS, INTEGRITY)]
    for gate in gates:
        if gate.id.lower() in taken:
            raise UsageError(f"two gates have the id {gate.id}")
        taken.append(gate.id.lower())
    return gates


def _gate(item: object) -> Gate:
    from kgen_guard.gates.custom import CustomGate

    found = load(item, "gate")[0] if isinstance(item, str) else item
    if isinstance(found, type) and issubclass(found, CustomGate):
        try:
            found = found()
        except Exception as error:
            raise UsageError(one_line(f"the gate {item} cannot be constructed: {error}")) from error
    if not isinstance(found, CustomGate):
        raise UsageError(f"{one_line(str(item), 100)} is not a subclass of kgen_guard.CustomGate")
    if not re.fullmatch(r"[A-Za-z][\w-]{0,23}", str(getattr(found, "id", ""))):
        raise UsageError(f"the gate {type(found).__name__} needs an `id` of up to 24 letters, digits and hyphens")
    return found


def gate_fingerprint(item: object) -> str:
    """Changes when the gate's code does, as far as that can be read."""
    gate, source = _gate(item), load(item, "gate")[1] if isinstance(item, str) else ""
    with suppress(OSError, TypeError):
        source = source or inspect.getsource(type(gate))
    return f"{gate.id} {digest(source)[:12]}"
