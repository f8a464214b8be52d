"""What KernelBench problems and `define_op` ops share: a reference that is a user's own torch code."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kgen_guard.core.errors import is_out_of_memory
from kgen_guard.core.records import DType, Probe
from kgen_guard.ops import integers, patterns
from kgen_guard.ops.base import Case, Op, Outputs
from kgen_guard.ops.loaders.behaviour import Behaviour
from kgen_guard.ops.selections import Selections
from kgen_guard.ops.signature import TORCH_DTYPES
from kgen_guard.toolchain.floats import bits, is_fp8, roundoff_of


class TorchCodeOp(Op):
    """An op whose dtypes, side effects and integer inputs are found by running its reference."""

    is_composite = True
    sentinels: dict[str, int]
    """For some integer inputs, the value that marks an entry as unused."""

    @abstractmethod
    def forward(self, case: Case, seed: int) -> tuple[Outputs, dict[str, Tensor]]:
        """Call the reference, which may write to the case. Returns its outputs, and the case's tensors afterwards."""

    def reference(self, case: Case) -> Outputs:
        # Widened, a cast returns its operand, so that a write to the result would reach the input.
        exposed = case.inputs if case.precision and self.mixed_roundoff else ()
        copies = {
            name: x.clone() for name, x in case.tensors.items() if name in self.signature.written or name in exposed
        }
        with integers.RefuseRacingWrites() if case.probe.integers else nullcontext():
            outputs, after = self.forward(case.with_values(copies), patterns.derive_seed(case.probe.seed, "forward"))
        return outputs | {label: after[name] for label, name in self.signature.effects.items()}

    def output_dtype(self, name: str, case: Case) -> torch.dtype:
        """Return the dtype that the reference gives. Where it refuses the probe's dtype, outputs follow the inputs."""
        dtype = case.probe.dtype
        if dtype not in self._output_dtypes:
            try:
                # Even the smallest case may have weights that only a GPU can hold.
                small = self.build(Probe(sizes=self.aligned, dtype=dtype, variant=self.base_variant), case.device)
                with torch.no_grad():
                    found = {label: y.dtype for label, y in self.reference(small).items() if y is not None}
            except Exception as error:
                if is_out_of_memory(error):
                    raise torch.OutOfMemoryError(str(error)) from error
                own = self.contract.dtypes[0]
                follows = {TORCH_DTYPES[own]: TORCH_DTYPES[dtype]}
                found = {label: follows.get(y, y) for label, y in self._output_dtypes[own].items()}
            self._output_dtypes[dtype] = found
        return self._output_dtypes[dtype].get(name, TORCH_DTYPES[dtype])

    def learn_behaviour(self, case: Case, source: str, drawn: set[str]) -> Outputs:
        """Watch the reference on a case in the op's own dtype, and return its outputs.

        `source` is its code, and `drawn` names the integer inputs that are drawn at random.
        """
        scratch = case.cloned()
        behaviour, selections = Behaviour(scratch.inputs, source), Selections()
        with behaviour.watching(), selections:
            outputs, after = self.forward(scratch, 0)
        written = frozenset(
            name for name, x in case.tensors.items() if _has_changed(x, after[name], name in case.inputs)
        )
        self.signature = replace(self.signature, written=written | self.buffers, compared=tuple(sorted(written)))
        returned = {name: y for name, y in outputs.items() if y is not None}
        storages = {x.untyped_storage().data_ptr() for x in scratch.tensors.values()}
        self.may_alias = any(y.untyped_storage().data_ptr() in storages for y in returned.values())
        results = (*returned.values(), *(after[name] for name in written))
        self.gives_minus_infinity |= any(bool(y.float().isneginf().any()) for y in results if y.is_floating_point())
        self._output_dtypes = {case.probe.dtype: {name: y.dtype for name, y in returned.items()}}
        self.integer_patterns, self.sentinels = behaviour.integer_patterns(drawn), behaviour.sentinels
        self.quantises = behaviour.quantises
        self.extra_patterns = ("halves",) if self.quantises else ()
        if selections.picker(list(returned.values())):
            self.extra_patterns += ("ties",)
        if len(behaviour.dtypes) > 1:
            # A kernel multiplies fp8 values in bf16, or on tensor cores that accumulate little better.
            narrow = (torch.bfloat16 if dtype.itemsize == 1 else dtype for dtype in behaviour.dtypes)
            self.mixed_roundoff = max(map(roundoff_of, narrow))
        return outputs


def working_dtype(inputs: Iterable[Tensor], weights: Iterable[Tensor]) -> DType:
    """Return the dtype of the largest half-precision input, or else fp32. Without floating inputs, weights decide."""
    names = {dtype: name for name, dtype in TORCH_DTYPES.items()}
    inputs = list(inputs)
    if any(is_fp8(x.dtype) for x in inputs) and not any(x.dtype in names and x.element_size() == 2 for x in inputs):
        return "bf16"  # What fp8 is computed in. Any fp32 beside it is a scale.
    for tensors in (inputs, weights):
        if usual := [x for x in tensors if x.dtype in names]:
            return names[max(usual, key=lambda x: (x.element_size() == 2, x.numel())).dtype]
    return "fp32"


def _has_changed(before: Tensor, after: Any, is_input: bool) -> bool:
    """An input counts as written even if this call happened to leave its values alone."""
    if is_input and after._version:
        return True
    return bool(after.shape != before.shape or after.dtype != before.dtype or (bits(after) != bits(before)).any())
