"""Sorts a definition's axes and constraints into sizes, rules on sizes, offsets and checks of values."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from kgen_guard.core.errors import UsageError
from kgen_guard.core.parsing import parse_python
from kgen_guard.ops.loaders.flashinfer.files import Definition
from kgen_guard.ops.sizes import SizeSpace, names_in

_LAST = r"(?P<offsets>\w+)\[-1\](?:\.item\(\))?"
_OFFSETS = (re.compile(rf"(?P<total>\w+) == {_LAST}"), re.compile(rf"{_LAST} == (?P<total>\w+)"))


@dataclass
class Constraints:
    space: SizeSpace
    """Its variable axes have no allowed sizes yet."""
    totals: dict[str, str] = field(default_factory=dict)
    """For each input of offsets, the axis at whose size it ends."""
    of_values: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """Those that name something other than axes and inputs."""

    def derive(self, axis: str, expression: str) -> None:
        """Make a variable axis follow from others."""
        space = self.space
        space.allowed.pop(axis, None)
        space.derived[axis] = expression
        reads = {name: names_in(each) & set(space.derived) for name, each in space.derived.items()}
        try:
            space.derived = {name: space.derived[name] for name in TopologicalSorter(reads).static_order()}
        except CycleError:
            raise UsageError(f"axes.{axis}.expression: it depends on itself") from None


def read_constraints(definition: Definition) -> Constraints:
    axes = definition.axes
    constants = {name: axis.value or 1 for name, axis in axes.items() if axis.type == "const"}
    found = Constraints(SizeSpace({name: () for name, axis in axes.items() if axis.type == "var"}, constants))
    for name, axis in axes.items():
        if axis.type == "expr":
            expression = ast.unparse(_parse(axis.expression or "", f"axes.{name}.expression"))
            if unknown := names_in(expression) - set(axes):
                raise UsageError(f"axes.{name}.expression: there is no axis {min(unknown)}")
            found.derive(name, expression)
    for side, tensors in (("inputs", definition.inputs), ("outputs", definition.outputs)):
        for name, tensor in tensors.items():
            for dim in tensor.shape or ():
                if dim.isdecimal() and int(dim):
                    constants[dim] = int(dim)
                elif dim not in axes:
                    raise UsageError(f"{side}.{name}.shape: there is no axis {dim}")
    for number, text in enumerate(definition.constraints or ()):
        _sort(found, _ShapesAsAxes(definition).visit(_parse(text, f"constraints.{number}")), definition)
    return found


def _parse(text: str, where: str) -> ast.expr:
    try:
        return parse_python(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        raise UsageError(f"{where}: {text!r} is not a Python expression") from None


def _sort(found: Constraints, tree: ast.expr, definition: Definition) -> None:
    text, space = ast.unparse(tree), found.space
    names = names_in(text)
    if not names <= {*definition.axes, *definition.inputs}:
        found.unused.append(text)
    elif names & set(definition.inputs):
        found.of_values.append(text)
        for match in filter(None, (form.fullmatch(text) for form in _OFFSETS)):
            if match["total"] in definition.axes:
                found.totals[match["offsets"]] = match["total"]
    else:
        sides = [tree.left, *tree.comparators] if isinstance(tree, ast.Compare) else []
        if isinstance(tree, ast.Compare) and [type(op) for op in tree.ops] == [ast.Eq]:
            for axis, other in (map(ast.unparse, sides), map(ast.unparse, reversed(sides))):
                if axis in space.allowed and axis not in space.axes_behind(other):
                    found.derive(axis, other)
                    return
        space.rules.append(text)


class _ShapesAsAxes(ast.NodeTransformer):
    """Writes `q.shape[0]` as the axis that it stands for."""

    def __init__(self, definition: Definition) -> None:
        tensors = definition.inputs | definition.outputs
        self._axes = {
            f"{name}.shape[{position}]": dim
            for name, tensor in tensors.items()
            for at, dim in enumerate(tensor.shape or ())
            for position in (at, at - len(tensor.shape or ()))
        }

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        axis = self._axes.get(ast.unparse(node))
        return self.generic_visit(node) if axis is None else _parse(axis, "a shape")
