"""Reads off a candidate's source the numbers that it compares sizes and values against, and its block sizes."""

import ast
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, pairwise, permutations
from typing import NamedTuple

from kgen_guard.core.parsing import parse_or_none
from kgen_guard.verifier.thresholds.flow import Flow, Origin, called, element

_DEEPEST, _MOST_SOLUTIONS = 8, 8
_MOST_STEPS = 100_000
"""Bounds the work on any source, since it is read in the verifier's own process."""
_CLAMPS = ("minimum", "maximum", "clamp", "clamp_", "clip", "clamp_min", "clamp_max", "hardtanh", "fmin", "fmax")
_KEEP_THE_NUMBER = ("to", "float", "int", "item", "max", "min", "amax", "amin", "floor", "ceil", "round")
_INVERSES: dict[str, Callable[[float], float]] = {
    "sqrt": lambda y: y * y, "log2": lambda y: 2**y, "log": math.exp, "exp": math.log,
}  # fmt: skip
_DTYPES = ("float16", "bfloat16", "float32", "half", "is_fp16", "is_bf16", "is_fp32", "element_size")

_C_NUMBER = r"-?(?:\d{1,18}(?:\.\d{0,20})?|\.\d{1,20})(?:[eE][-+]?\d{1,2})?"
_C_OPERAND = rf"({_C_NUMBER}|[A-Za-z_]\w{{0,63}})[fFuUlL]{{0,3}}"
_C_CONSTANT = re.compile(rf"(?:#define +|(?:int|int64_t|size_t|float) +)(\w+)[ =]+({_C_NUMBER})[fFuUlL]* *[;\n]")
_C_COMPARISON = re.compile(rf"(\b\w+|[)\]]) *(?:[<>]=?|[=!]=) *{_C_OPERAND} *[)&|?;]")
_C_CLAMP = re.compile(rf"\bf?(?:min|max)f?\((?:[^,;]{{0,200}}, *{_C_OPERAND}\)|{_C_OPERAND},)")
_C_WITHIN_A_BLOCK = re.compile(r"[xyzijks]|tid|lane\w*|warp\w*|offset|stride")
_ANY_SIZE = Origin(any_size=True)


class SizeThreshold(NamedTuple):
    of: Origin
    size: int


class Remainder(NamedTuple):
    """A test such as `N % 16 == 0`."""

    of: Origin
    modulus: int
    remainder: int


@dataclass
class Thresholds:
    sizes: set[SizeThreshold] = field(default_factory=set)
    exact: set[int] = field(default_factory=set)
    """The numbers that something is tested to equal."""
    blocks: set[SizeThreshold] = field(default_factory=set)
    remainders: set[Remainder] = field(default_factory=set)
    levels: set[float] = field(default_factory=set)
    """The magnitudes that values are compared with or clamped to."""
    tests_dtype: bool = False
    tests_equal_sizes: bool = False
    """Whether two dimensions are tested to be equal, as for a square matrix."""


def read_thresholds(sources: Mapping[str, str]) -> Thresholds:
    """Return the thresholds in Python files, in the CUDA C++ that their strings hold, and in CUDA files."""
    found, modules = Thresholds(), []
    for name, text in sources.items():
        if name.endswith(".py") and (module := parse_or_none(text)):
            modules.append(module)
        if "__global__" in text:
            _read_cuda(text, found)
    flow = Flow(modules)
    reader = _PythonReader(flow, found)
    for node in flow.nodes:
        with suppress(RecursionError):
            reader.read(node)
    return found


class _PythonReader:
    def __init__(self, flow: Flow, found: Thresholds) -> None:
        self._flow, self._found = flow, found
        self._steps_left = _MOST_STEPS

    def read(self, node: ast.AST) -> None:
        """Note the thresholds of one node, without those of its children."""
        name = called(node)
        match node:
            case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq()], comparators=[ast.Tuple(elts=sizes)]):
                for position, size in enumerate(sizes):
                    self._compare(element(left, position), size)
                    self._note_equality(element(left, position), size)
            case ast.Compare(left=left, comparators=[ast.Call(func=ast.Name(id="range"), args=ends)]):
                self._compare_all([left, *ends[:2]])
            case ast.Compare(left=left, ops=operators, comparators=others):
                if isinstance(operators[0], ast.Eq | ast.NotEq | ast.In | ast.NotIn):
                    self._note_equality(left, others[0])
                self._found.tests_dtype |= any(getattr(part, "attr", "") in _DTYPES for part in ast.walk(node))
                for one, other in pairwise([left, *others]):
                    self._compare(one, other)
                    self._compare(other, one)
            case ast.If(test=test) | ast.IfExp(test=test) | ast.UnaryOp(op=ast.Not(), operand=test):
                self._test_for_zero(test)
            case ast.BoolOp(values=tests):
                for test in tests:
                    self._test_for_zero(test)
            case ast.Match(subject=subject, cases=cases):
                for pattern in (part for case in cases for part in ast.walk(case.pattern)):
                    if isinstance(pattern, ast.MatchValue):
                        self._compare(subject, pattern.value)
            case ast.Call(func=ast.Name(id="min" | "max" | "bisect" | "bisect_left" | "bisect_right"), args=operands):
                self._compare_all(operands)
            case ast.Call(func=ast.Attribute(value=receiver), args=operands, keywords=keywords):
                if name in _CLAMPS or name.startswith("bisect") or name == "get":
                    self._compare_all([receiver, *operands, *(keyword.value for keyword in keywords)])
                elif name == "cdiv" and len(operands) == 2 and not self._flow.origin(operands[1]).is_size:
                    self._add_blocks(operands[0], self._flow.constants(operands[1]))
                self._found.tests_dtype |= name.startswith("is_") and name in _DTYPES

    def _test_for_zero(self, test: ast.expr) -> None:
        """Note the threshold of a number that is used as a condition, as in `if N % 16`."""
        if isinstance(test, ast.BinOp):
            self._compare(test, ast.Constant(0))

    def _note_equality(self, left: ast.expr, right: ast.expr) -> None:
        self._found.exact.update(map(round, self._flow.constants(left) | self._flow.constants(right)))
        one, other = self._flow.origin(left), self._flow.origin(right)
        if one.is_size and other.is_size and one.dims and other.dims and one.dims != other.dims:
            self._found.tests_equal_sizes = True

    def _compare_all(self, operands: list[ast.expr]) -> None:
        for one, other in permutations(operands[:4], 2):
            self._compare(one, other)

    def _compare(self, subject: ast.expr, bound: ast.expr) -> None:
        """Note where `subject` reaches each constant that `bound` may be."""
        flow = self._flow
        self._add_blocks(bound, flow.origin(subject).blocks)
        if flow.origin(bound).values:
            return  # Such as a running maximum, whose constant is only its start.
        for constant in flow.constants(bound):
            for inner, number in islice(self._solve(subject, constant, _DEEPEST), _MOST_SOLUTIONS):
                # Nothing is known of `inner` if it was reached in a circle, as in `x = x.clamp(max=6)`.
                origin = flow.origin(subject if flow.origin(inner) == Origin() and not flow.constants(inner) else inner)
                if origin.values and math.isfinite(number) and number:
                    self._found.levels.add(abs(number))
                elif origin.is_size and 2 <= number < 2**63:
                    self._found.sizes.add(SizeThreshold(origin, round(number)))

    def _add_blocks(self, size: ast.expr, blocks: frozenset[float]) -> None:
        if (origin := self._flow.origin(size)).is_size:
            self._found.blocks.update(SizeThreshold(origin, int(block)) for block in blocks if block >= 2)

    def _solve(self, node: ast.expr, number: float, depth: int) -> Iterator[tuple[ast.expr, float]]:
        """Undo simple arithmetic. For `N * 4` and 2048, yield `N` and 512."""
        self._steps_left -= 1
        if self._steps_left < 0:
            return
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod | ast.BitAnd):
            origin = self._flow.origin(node.left)
            for constant in self._only_constants(node.right) if origin.is_size else ():
                modulus = int(constant) + isinstance(node.op, ast.BitAnd)
                if modulus > 1 and 0 <= number < modulus:
                    self._found.remainders.add(Remainder(origin, modulus, int(number)))
            return
        steps: list[tuple[ast.expr, float]] = []
        with suppress(ArithmeticError, ValueError):
            steps += islice(self._undo(node, number), 4) if depth else ()
        if not steps:
            yield node, number
        for inner, inner_number in steps:
            yield from self._solve(inner, inner_number, depth - 1)

    def _undo(self, node: ast.expr, number: float) -> Iterator[tuple[ast.expr, float]]:
        """Yield the operand of an expression's last step, with each value of it that gives `number`."""
        if definitions := self._flow.definitions(node):
            yield from ((definition, number) for definition in definitions)
        elif isinstance(node, ast.BinOp):
            yield from self._undo_arithmetic(node, number)
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            yield node.operand, -number
        elif isinstance(node, ast.Call):
            name, receiver = called(node), getattr(node.func, "value", None)
            is_method = receiver is not None and self._flow.origin(receiver) != Origin()
            operand = receiver if is_method else next(iter(node.args), None)
            if operand is None:
                return
            if name in _KEEP_THE_NUMBER:
                yield operand, number
            elif name in _INVERSES:
                yield operand, _INVERSES[name](number)
            elif name == "abs":
                yield from ((operand, number), (operand, -number))
            elif name == "next_power_of_2":
                yield from ((operand, number), (operand, number / 2))
            elif name == "bit_length":
                yield from ((operand, 2**number), (operand, 2 ** (number - 1)))
            elif name == "cdiv":
                for block in self._only_constants(node.args[-1]):
                    yield from ((operand, number * block), (operand, (number - 1) * block))

    def _undo_arithmetic(self, node: ast.BinOp, number: float) -> Iterator[tuple[ast.expr, float]]:
        left, right = node.left, node.right
        if isinstance(node.op, ast.Mult) and isinstance(left, ast.Name) and left.id == getattr(right, "id", None):
            yield left, math.sqrt(number)
        elif isinstance(node.op, ast.Mult) and number == 0:
            yield from ((left, 0.0), (right, 0.0))
            return
        for constant in self._only_constants(left):
            match node.op:
                case ast.Add():
                    yield right, number - constant
                case ast.Sub():
                    yield right, constant - number
                case ast.Mult():
                    yield right, number / constant
        for constant in self._only_constants(right):
            match node.op:
                case ast.Add():
                    yield left, number - constant
                case ast.Sub():
                    yield left, number + constant
                case ast.Mult():
                    yield left, number / constant
                case ast.Div():
                    yield left, number * constant
                case ast.Pow():
                    yield left, math.pow(number, 1 / constant)
                case ast.FloorDiv() | ast.RShift():
                    step = constant if isinstance(node.op, ast.FloorDiv) else 2**constant
                    yield from ((left, number * step), (left, (number + 1) * step))

    def _only_constants(self, node: ast.expr) -> list[float]:
        """Return what an expression may be, if that depends on no size and no value."""
        return sorted(self._flow.constants(node)) if self._flow.origin(node) == Origin() else []


def _read_cuda(text: str, found: Thresholds) -> None:
    """Note the thresholds in C++. Names are not followed: an integer is taken for a size, and a float for a value."""
    named = dict(_C_CONSTANT.findall(text))
    bounds = [bound for subject, bound in _C_COMPARISON.findall(text) if not _is_index_test(subject, bound)]
    bounds += [last or first for last, first in _C_CLAMP.findall(text)]
    for literal in (named.get(bound, bound) for bound in bounds):
        if literal.isdecimal() and int(literal) >= 2:
            found.sizes.add(SizeThreshold(_ANY_SIZE, int(literal)))
        elif re.fullmatch(_C_NUMBER, literal) and not literal.isdecimal() and float(literal):
            found.levels.add(abs(float(literal)))
    for name, literal in named.items():
        if re.search("block|tile|thread", name, re.IGNORECASE) and literal.isdecimal():
            found.blocks.add(SizeThreshold(_ANY_SIZE, int(literal)))


def _is_index_test(subject: str, bound: str) -> bool:
    """Return whether a C++ comparison seems to bound a loop or a thread's place in its block."""
    return bool(_C_WITHIN_A_BLOCK.fullmatch(subject)) and (bound.isdecimal() or bound.isidentifier())
