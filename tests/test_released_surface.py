"""A program written against a release must keep working: the surface may gain facts, but lose or change none."""

from pathlib import Path

import pytest

from support import surface

RELEASED = (Path(__file__).parent / "stored/v1/surface.txt").read_text(encoding="utf-8").splitlines()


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
    assert sorted(released - set(part())) == []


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
