"""A program written against a release must keep working: the surface may gain facts, but lose or change none."""

from ast import literal_eval
from pathlib import Path

import pytest

from support import surface

RELEASED = (Path(__file__).parent / "stored/v1/surface.txt").read_text(encoding="utf-8").splitlines()


def requires_less(released, facts):
    """Whether a record still needs nothing beyond the fields that it needed in the release."""
    record, found, fields = released.partition(" requires ")
    now = [fact.removeprefix(record + found) for fact in facts if found and fact.startswith(record + found)]
    return any(set(literal_eval(needed)) <= set(literal_eval(fields)) for needed in now)


@pytest.mark.parametrize(
    ("part", "prefixes"),
    [
        (surface.names, ("name ", "parameter ")),
        (surface.records, "record "),
        (surface.commands, "command "),
        (surface.routes, "route "),
        (surface.tools, "tool "),
    ],
    ids=["names", "records", "commands", "routes", "tools"],
)
def test_every_released_fact_still_holds(part, prefixes):
    released = {fact for fact in RELEASED if fact.startswith(prefixes)}
    assert released
    facts = set(part())
    assert sorted(fact for fact in released - facts if not requires_less(fact, facts)) == []


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda a, b=1, new=0, *, c=2, other=0: None, True),
        (lambda a, b=1, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
        (lambda renamed, b=1, *, c=2: None, False),
    ],
)
def test_only_a_compatible_signature_keeps_every_fact(changed, compatible):
    released = set(surface.parameters("f", lambda a, b=1, *, c=2: None))
    assert (released <= set(surface.parameters("f", changed))) == compatible
