"""A problem's source, runnable with other values for its size constants."""

import ast
import copy
import symtable
from collections.abc import Iterator, Mapping
from typing import Any

from kgen_guard.core.parsing import parse_python

_MAKERS = ("get_inputs", "get_init_inputs")
_ARITHMETIC = (ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Pow, ast.LShift, ast.Constant)


class Program:
    def __init__(self, source: str, filename: str) -> None:
        tree = parse_python(source, filename)
        self.constants: dict[str, int] = {}
        """Positive module-level integers, by name. An element of a tuple is named like `shape[0]`."""
        spots: dict[str, ast.expr] = {}
        for statement in tree.body:
            if isinstance(statement, ast.Assign):
                spots.update(_integers(statement.targets[0], statement.value))
            elif isinstance(statement, ast.AnnAssign) and statement.value is not None:
                spots.update(_integers(statement.target, statement.value))
        for name, node in spots.items():
            if (value := eval(compile(ast.Expression(node), filename, "eval"))) > 0:
                self.constants[name] = value
        imports = (node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom)))
        self.imports = "\n".join(map(ast.unparse, copy.deepcopy(list(imports))))
        self.model_globals = _globals_read(symtable.symtable(source, filename, "exec"))
        """The module-level names that the model's own code reads."""
        names = {id(spots[name]): name for name in self.constants}
        self._code = compile(
            ast.fix_missing_locations(_Lookups(names).visit(tree)), filename, "exec", dont_inherit=True
        )

    def run(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """Run the source and return its namespace, with `sizes` in place of those constants. Derived values follow."""
        namespace = {"__name__": "kernelbench_problem", "__sizes__": {**self.constants, **sizes}}
        exec(self._code, namespace)
        return namespace


class _Lookups(ast.NodeTransformer):
    def __init__(self, names: dict[int, str]) -> None:
        self._names = names

    def visit(self, node: ast.AST) -> Any:
        if id(node) not in self._names:
            return self.generic_visit(node)
        lookup = ast.Subscript(ast.Name("__sizes__", ast.Load()), ast.Constant(self._names[id(node)]), ast.Load())
        return ast.copy_location(lookup, node)


def _integers(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(value, (ast.Tuple, ast.List)):
        if isinstance(target, (ast.Tuple, ast.List)) and len(target.elts) == len(value.elts):
            for part, element in zip(target.elts, value.elts, strict=True):
                yield from _integers(part, element)
        elif isinstance(target, ast.Name):
            yield from ((f"{target.id}[{at}]", x) for at, x in enumerate(value.elts) if _is_integer(x))
    elif isinstance(target, ast.Name) and _is_integer(value):
        yield target.id, value


def _is_integer(expression: ast.expr) -> bool:
    return all(
        isinstance(node, _ARITHMETIC) and (not isinstance(node, ast.Constant) or type(node.value) is int)
        for node in ast.walk(expression)
    )


def _globals_read(table: symtable.SymbolTable) -> set[str]:
    names = set()
    for child in table.get_children():
        if child.get_name() not in _MAKERS:
            names |= {symbol.get_name() for symbol in child.get_symbols() if symbol.is_global()}
            names |= _globals_read(child)
    return names
