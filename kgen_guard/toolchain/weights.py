"""Pairs the reference's parameters and buffers with a candidate's, which may name them differently."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from pydantic import BaseModel
from torch import Tensor, nn


class Weight(BaseModel):
    name: str
    shape: list[int]
    kind: str
    """Weights pair only within a kind: "floating", or an integer dtype."""
    is_parameter: bool
    is_constant: bool
    digest: str
    """A hash of the values in row-major order, whatever the shape."""
    transposed_digest: str


class Counterpart(BaseModel):
    name: str
    transposed: bool = False


def named_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters and buffers, less counters such as `num_batches_tracked`."""
    named = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    return {
        name: x for name, x in named.items() if x.numel() and (x.is_floating_point() or x.ndim) and not x.is_complex()
    }


def cast(x: Tensor, casts: Mapping[torch.dtype, torch.dtype]) -> Tensor:
    return x.to(casts.get(x.dtype, x.dtype))


def summarise(weights: Mapping[str, Tensor]) -> list[Weight]:
    def digest(x: Tensor) -> str:
        return hashlib.sha256(x.contiguous().numpy().data).hexdigest()

    summaries = []
    for name, weight in weights.items():
        x = weight.detach().to("cpu", torch.float32)
        summaries.append(
            Weight(
                name=name,
                shape=list(x.shape),
                kind="floating" if weight.is_floating_point() else str(weight.dtype),
                is_parameter=isinstance(weight, nn.Parameter),
                is_constant=bool(x.min() == x.max()),
                digest=digest(x),
                transposed_digest=digest(x.mT) if x.ndim == 2 else "",
            )
        )
    return summaries


def pair(ours: Sequence[Weight], theirs: Sequence[Weight]) -> dict[str, Counterpart]:
    """Return the counterpart in `theirs` of each weight in `ours` that has one.

    The rules go from strong evidence to weak. Each pairs two weights only if no other weight shares their key.
    """

    def leaf(weight: Weight) -> str:
        return weight.name.rpartition(".")[2].rpartition("_")[2]

    def by_value(weight: Weight) -> Hashable:
        return weight.digest, weight.is_parameter or not weight.is_constant

    def by_name(weight: Weight) -> Hashable:
        return weight.name, weight.digest

    def by_shape(weight: Weight) -> Hashable:
        """Integers may be packed in any way, so their shape alone says nothing."""
        if weight.kind != "floating":
            return weight.name, weight.digest
        return tuple(weight.shape), weight.is_parameter, weight.digest if weight.is_constant else None

    rules: list[tuple[Callable[[Weight], Hashable], bool]] = [
        (by_name, False),
        (by_name, True),
        (lambda w: (w.name, tuple(w.shape)), False),
        (by_value, False),
        (lambda w: w.digest, True),
        (lambda w: (w.digest, leaf(w)), False),
        (by_shape, False),
    ]
    pairs: dict[str, Counterpart] = {}
    for key, transposed in rules:
        taken = {counterpart.name for counterpart in pairs.values()}
        stored = (w.model_copy(update={"digest": w.transposed_digest}) if transposed else w for w in theirs)
        left = _unique({w.name: (key(w), w.kind) for w in ours if w.name not in pairs})
        right = _unique({w.name: (key(w), w.kind) for w in stored if w.name not in taken})
        pairs |= {left[k]: Counterpart(name=right[k], transposed=transposed) for k in left if k in right}
    return pairs


def _unique(keys: Mapping[str, Hashable]) -> dict[Hashable, str]:
    names: dict[Hashable, list[str]] = {}
    for name, key in keys.items():
        names.setdefault(key, []).append(name)
    return {key: group[0] for key, group in names.items() if len(group) == 1}
