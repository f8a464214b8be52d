"""Turns a probe and its case into the call that a worker makes."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kgen_guard.core.records import UPSTREAM, Probe
from kgen_guard.ops.base import INIT_SEED, Case, Op
from kgen_guard.sandbox.protocol import Invocation
from kgen_guard.toolchain.weights import Counterpart

_ALWAYS_SENT = 2**27


def invocation_of(op: Op, probe: Probe, case: Case, counterparts: dict[str, Counterpart]) -> Invocation:
    """Return the call for a case, with the weights under the candidate's names."""
    weights: dict[str, Tensor] = {}
    for name, counterpart in counterparts.items():
        if name in case.weights:
            weights[counterpart.name] = case.weights[name].mT if counterpart.transposed else case.weights[name]
    planted = probe.plant if probe.plant and probe.plant.input in case.weights else None
    moved = (probe.seed, probe.negated_weights) if probe.moved_weights else None
    return Invocation(
        inputs=case.inputs,
        by_keyword=op.signature.by_keyword,
        packing=case.packing,
        layouts={name: probe.layout for name in (*_strided(op, probe, case), UPSTREAM) if probe.target in (None, name)},
        init=case.init,
        init_seed=INIT_SEED,
        casts=op.casts(probe.dtype),
        weights=weights,
        weights_version=repr((moved, planted, case.training)),
        training=case.training,
        fresh_instance=op.is_stateful,
        calls=case.calls,
        draw_seed=probe.seed if op.draws_randomly else None,
        config=probe.config,
        rehearse=probe.config is not None,
        largest_output=max(2 * op.work(probe.sizes), _ALWAYS_SENT),
        repeats=probe.repeats,
        repeated=op.batch.inputs if op.batch else (),
    )


def outputs_to_pass(op: Op, probe: Probe, case: Case) -> tuple[tuple[list[int], torch.dtype], ...]:
    """Return the shape and dtype of each of the reference's outputs, for a candidate that is handed them."""
    found = []
    for name, spec in op.signature.outputs.items():
        shape = spec.shape(op.dimensions(probe.sizes))
        if probe.repeats > 1:
            shape[0] *= probe.repeats
        found.append((shape, op.output_dtype(name, case)))
    return tuple(found)


def _strided(op: Op, probe: Probe, case: Case) -> Iterable[str]:
    """Return the inputs that can be given the probe's layout."""
    if probe.layout != "expanded":
        return case.inputs
    signature = op.signature
    names: Iterable[str] = case.inputs if op.contract.declared_ranges else signature.unconstrained
    # torch itself refuses to write to an expanded view.
    return [name for name in names if name not in signature.written and not signature.spec_of(name).derived]
