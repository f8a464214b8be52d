import pytest
import torch
from torch.nn import functional

from kgen_guard.verifier.explain.hypotheses import best_hypothesis
from support.in_process import context_for


def hypothesis_for(op, function, **changes):
    context = context_for(op, function)
    case = context.case(context.base.but(sizes={"M": 4, "N": 100}, **changes))
    (output,) = context.op.signature.outputs
    return best_hypothesis(context, case, output, function(**case.inputs))


def rmsnorm(x, weight, eps=1e-5):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


@pytest.mark.parametrize(
    ("op", "function", "words"),
    [
        ("sum", lambda x: x[:, :96].sum(-1), "the last partial tile of 32 along N were left out"),
        ("sum", lambda x: x[:, 64:].sum(-1), "a sum is assigned, not accumulated"),
        ("sum", lambda x: x[:, :32].sum(-1), "only the first 32 along N counted"),
        ("softmax", lambda x: functional.pad(x, (0, 28)).softmax(-1)[:, :100], "padded with zeros from 100 to 128"),
        ("softmax", lambda x: torch.exp2(x) / torch.exp2(x).sum(-1, keepdim=True), "exp2 stands for exp"),
        ("rmsnorm", lambda x, weight: rmsnorm(x, 1), "weight were ignored, as all ones"),
        ("rmsnorm", lambda x, weight: 3 * rmsnorm(x, 1), "3 times what it would be if weight were ignored"),
    ],
)
def test_the_change_that_makes_the_result_right_is_found(op, function, words):
    assert words in hypothesis_for(op, function)


def test_an_ignored_keyword_is_found():
    claim = hypothesis_for(
        "leaky_relu", lambda x, negative_slope: functional.leaky_relu(x), variant="with negative_slope=1.7"
    )
    assert claim == "The result is what it would be if negative_slope were ignored."


@pytest.mark.parametrize("function", [lambda x: x.softmax(-1).flip(0), lambda x: 2 * x.softmax(-1)])
def test_no_hypothesis_is_offered_for_an_unrelated_or_merely_scaled_result(function):
    assert hypothesis_for("softmax", function) is None
