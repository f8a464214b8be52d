import torch
from torch import nn

from kgen_guard.toolchain.weights import pair, summarise


def weights(**named):
    return summarise({name.replace("__", "."): x for name, x in named.items()})


def names(ours, theirs):
    return {name: other.name for name, other in pair(ours, theirs).items()}


def random(*shape, seed):
    return nn.Parameter(torch.rand(shape, generator=torch.Generator().manual_seed(seed)))


def ones(size):
    return nn.Parameter(torch.ones(size))


def test_equal_names_outrank_equal_values():
    a, b = random(4, seed=1), random(4, seed=2)
    assert names(weights(x=a, y=b), weights(x=b, y=a)) == {"x": "x", "y": "y"}


def test_a_reshaped_weight_is_found_by_its_values():
    assert names(weights(bias=random(4, 1, 1, seed=1)), weights(b=random(4, seed=1))) == {"bias": "b"}


def test_parameters_and_buffers_of_equal_constants_are_kept_apart():
    ours = weights(bn__weight=ones(4), bn__running_var=torch.ones(4))
    assert names(ours, weights(var=torch.ones(4), gamma=ones(4))) == {"bn.weight": "gamma", "bn.running_var": "var"}


def test_equal_constants_are_told_apart_by_the_end_of_their_names():
    ours, theirs = weights(norm__weight=ones(4), scale=ones(4)), weights(out_scale=ones(4), ln_weight=ones(4))
    assert names(ours, theirs) == {"norm.weight": "ln_weight", "scale": "out_scale"}


def test_an_ambiguous_weight_is_left_unpaired():
    assert names(weights(a=ones(4), b=ones(4)), weights(c=ones(4), d=ones(4))) == {}


def test_a_unique_shape_is_the_last_resort():
    ours = weights(w=random(3, 5, seed=1), b=random(3, seed=2))
    assert names(ours, weights(c=random(3, seed=3), m=random(3, 5, seed=4))) == {"w": "m", "b": "c"}
