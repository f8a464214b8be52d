"""Threads may parse at once, while the garbage collector switches between them."""

import ast
import gc
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from kgen_guard.core.extract import extract_code
from kgen_guard.core.suspect_lines import suspect_lines
from kgen_guard.toolchain.compilation import compile_pool

SOURCE = "x = [[1, 2], [3]]\n" * 300 + "def matmul(a, b):\n    return tl.dot(a, b)\n"


def on_threads(pool, call):
    def at_depth(depth):
        return next(map(at_depth, [depth - 1])) if depth else call()

    def switch(*_):
        time.sleep(0)

    gc.callbacks.append(switch)
    try:
        with pool:
            return [*pool.map(at_depth, range(24))]
    finally:
        gc.callbacks.remove(switch)


@pytest.mark.parametrize(
    ("call", "expected"),
    [(partial(extract_code, SOURCE, ["matmul"]), SOURCE), (partial(suspect_lines, "tf32", SOURCE), [302])],
    ids=["replies", "feedback"],
)
def test_the_threads_of_a_comparison_may_parse(call, expected):
    filters = list(warnings.filters)
    assert on_threads(ThreadPoolExecutor(4), call) == [expected] * 24
    assert warnings.filters == filters


def test_triton_may_parse_on_the_threads_that_compile():
    assert on_threads(compile_pool(), lambda: len(ast.parse(SOURCE).body)) == [301] * 24
