import pytest
import torch

from kgen_guard.core.records import Probe
from kgen_guard.numerics.diagnosis import locate, relation
from kgen_guard.numerics.error_patterns import recognise

X = torch.randn(32, 32, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ((slice(None), slice(64, None)), "68 of 324 elements: index 64 and up of T (the last partial tile of 64)"),
        ((1, slice(None)), "81 of 324 elements: only index 1 of H"),
        ((slice(None), slice(10, 20)), "40 of 324 elements: indices 10 to 19 of T"),
        ((slice(None), slice(3, None, 16)), "20 of 324 elements: every 16th index of T from 3"),
        ((slice(None), [0, 7, 30]), "12 of 324 elements, scattered"),
        ((slice(None), slice(None)), "324 of 324 elements, along every axis"),
    ],
)
def test_bad_elements_are_located(index, words):
    bad = torch.zeros(4, 81, dtype=torch.bool)
    bad[index] = True
    assert locate(bad, ("H", "T")) == words


@pytest.mark.parametrize(
    ("observed", "words"),
    [
        (X * 0, "exactly zero"),
        (X * 0.5, "0.5 times the true one"),
        (X + 2, "off by a constant 2"),
        (X.mT, "the transpose"),
        (X.clamp(-0.1, 0.1), "have the size 0.1"),
        (X * (2 + torch.arange(32.0)[:, None]), "Each row is off by a factor of its own"),
    ],
)
def test_a_simple_relation_is_named(observed, words):
    assert words in relation(observed, X, observed != X)


def test_small_errors_are_called_a_wrong_scale_only_if_they_are_one():
    everywhere = torch.ones_like(X, dtype=torch.bool)
    assert relation(X * (1 - 1e-5 * X.sin()), X, everywhere) is None
    assert "0.99999 times the true one" in relation(X * (1 - 1e-5), X, everywhere)


@pytest.mark.parametrize(
    ("observed", "words"),
    [
        (torch.where(X > 1, X.roll(1), X), "Only the elements where x >= 1"),
        (X / X.norm(dim=-1, keepdim=True), "a square root is missing"),
        (X + 1e-3 * X.sin(), "a smooth function of x"),
        (X.bfloat16().double(), "rounding noise of bf16's size"),
    ],
)
def test_an_error_is_related_to_the_input(observed, words):
    assert words in recognise(observed, X, observed != X, {"x": X}, Probe(sizes={}))


def test_an_unrelated_result_gets_no_explanation():
    other = X.flip(0, 1)
    assert relation(other, X, other != X) is None
    assert recognise(other, X, other != X, {"x": X}, Probe(sizes={})) is None


def test_a_buffer_of_nan_explains_no_error():
    want = torch.arange(64.0)
    buffers = {"out": torch.full_like(want, torch.nan)}
    assert recognise(want + 1, want, want >= 0, buffers, Probe(sizes={}, dtype="bf16")) is None
