"""Records which way each `if` of a candidate's host code has gone."""

import ast
import re
from types import CodeType
from typing import Any

from kgen_guard.core.parsing import parse_python
from kgen_guard.sandbox.protocol import MAX_BRANCHES, Branch

_RECORD = "_kgen_guard_branch"
_ABOUT_THE_DEVICE = re.compile(r"cuda|device|cpu|__name__")


class BranchLog:
    def __init__(self) -> None:
        self._seen: set[Branch] = set()

    @property
    def seen(self) -> list[Branch]:
        return sorted(self._seen)[:MAX_BRANCHES]

    def compile(self, text: str, path: str, namespace: dict[str, Any]) -> CodeType:
        """Compile a module whose conditions report to this log, when it runs in `namespace`. No line moves."""
        namespace[_RECORD] = self._record
        try:
            tree = ast.fix_missing_locations(_Instrument().visit(parse_python(text, path)))
            return compile(tree, path, "exec", dont_inherit=True)
        except RecursionError:  # Python compiles longer expressions from text than from a tree.
            return compile(text, path, "exec", dont_inherit=True)

    def _record(self, line: int, column: int, outcome: bool) -> bool:
        self._seen.add((line, column, outcome))
        return outcome


class _Instrument(ast.NodeTransformer):
    def __init__(self) -> None:
        self._depth = 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """Leave a decorated function alone, since it may be a kernel."""
        if all(getattr(each, "id", None) in ("staticmethod", "classmethod") for each in node.decorator_list):
            self._depth += 1
            self.generic_visit(node)
            self._depth -= 1
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        only_validates = any(isinstance(side[-1], ast.Raise) for side in (node.body, node.orelse) if side)
        if not only_validates:
            node.test = self._recorded(node.test)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = self._recorded(node.test)
        return node

    def _recorded(self, test: ast.expr) -> ast.expr:
        """Return `record(..., True) if test else record(..., False)`, unless no probe could change the test."""
        if not self._depth or _ABOUT_THE_DEVICE.search(ast.unparse(test)):
            return test

        def record(outcome: bool) -> ast.expr:
            arguments: list[ast.expr] = [ast.Constant(value) for value in (test.lineno, test.col_offset, outcome)]
            return ast.Call(ast.Name(_RECORD, ast.Load()), arguments, [])

        return ast.copy_location(ast.IfExp(test, record(True), record(False)), test)
