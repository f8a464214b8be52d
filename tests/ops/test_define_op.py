"""Ops that users write with `define_op`."""

import re

import pytest
import torch

from kgen_guard import UsageError, define_op, verify
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.reference_kernels.zoo.case import gold
from support.kernels import all_but


@pytest.mark.parametrize(
    ("shapes", "function", "reduced", "contained_by"),
    [
        ("M N -> M N", lambda x: x.tanh(), "", "M N"),
        ("M N -> M N", lambda x: x.cumsum(1), "N", "M"),
        ("M N -> M N", lambda x: x - x.amax(0), "M", "N"),
        ("M N -> M", lambda x: x.argmax(1), "N", "M"),
        ("M N -> ", lambda x: x.sum(), "M N", ""),
    ],
)
def test_reduced_and_independent_axes_are_found_from_the_function(shapes, function, reduced, contained_by):
    def named(x):
        return function(x)

    op = define_op(shapes, {"M": 64, "N": 300})(named)
    assert " ".join(name for name, axis in op.axes.items() if axis.reduced) == reduced
    assert op.contained_by == contained_by


@pytest.mark.slow
def test_indices_and_domains_stay_valid():
    @define_op("M N, M -> M", {"M": 40, "N": 300}, indices={"target": "N"}, dtypes=["fp32"])
    def cross_entropy(logits, target):
        return torch.nn.functional.cross_entropy(logits, target, reduction="none")

    @define_op("M N -> M", {"M": 40, "N": 300}, domains={"x": torch.abs})
    def sum(x):
        return x.abs().sum(1)

    assert verify(gold("cross_entropy"), cross_entropy, device="cpu").passed
    assert verify(gold("sum"), sum, device="cpu", waive=all_but("CMP-01")).passed


def test_two_ops_with_one_source_do_not_share_results():
    def scaled(factor):
        def relu(x):
            return x.relu() * factor

        return define_op("M N -> M N", {"M": 8, "N": 8})(relu)

    verdicts = [verify(gold("relu"), scaled(f), device="cpu", waive=all_but("CMP-01")).verdict for f in (1, 2)]
    assert verdicts == ["pass", "fail"]


@pytest.mark.parametrize(
    ("shapes", "sizes", "options", "message"),
    [
        ("M N", {"M": 4, "N": 4}, {}, "must read like"),
        ("M N, N -> M", {"M": 4, "N": 4}, {}, "takes 1 tensors"),
        ("M N -> M", {"M": 4}, {}, "each of M, N"),
        ("M N -> N", {"M": 8, "N": 8}, {}, "its shapes say [6]"),
        ("M -> M", {"M": 4}, {}, "it raises IndexError"),
        ("M N -> M", {"M": 4, "N": 4}, {"dtypes": ["fp8"]}, "dtypes must be"),
        ("M N -> M", {"M": 4, "N": 4}, {"domains": {"y": abs}}, "no argument y"),
        ("M N -> M", {"M": 2**30, "N": 2**30}, {}, "more than"),
    ],
)
def test_a_wrong_definition_is_refused_with_its_cause(shapes, sizes, options, message):
    def total(x):
        return x.sum(1)

    with pytest.raises(UsageError, match=re.escape(message)):
        define_op(shapes, sizes, **options)(total)


@pytest.mark.parametrize(
    ("text", "message"),
    [("x = 1\n", "defines no mine"), ("mine = 1\n", "is not an op"), ("\n1 / 0\n", "at line 2: ZeroDivisionError")],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "ops.py").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    with pytest.raises(UsageError, match=message):
        resolve_op(f"{tmp_path / 'ops.py'}:mine")
