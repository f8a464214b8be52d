"""The valid sizes of an op whose axes may be constant, derived from others, or tied to them by rules."""

from __future__ import annotations

import ast
import bisect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from kgen_guard.core.parsing import parse_python
from kgen_guard.ops.signature import Sizes

FLOOR = 4
"""The size below which an axis is not shrunk, unless the op is very wide."""
_FUNCTIONS = {"min": min, "max": max, "abs": abs, "len": len}
_DIVISORS = (2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64, 128, 256)


@lru_cache(maxsize=1024)
def _compiled(expression: str) -> CodeType:
    return compile(expression.strip(), "<size>", "eval")


def evaluate(expression: str, values: Mapping[str, Any]) -> Any:
    """Return the value of an expression such as `2*D` or `B + 1 <= T`."""
    if expression in values:
        return values[expression]
    return eval(_compiled(expression), {"__builtins__": _FUNCTIONS, **values})


def names_in(expression: str) -> set[str]:
    """Return the variables that an expression reads. Raises SyntaxError if it is not one."""
    nodes = ast.walk(parse_python(expression.strip(), mode="eval"))
    return {node.id for node in nodes if isinstance(node, ast.Name)} - set(_FUNCTIONS)


@dataclass
class SizeSpace:
    """A probe's sizes name only the variable axes. All other dimensions follow from them."""

    allowed: dict[str, Sequence[int]]
    """For each variable axis, the sizes that a kernel must accept, in ascending order."""
    constants: Sizes = field(default_factory=dict)
    derived: dict[str, str] = field(default_factory=dict)
    """The expression for each other dimension, after those that it reads. It must give a positive whole number."""
    rules: list[str] = field(default_factory=list)
    """Expressions that must be true."""
    floors: Sizes = field(default_factory=dict)
    """Floors other than the usual one."""
    only: Sequence[Sizes] | None = None
    """Set if no other sizes than these can be run."""

    @property
    def largest(self) -> Sizes:
        return {name: sizes[-1] for name, sizes in self.allowed.items()}

    def dimensions(self, sizes: Sizes) -> Sizes:
        """Return the size of every dimension."""
        return {name: int(size) for name, size in self._values(sizes).items()}

    def axes_behind(self, expression: str) -> set[str]:
        """Return the variable axes on which an expression depends."""
        if expression in self.allowed or expression in self.constants:
            return {expression} & set(self.allowed)
        names = names_in(self.derived.get(expression, expression))
        return {axis for name in names for axis in self.axes_behind(name)}

    def broken(self, sizes: Sizes) -> list[str]:
        """Return the derived dimensions and the rules that do not hold at these sizes."""
        values = self._values(sizes)
        fractions = [name for name in self.derived if values[name] < 1 or values[name] % 1]
        return fractions or [rule for rule in self.rules if not evaluate(rule, values)]

    def contains(self, sizes: Sizes) -> bool:
        return all(sizes.get(name) in allowed for name, allowed in self.allowed.items()) and not self.broken(sizes)

    def nearest(self, start: Sizes, changes: Sizes) -> Sizes | None:
        """Return valid sizes close to `start` with `changes`. To mend a rule, other axes move first."""
        sizes = start | {name: self._snapped(name, size) for name, size in changes.items()}
        if self.only is not None:
            return sizes if sizes in self.only else None
        moved = list(changes)
        for _ in range(4 * len(sizes) + 1):
            if not (broken := self.broken(sizes)):
                return sizes
            if (mended := self._mended(sizes, broken[0], moved)) is None:
                return None
            moved.insert(0, mended[0])
            sizes = sizes | dict([mended])
        return None

    def shrunk(
        self, start: Sizes, work: Callable[[Sizes], int], most: int, keep: Collection[str] = (), tight: bool = False
    ) -> Sizes:
        """Halve the longest axes until the work is at most `most`, or all are at their floors. `tight` halves those."""
        floors = {name: -(-self.floors.get(name, FLOOR) // (2 if tight else 1)) for name in start}
        sizes, free = dict(start), [name for name in start if name not in keep]
        while work(sizes) > most and (free := [name for name in free if sizes[name] > floors[name]]):
            name = max(free, key=lambda name: sizes[name] / floors[name])
            kept = {other: sizes[other] for other in keep}
            smaller = self.nearest(sizes, {name: max(sizes[name] // 2, floors[name]), **kept})
            is_smaller = smaller and smaller[name] < sizes[name] and all(smaller[n] <= sizes[n] for n in sizes)
            if smaller and is_smaller and kept.items() <= smaller.items():
                sizes = smaller
            else:
                free.remove(name)
        return sizes

    def describe(self) -> str:
        """Return the valid sizes in words."""
        parts = [_describe_axis(name, sizes) for name, sizes in self.allowed.items()]
        parts += [f"{name} = {size:,}" for name, size in self.constants.items()]
        parts += [f"{name} = {expression}" for name, expression in self.derived.items() if name != expression]
        return ", ".join(parts)

    def _values(self, sizes: Sizes) -> dict[str, Any]:
        values: dict[str, Any] = self.constants | sizes
        for name, expression in self.derived.items():
            try:
                values[name] = evaluate(expression, values)
            except ZeroDivisionError:
                values[name] = 0
        return values

    def _snapped(self, name: str, size: int) -> int:
        """Return the first allowed size from `size` on. A range goes on past its end, and a list does not."""
        allowed = self.allowed[name]
        if isinstance(allowed, range):
            return max(size + (allowed.start - size) % allowed.step, allowed.start)
        return allowed[min(bisect.bisect_left(allowed, size), len(allowed) - 1)]

    def _mended(self, sizes: Sizes, rule: str, moved: list[str]) -> tuple[str, int] | None:
        """Return an axis and the closest size of it at which `rule` holds. Those in `moved` are tried last."""
        axes = self.axes_behind(rule)
        for name in (*(n for n in sizes if n in axes and n not in moved), *(n for n in moved if n in axes)):
            for size in self._around(name, sizes[name]):
                broken = self.broken(sizes | {name: size})
                if rule not in broken and (rule in self.derived or not set(broken) & set(self.derived)):
                    return name, size
        return None

    def _around(self, name: str, size: int) -> Iterator[int]:
        multiples = (-(-size // step) * step for step in _DIVISORS)
        scaled = (max(round(size * 2.0**power), 1) for power in range(-20, 21))
        near = {self._snapped(name, each) for each in (size - 1, size + 1, *multiples, *scaled)}
        near.add(self.allowed[name][-1])
        inside = (each for each in near if each in self.allowed[name] and each != size)
        yield from sorted(inside, key=lambda each: (abs(math.log(each / size)), -each))


def _describe_axis(name: str, sizes: Sequence[int]) -> str:
    if not isinstance(sizes, range):
        return f"{name} any of {', '.join(map(str, sizes))}"
    return f"{name} from {sizes[0]:,} to {sizes[-1]:,}" + (f" in steps of {sizes.step}" if sizes.step > 1 else "")
