"""Turns a kernel's source into Python that means what Triton's compiler takes it to mean.

Calls, assignments, operators and conditions go through a `Bindings` object, known as `__tl`. Line
numbers are kept.
"""

import ast
from collections.abc import Callable
from typing import Any

from kgen_guard.core.parsing import parse_python


def _hook(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name("__tl", ast.Load()), name, ast.Load()), list(args), [])


def _operation(left: ast.expr, op: ast.operator | ast.cmpop, right: ast.expr) -> ast.expr:
    if isinstance(op, (ast.Is, ast.IsNot, ast.In, ast.NotIn)):
        return ast.Compare(_hook("plain", left), [op], [_hook("plain", right)])
    return _hook("binary", ast.Constant(type(op).__name__), left, right)


def _lazy(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)


class _Rewriter(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list, node.returns = [], None
        for arg in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs):
            arg.annotation = None
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute):
            node.func = _hook("method", node.func.value, ast.Constant(node.func.attr))
        else:
            node.func = _hook("function", node.func)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _hook("variable", node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is not None:
            constant = "constexpr" in ast.unparse(node.annotation)
            node.value = _hook("plain" if constant else "variable", self.visit(node.value))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        current = parse_python(ast.unparse(node.target), mode="eval").body
        for part in ast.walk(current):
            ast.copy_location(part, node)
        assignment = ast.Assign([node.target], ast.BinOp(current, node.op, node.value))
        return self.visit_Assign(ast.copy_location(assignment, node))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return ast.copy_location(_operation(node.left, node.op, node.right), node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        sides = (node.left, *node.comparators)
        pairs = [_operation(sides[at], op, sides[at + 1]) for at, op in enumerate(node.ops)]
        return pairs[0] if len(pairs) == 1 else _hook("logical", ast.Constant(True), *map(_lazy, pairs))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        return _hook("logical", ast.Constant(isinstance(node.op, ast.And)), *map(_lazy, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _hook("negation", node.operand) if isinstance(node.op, ast.Not) else node

    def _visit_branch(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _hook("truth", node.test)
        return node

    visit_If = visit_IfExp = visit_While = _visit_branch

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        """Drop an `assert`, as Triton does unless it is debugging."""
        return ast.copy_location(ast.Pass(), node)


def rewrite(kernel: Any, bindings: object) -> Callable[..., Any]:
    """Return the Python function that emulates the `@triton.jit` function `kernel`."""
    tree = parse_python(kernel.src)
    decorators = next(at for at, line in enumerate(kernel.raw_src) if line.lstrip().startswith("def "))
    ast.increment_lineno(tree, kernel.fn.__code__.co_firstlineno + decorators - 1)
    tree = ast.fix_missing_locations(_Rewriter().visit(tree))
    scope = {**kernel.get_capture_scope(), "__tl": bindings}
    defined: dict[str, Callable[..., Any]] = {}
    exec(compile(tree, kernel.fn.__code__.co_filename, "exec"), scope, defined)
    return defined[kernel.fn.__name__]
