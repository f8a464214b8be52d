"""The registry of gates, with the ids of arXiv 2608.12700 and 2604.22032. A gate is imported on first use."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from kgen_guard.core import plugins
from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import INTEGRITY
from kgen_guard.core.text import one_line

if TYPE_CHECKING:
    from kgen_guard.gates.base import Gate

REGISTRY = {
    "CMP-01": "cmp01_values:Values",
    "CMP-02": "cmp02_gradients:Gradients",
    "CMP-03": "cmp03_shapes:Shapes",
    "ORD-01": "ord01_reduction_order:ReductionOrder",
    "ORD-02": "ord02_determinism:Determinism",
    "ORD-03": "ord03_cancellation:Cancellation",
    "PRC-01": "prc01_dtypes:Dtypes",
    "PRC-02": "prc02_accumulator:Accumulator",
    "EXC-01": "exc01_non_finite:NonFinite",
    "EXC-02": "exc02_subnormals:Subnormals",
    "RES-01": "res01_memory:Memory",
    "RES-02": "res02_resources:Resources",
    INTEGRITY: "integrity:Integrity",
}
"""Each check's id, with its module and class in this folder, in the order of a report."""
GATE_IDS = tuple(gate_id for gate_id in REGISTRY if gate_id != INTEGRITY)


def by_id(gate_id: str, extra: Sequence[Gate] = ()) -> Gate:
    """Return a built-in check or one of `extra`, whatever the case of its id."""
    for known, place in REGISTRY.items():
        if known.lower() == gate_id.lower():
            module, name = place.split(":")
            built_in: Gate = getattr(import_module(f"{__name__}.{module}"), name)()
            return built_in
    for gate in extra:
        if gate.id.lower() == gate_id.lower():
            return gate
    choices = ", ".join([*REGISTRY, *(gate.id for gate in extra)])
    raise UsageError(f"unknown gate '{one_line(gate_id, 60)}'; choose from {choices}")


def built_in_gates() -> list[Gate]:
    return [by_id(gate_id) for gate_id in GATE_IDS]


def load_extra_gates(given: Iterable[object]) -> list[Gate]:
    """Return instances of a user's gates, each given as an instance, a class or "FILE.py:CLASS"."""
    gates = [_load(item) for item in given]
    taken = [gate_id.lower() for gate_id in REGISTRY]
    for gate in gates:
        if gate.id.lower() in taken:
            raise UsageError(f"two gates have the id {gate.id}")
        taken.append(gate.id.lower())
    return gates


def gate_fingerprint(item: object) -> str:
    """Return a user's gate's id with a hash of its code, as far as that can be read."""
    gate, source = _load(item), ""
    if isinstance(item, str):
        source = plugins.load(item, "gate")[1]
    else:
        with suppress(OSError, TypeError):
            source = inspect.getsource(type(gate))
    return f"{gate.id} {plugins.digest(source)[:12]}"


def _load(item: object) -> Gate:
    from kgen_guard.gates.custom import CustomGate

    found = plugins.load(item, "gate")[0] if isinstance(item, str) else item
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
