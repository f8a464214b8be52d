"""A KernelBench problem behind the `Op` interface."""

import inspect
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kgen_guard.core import plugins
from kgen_guard.core.contract import Contract
from kgen_guard.core.errors import UsageError
from kgen_guard.core.extract import fenced
from kgen_guard.core.records import DType, Probe
from kgen_guard.core.text import one_line
from kgen_guard.ops import patterns
from kgen_guard.ops.base import INIT_SEED, Batch, Case, Op, Outputs, VoidProbe
from kgen_guard.ops.loaders.execution import Placement, seeded, with_weights
from kgen_guard.ops.loaders.kernelbench.program import Program
from kgen_guard.ops.loaders.kernelbench.sizing import Sizing
from kgen_guard.ops.signature import TORCH_DTYPES, Signature, Sizes, TensorSpec, output_names
from kgen_guard.toolchain.dispatch import SharedDraws
from kgen_guard.toolchain.floats import rms
from kgen_guard.toolchain.threads import single_threaded
from kgen_guard.toolchain.weights import Weight, named_weights, summarise

EVAL = "in eval mode"
_CPU = torch.device("cpu")
_REQUIRED = ("Model", "get_inputs", "get_init_inputs")


class Problem(Op):
    is_composite = True

    def __init__(self, source: str, path: Path | None, dtype: DType) -> None:
        self.contract = Contract((dtype,), strided_inputs=False, declared_ranges=False, torch_layers=True)
        self.name = path.stem if path else "problem"
        self.selector = ("--problem", str(path) if path else "PROBLEM.py")
        self.fingerprint = plugins.digest(source)
        self._source = source
        self._instance = lru_cache(maxsize=3)(self._instantiate)
        self._draws: list[str] = []
        self._free: tuple[str, ...] = ()
        filename = str(path or "<problem>")
        try:
            self._program = Program(source, filename)
            with seeded(0, _CPU), Placement(torch.device("meta")):
                namespace = self._program.run({})
            if missing := [name for name in _REQUIRED if not callable(namespace.get(name))]:
                raise UsageError(f"it does not define {', '.join(missing)}")
            self._sizing = Sizing(self._program)
            self.axes = self._sizing.axes
            with single_threaded():
                self._learn_behaviour()
        except (Exception, SystemExit) as error:
            raise plugins.unusable("problem", filename, error) from error

    @property
    def emulated(self) -> Sizes:
        return self._sizing.emulated

    @property
    def compile_only(self) -> Sizes:
        return self._sizing.compile_only

    def statement(self) -> str:
        ranges = ", ".join(f"{name} from 1 to {axis.limit:,}" for name, axis in self.axes.items())
        return (
            "Write a class `ModelNew` that takes the same constructor arguments as `Model` below, has the same "
            "parameters and buffers, and computes the same outputs with kernels of your own. Layers that you do "
            f"not speed up may be left to torch.\n\n{fenced(self._source, 'python')}\n\n"
            f"It must be right for any weights and any real inputs, at every size: {ranges or 'those given'}. "
            "It may raise a clear error on larger sizes, on fp16 or bf16, and on non-contiguous inputs, but must "
            "never answer wrongly. fp32 needs fp32 accuracy, not TF32."
        )

    def reference_source(self) -> str:
        return self._source

    def resized(self, start: Sizes, changes: Sizes) -> Sizes | None:
        return self._sizing.resized(start, changes)

    def work(self, sizes: Sizes) -> int:
        return self._sizing.work(sizes)

    def reduced_length(self, sizes: Sizes) -> int:
        return max((self._sizing.outline(sizes) or self._sizing.nominal_outline).lengths, default=1)

    def initial_weights(self, sizes: Sizes) -> list[Weight]:
        return summarise(named_weights(self._instance(tuple(sizes.items()))[2]))

    def build(self, probe: Probe, device: torch.device) -> Case:
        """Call the problem's own `get_inputs`, with the probe's pattern in place of each random draw."""
        dtype = TORCH_DTYPES[probe.dtype]
        try:
            namespace, init, model = self._instance(tuple(probe.sizes.items()))
            values, _ = self._inputs(namespace, probe, device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise VoidProbe(f"the problem raises {one_line(repr(error), 160)}") from error
        inputs = {
            name: x.detach().to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x
            for name, x in zip(_argument_names(model, len(values)), values, strict=True)
        }
        weights = {}
        for name, weight in named_weights(model).items():
            value = weight.detach().to(device)
            if probe.moved_weights:
                value = _moved(name, value, isinstance(weight, nn.Parameter), probe)
            weights[name] = patterns.finish(value, probe, name, expandable=False).to(dtype)
        return Case(probe, inputs, weights, init, training=probe.variant != EVAL)

    def reference(self, case: Case) -> Outputs:
        changed = {name: x.clone() for name, x in case.floating.items() if name in self.signature.written}
        return self._forward(case.with_values(changed), patterns.derive_seed(case.probe.seed, "forward"))

    def reach(self, case: Case, name: str, touched: Tensor) -> Tensor:
        """Return one sample: the rows in which the true result moves, and the row of the planted value."""
        assert case.probe.plant is not None
        source = case.inputs.get(case.probe.plant.input)
        if not isinstance(source, Tensor) or not touched.ndim or touched.shape[0] != len(source):
            return torch.ones_like(touched)
        rows = touched.reshape(len(touched), -1).any(dim=1) | ~source.reshape(len(source), -1).isfinite().all(dim=1)
        return rows.view(-1, *[1] * (touched.ndim - 1)).expand_as(touched)

    def _instantiate(self, sizes: tuple[tuple[str, int], ...]) -> tuple[dict[str, Any], tuple[Any, ...], nn.Module]:
        with seeded(INIT_SEED, _CPU), Placement(_CPU):
            namespace = self._program.run(self._sizing.constants(dict(sizes)))
            init = tuple(namespace["get_init_inputs"]())
        with seeded(INIT_SEED, _CPU), Placement(_CPU):
            return namespace, init, namespace["Model"](*init)

    def _inputs(self, namespace: dict[str, Any], probe: Probe, device: torch.device) -> tuple[list[Any], list[Tensor]]:
        drawn: list[Tensor] = []

        def draw(shape: Sequence[int], normal: bool) -> Tensor:
            name = self._draws[len(drawn)] if len(drawn) < len(self._draws) else f"draw{len(drawn)}"
            pattern = patterns.pattern_of(probe, name)
            values = patterns.draw("signed" if pattern == "own" and normal else pattern, shape, probe, name, device)
            drawn.append(patterns.finish(values, probe, name, expandable=name in self._free))
            return drawn[-1]

        with seeded(patterns.derive_seed(probe.seed, "inputs"), device), Placement(device, draw=draw):
            return list(namespace["get_inputs"]()), drawn

    def _forward(self, case: Case, seed: int) -> Outputs:
        model = self._instance(tuple(case.probe.sizes.items()))[2]
        tensors = [x for x in (*case.inputs.values(), *case.weights.values()) if isinstance(x, Tensor)]
        device = tensors[0].device if tensors else _CPU
        dtype = next((x.dtype for x in case.floating.values()), torch.float32)
        shared = SharedDraws(case.probe.seed)

        def draw(shape: Sequence[int], normal: bool) -> Tensor:
            return shared(shape, normal).to(device, dtype)

        placement = Placement(device, dtype, draw if self.draws_randomly else None)
        with seeded(seed, device), with_weights(model, case.weights, device, dtype), placement:
            results = tree_leaves(model.train(case.training)(*case.inputs.values()))
        if not results or not all(y is None or isinstance(y, Tensor) for y in results):
            raise UsageError("its forward pass returns something other than tensors")
        return dict(zip(output_names(len(results)), results, strict=True))

    @torch.no_grad()
    def _learn_behaviour(self) -> None:
        """Run the reference a few times at a small size, to learn what a faithful candidate may do."""
        probe = Probe(sizes=self.aligned, moved_weights=True)
        namespace, init, model = self._instance(tuple(self.aligned.items()))
        try:
            pickle.dumps(init)
        except Exception:
            raise UsageError("its constructor arguments cannot be sent to another process") from None
        self._name_draws(*self._inputs(namespace, probe, _CPU), model)
        self.buffers = frozenset(dict(model.named_buffers()))
        self.has_many_layers = len(self._sizing.nominal_outline.lengths) != 1

        def run(case: Case, seed: int = 0) -> Outputs:
            return self._forward(case.mapped(Tensor.clone), seed)

        case = self.build(probe, _CPU)
        scratch = case.mapped(Tensor.clone)
        outputs = self._forward(scratch, 0)
        written = (name for name, x in scratch.floating.items() if x._version)
        returned = {name: y for name, y in outputs.items() if y is not None}
        storages = {x.untyped_storage().data_ptr() for x in scratch.floating.values()}
        self.may_alias = any(y.untyped_storage().data_ptr() in storages for y in returned.values())
        self.signature = Signature(
            entry_names=("ModelNew", "Model"),  # Models often keep the reference's class name.
            inputs={name: TensorSpec(derived=name not in self._free) for name in self._draws},
            outputs={
                name: TensorSpec(self._sizing.output_axes(position), None if y.dtype == torch.float32 else y.dtype)
                for position, (name, y) in enumerate(returned.items())
            },
            written=self.buffers.union(written),
            is_class=True,
            preamble=self._program.imports,
        )

        evaluating = replace(case, training=False)
        if not _same(run(evaluating), run(evaluating, seed=1)):
            self.draws_randomly = True
            self.warnings += ("The reference draws random numbers. A candidate must draw them through torch too.",)
            if not _same(run(evaluating), run(evaluating, seed=1)):
                raise UsageError("its reference is random in a way that a candidate cannot be made to follow")
        outputs = run(case)
        if not _same(outputs, run(evaluating)) or not _same(outputs, run(case, seed=1)):
            self.variants = (EVAL,)
        if not _same(outputs, run(case, seed=1)) or _has_dropout(model):
            self.variants, case = (EVAL,), evaluating
            self.base_variant = self.default_variant = EVAL
            self.warnings += ("The reference is random in training mode, so the gates run in eval mode.",)
        self.batch = self._find_batch(case, run)
        others = (self.build(probe.but(seed=1, pattern=p, variant=self.base_variant), _CPU) for p in ("own", "large"))
        expected = run(case)
        if all(_same(expected, run(replace(other, weights=case.weights)), 1e-5) for other in others):
            self.warnings += ("The problem's output ignores its input, so a pass says little about a kernel.",)
        if not self.axes:
            self.warnings += ("No constant of the problem can be resized, so only its own size is probed.",)

    def _name_draws(self, values: list[Any], drawn: list[Tensor], model: nn.Module) -> None:
        """Name each random draw after its input. One that reaches the model untouched is unconstrained."""
        named = dict(zip(_argument_names(model, len(values)), values, strict=True))
        direct = [next((name for name, x in named.items() if x is draw and not x._version), None) for draw in drawn]
        derived = [n for n, x in named.items() if isinstance(x, Tensor) and x.is_floating_point() and n not in direct]
        self._free = tuple(filter(None, direct))
        self._draws = [name or (derived.pop(0) if derived else f"draw{at}") for at, name in enumerate(direct)]

    def _find_batch(self, case: Case, run: Callable[[Case], Outputs]) -> Batch | None:
        """Find an axis that sets only dimension 0, and along which a slice of the inputs gives that of the result."""
        own, whole = self._sizing.nominal_outline, run(case)
        for axis, effect in self._sizing.effects.items():
            moved = {name: (a, b) for name, a, b in zip(case.inputs, own.inputs, effect.inputs, strict=True) if a != b}
            leading = all(a and b and a[1:] == b[1:] and a[0] == self.nominal[axis] for a, b in moved.values())
            if not moved or not leading or effect.weights != own.weights:
                continue
            with suppress(Exception):
                part = run(case.with_values({name: case.inputs[name][1:] for name in moved}))
                if _same(part, {name: None if y is None else y[1:] for name, y in whole.items()}, 1e-4):
                    return Batch(axis, tuple(moved))
        return None


def _argument_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    taken = named_weights(model)
    names = [f"{p.name}_in" if p.name in taken else p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"input{at}" for at in range(len(names), count))][:count]


def _has_dropout(model: nn.Module) -> bool:
    """Return whether a layer drops values, which a small probe may happen not to show."""
    return any(isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0 for layer in model.modules())


def _moved(name: str, weight: Tensor, is_parameter: bool, probe: Probe) -> Tensor:
    """Add noise to a parameter or a running statistic. Other buffers, such as masks, are part of the op and stay."""
    source = patterns.generator(weight.device, probe.seed, "move", name)
    noise = torch.randn(weight.shape, generator=source, device=weight.device)
    if name.endswith("running_var"):
        return weight * (0.3 * noise).exp()
    if is_parameter or name.endswith("running_mean"):
        return weight + 0.4 * (rms(weight) or 0.5) * noise
    return weight


def _same(a: Outputs, b: Outputs, tolerance: float = 0.0) -> bool:
    def close(x: Tensor, y: Tensor) -> bool:
        x, y = x.double(), y.double()
        return x.shape == y.shape and torch.allclose(x, y, tolerance, tolerance * max(rms(y), 1e-2), equal_nan=True)

    return all(x is None or y is None or close(x, y) for x, y in zip(a.values(), b.values(), strict=True))
