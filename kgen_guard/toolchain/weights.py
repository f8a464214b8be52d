"""Pairs the reference's parameters and buffers with a candidate's, which may name them differently."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from pydantic import BaseModel
from torch import Tensor, nn


class Weight(BaseModel):
    name: str
    shape: list[int]
    is_parameter: bool
    is_constant: bool
    digest: str
    """A hash of the values in row-major order, whatever the shape."""
    transposed_digest: str


class Counterpart(BaseModel):
    name: str
    transposed: bool = False


def named_weights(module: nn.Module) -> dict[str, Tensor]:
    named = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    return {name: x for name, x in named.items() if x.is_floating_point() and x.numel()}


def summarise(weights: Mapping[str, Tensor]) -> list[Weight]:
    def digest(x: Tensor) -> str:
        return hashlib.sha256(x.detach().to("cpu", torch.float32).contiguous().numpy().data).hexdigest()

    return [
        Weight(
            name=name,
            shape=list(x.shape),
            is_parameter=isinstance(x, nn.Parameter),
            is_constant=bool(x.min() == x.max()),
            digest=digest(x),
            transposed_digest=digest(x.mT) if x.ndim == 2 else "",
        )
        for name, x in weights.items()
    ]


def pair(ours: Sequence[Weight], theirs: Sequence[Weight]) -> dict[str, Counterpart]:
    """Return the counterpart in `theirs` of each weight in `ours` that has one.

    The rules go from strong evidence to weak. Each pairs two weights only if no other weight shares their key.
    """

    def leaf(weight: Weight) -> str:
        return weight.name.rpartition(".")[2].rpartition("_")[2]

    def by_value(weight: Weight) -> Hashable:
        return weight.digest, weight.is_parameter or not weight.is_constant

    rules: list[tuple[Callable[[Weight], Hashable], bool]] = [
        (lambda w: (w.name, w.digest), False),
        (by_value, False),
        (lambda w: w.digest, True),
        (lambda w: (w.digest, leaf(w)), False),
        (lambda w: (w.name, tuple(w.shape)), False),
        (lambda w: (tuple(w.shape), w.is_parameter, w.digest if w.is_constant else None), False),
    ]
    pairs: dict[str, Counterpart] = {}
    for key, transposed in rules:
        taken = {counterpart.name for counterpart in pairs.values()}
        left = _unique({w.name: key(w) for w in ours if w.name not in pairs})
        right = _unique({w.name: w.transposed_digest if transposed else key(w) for w in theirs if w.name not in taken})
        pairs |= {left[k]: Counterpart(name=right[k], transposed=transposed) for k in left if k in right}
    return pairs


def _unique(keys: Mapping[str, Hashable]) -> dict[Hashable, str]:
    names: dict[Hashable, list[str]] = {}
    for name, key in keys.items():
        names.setdefault(key, []).append(name)
    return {key: group[0] for key, group in names.items() if len(group) == 1}
