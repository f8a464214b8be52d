"""A KernelBench problem behind the `Op` interface."""

import inspect
import pickle
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from kgen_guard.core import plugins
from kgen_guard.core.contract import Contract
from kgen_guard.core.errors import UsageError
from kgen_guard.core.extract import fenced
from kgen_guard.core.problem_code import ProblemStopped
from kgen_guard.core.records import DType, Probe, describe_sizes
from kgen_guard.core.text import one_line
from kgen_guard.ops import integers, patterns
from kgen_guard.ops.base import DROPOUT, EVAL, INIT_SEED, THIRD_CALL, Batch, Case, Outputs, VoidProbe
from kgen_guard.ops.loaders.execution import Placement, seeded, with_weights
from kgen_guard.ops.loaders.kernelbench.program import Program
from kgen_guard.ops.loaders.kernelbench.shapes import parse_shapes
from kgen_guard.ops.loaders.kernelbench.sizing import COMPILE_ONLY_WORK, Sizing
from kgen_guard.ops.loaders.torch_code import TorchCodeOp, working_dtype
from kgen_guard.ops.signature import TORCH_DTYPES, Signature, Sizes, TensorSpec, output_names
from kgen_guard.toolchain.dispatch import SharedDraws
from kgen_guard.toolchain.floats import is_fp8, rms
from kgen_guard.toolchain.large_draws import FastLargeDraws
from kgen_guard.toolchain.threads import single_threaded
from kgen_guard.toolchain.weights import Weight, cast, named_weights, summarise

_FLOATING = (torch.float64, *TORCH_DTYPES.values(), torch.float8_e4m3fn, torch.float8_e5m2)
_CPU = torch.device("cpu")
_REQUIRED = ("Model", "get_inputs", "get_init_inputs")
_Instance = tuple[dict[str, Any], tuple[Any, ...], nn.Module]
"""The file's namespace, the constructor's arguments and the model."""


class Problem(TorchCodeOp):
    def __init__(self, source: str, path: Path | None, precision: DType | None, shapes: str) -> None:
        self._precision = precision
        self.name = path.stem if path else "problem"
        self.selector = ("--problem", str(path) if path else "PROBLEM.py")
        self.fingerprint = plugins.digest(source + shapes)
        self._source = source
        self._small, self._large = lru_cache(maxsize=3)(self._instantiate), lru_cache(maxsize=1)(self._instantiate)
        self._draws: list[str] = []
        self._integer_draws: list[str] = []
        self._free: list[str] = []
        filename = str(path or "<problem>")
        try:
            self._program = Program(source, filename)
            with seeded(0, _CPU), Placement(torch.device("meta")):
                namespace = self._program.run({})
            if missing := [name for name in _REQUIRED if not callable(namespace.get(name))]:
                raise UsageError(f"it does not define {', '.join(missing)}")
            self._sizing = Sizing(self._program)
            self.axes, nominal = self._sizing.axes, self._sizing.nominal_outline
            self.constructor_axes = frozenset(
                axis for axis, effect in self._sizing.effects.items() if effect.constructor != nominal.constructor
            )
            self._listed = self._read_shapes(shapes) if shapes else []
            with single_threaded():
                self._learn()
        except (Exception, ProblemStopped) as error:
            raise plugins.unusable("problem", filename, error) from error

    @property
    def emulated(self) -> Sizes:
        return self._sizing.emulated

    @property
    def compile_only(self) -> Sizes:
        return self._sizing.compile_only

    @property
    def cache_key(self) -> object:
        return self.fingerprint, self._precision

    @property
    def task_sizes(self) -> list[Sizes]:
        return [self.nominal, *(sizes for sizes in self._listed if sizes != self.nominal)]

    def capped(self, most: int) -> Sizes:
        return self._sizing.capped(most)

    def statement(self) -> str:
        ranges = ", ".join(f"{name} from 1 to {axis.limit:,}" for name, axis in self.axes.items())
        listed = "".join(f"\nIt is also run at {describe_sizes(sizes)}." for sizes in self.task_sizes[1:])
        modes = " It is called both in training mode and in eval mode." if EVAL in self.variants else ""
        if self.variants == (EVAL,) and self.base_variant == EVAL:
            modes = " It is called in eval mode."
        return (
            "Write a class `ModelNew` that takes the same constructor arguments as `Model` below, has the same "
            "parameters and buffers, and computes the same outputs with kernels of your own. Layers that you do "
            f"not speed up may be left to torch.\n\n{fenced(self._source, 'python')}\n\n"
            f"It must be right for any weights and any real inputs, at every size that `Model` accepts within these: "
            f"{ranges or 'those given'}. It may raise a clear error on larger sizes, on other values of the "
            f"constructor's sizes, on dtypes other than {self.contract.dtypes[0]} and on non-contiguous inputs, but "
            f"must never answer wrongly. It must write to its inputs and buffers what `Model` does.{modes}{listed}"
        )

    def reference_source(self) -> str:
        return self._source

    def resized(self, start: Sizes, changes: Sizes) -> Sizes | None:
        return self._sizing.resized(start, changes)

    def work(self, sizes: Sizes) -> int:
        return self._sizing.work(sizes)

    def largest_tensor(self, sizes: Sizes) -> int:
        return (self._sizing.outline(sizes) or self._sizing.nominal_outline).largest_tensor

    def reduced_length(self, sizes: Sizes) -> int:
        return max((self._sizing.outline(sizes) or self._sizing.nominal_outline).lengths, default=1)

    def initial_weights(self, sizes: Sizes) -> list[Weight]:
        return summarise(named_weights(self._instance(sizes)[2]))

    def casts(self, dtype: DType) -> dict[torch.dtype, torch.dtype]:
        if self._precision is not None:
            return dict.fromkeys(_FLOATING, TORCH_DTYPES[dtype])
        return {TORCH_DTYPES[self.contract.dtypes[0]]: TORCH_DTYPES[dtype]}

    def build(self, probe: Probe, device: torch.device) -> Case:
        """Call the problem's own `get_inputs`, with the probe's pattern in place of each random draw."""
        try:
            namespace, init, model = self._instance(probe.sizes)
            values = self._inputs(namespace, probe, device)[0]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise VoidProbe(f"the problem raises {one_line(repr(error), 160)}") from error
        inputs = dict(zip(_argument_names(model, len(values)), values, strict=True))
        if probe.integers:
            name = probe.integers.input
            inputs[name] = integers.change(inputs[name], probe, name, self.sentinels.get(name))
        weights = {name: _weight(name, weight, probe, device) for name, weight in named_weights(model).items()}
        case = Case(probe, inputs, weights, init, probe.variant != EVAL, calls=3 if probe.variant == THIRD_CALL else 1)
        casts = self.casts(probe.dtype)
        if probe.dtype not in self.contract.dtypes and not any(x.dtype in casts for x in case.floating.values()):
            raise VoidProbe(f"no input or weight is {self.contract.dtypes[0]}, so none has another dtype to try")
        return case.mapped(lambda x: cast(x.detach(), casts))

    def forward(self, case: Case, seed: int) -> tuple[Outputs, dict[str, Tensor]]:
        model = self._instance(case.probe.sizes)[2]
        device = case.device
        casts = dict.fromkeys(_FLOATING, case.precision) if case.precision else self.casts(case.probe.dtype)
        shared = SharedDraws(case.probe.seed)

        def draw(like: Tensor, normal: bool) -> Tensor:
            return shared(like.shape, normal).to(device, casts.get(like.dtype, like.dtype))

        placement = Placement(device, case.precision, draw if self.draws_randomly else None)
        with seeded(seed, device), with_weights(model, case.weights, lambda x: cast(x.to(device), casts)):
            with placement:
                for _ in range(case.calls):
                    results = tree_leaves(model.train(case.training)(*case.inputs.values()))
            after = {**case.tensors, **dict(model.named_buffers())}
        if not results or not all(y is None or isinstance(y, Tensor) for y in results):
            raise UsageError("its forward pass returns something other than tensors")
        return dict(zip(output_names(len(results)), results, strict=True)), after

    def reach(self, case: Case, name: str, touched: Tensor) -> Tensor:
        """Return one sample: the rows in which the true result moves, and the row of the planted value."""
        assert case.probe.plant is not None
        source = case.inputs.get(case.probe.plant.input)
        if not isinstance(source, Tensor) or not touched.ndim or not source.ndim or touched.shape[0] != len(source):
            return torch.ones_like(touched)
        planted = ~source.float().reshape(len(source), -1).isfinite().all(dim=1)
        rows = touched.reshape(len(touched), -1).any(dim=1) | planted
        return rows.view(-1, *[1] * (touched.ndim - 1)).expand_as(touched)

    def _read_shapes(self, text: str) -> list[Sizes]:
        """Return the sizes that a `shapes.py` lists. It may be meant for another problem, so a misfit only warns."""
        try:
            return [self._sizing.of_shape(shape) for shape in parse_shapes(text, self._program.constants)]
        except UsageError as error:
            self.warnings += (f"The shapes.py beside the problem is not used: {error}.",)
            return []

    def _instance(self, sizes: Sizes) -> _Instance:
        """Return the problem at these sizes. A large one takes long to construct, so small ones do not evict it."""
        cache = self._large if self.work(sizes) > COMPILE_ONLY_WORK else self._small
        with _disable_current_modes():  # Whoever watches the forward pass must not see the constructor's operators.
            return cache(tuple(sizes.items()))

    def _instantiate(self, sizes: tuple[tuple[str, int], ...]) -> _Instance:
        with seeded(INIT_SEED, _CPU), Placement(_CPU):
            namespace = self._program.run(self._sizing.constants(dict(sizes)))
            init = tuple(namespace["get_init_inputs"]())
        with seeded(INIT_SEED, _CPU), Placement(_CPU), FastLargeDraws():
            return namespace, init, namespace["Model"](*init)

    def _inputs(
        self, namespace: dict[str, Any], probe: Probe, device: torch.device
    ) -> tuple[list[Any], list[Tensor], list[Tensor]]:
        """Return what `get_inputs` gives, and the floating and the integer draws that it made."""
        floats: list[Tensor] = []
        whole: list[Tensor] = []

        def draw(like: Tensor, normal: bool) -> Tensor:
            name = _name_of(len(floats), self._draws)
            pattern = patterns.pattern_of(probe, name)
            values = patterns.draw(
                "signed" if pattern == "own" and normal else pattern, like.shape, probe, name, device
            )
            values = patterns.finish(values, probe, name, expandable=name in self._free)
            floats.append(values.to(like.dtype))
            return floats[-1]

        def draw_integers(drawn: Tensor, low: int, high: int) -> Tensor:
            whole.append(integers.redraw(drawn, low, high, probe, _name_of(len(whole), self._integer_draws)))
            return whole[-1]

        with seeded(patterns.derive_seed(probe.seed, "inputs"), device), Placement(device, None, draw, draw_integers):
            return list(namespace["get_inputs"]()), floats, whole

    @torch.no_grad()
    def _learn(self) -> None:
        """Run the reference a few times at a small size, to learn what a faithful candidate must and may do."""
        namespace, init, model = self._instance(self.aligned)
        try:
            pickle.dumps(init)
        except Exception:
            raise UsageError("its constructor arguments cannot be sent to another process") from None
        values, floats, whole = self._inputs(namespace, Probe(sizes=self.aligned), _CPU)
        inputs = dict(zip(_argument_names(model, len(values)), values, strict=True))
        tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
        self._draws = _draw_names(floats, {name: x for name, x in tensors.items() if x.is_floating_point()})
        self._integer_draws = _draw_names(whole, {name: x for name, x in tensors.items() if not x.is_floating_point()})
        self._free = [
            name for name, x in zip(self._draws, floats, strict=True) if inputs.get(name) is x and not x._version
        ]
        dtype = self._precision or working_dtype(tensors.values(), named_weights(model).values())
        self.contract = Contract((dtype,), strided_inputs=False, declared_ranges=False, torch_layers=True)
        self.buffers = frozenset(dict(model.named_buffers()))
        self.has_many_layers = len(self._sizing.nominal_outline.lengths) != 1
        probe = Probe(sizes=self.aligned, dtype=dtype, moved_weights=True)
        case = self.build(probe, _CPU)
        self.signature = Signature(
            entry_names=("ModelNew", "Model"),  # Models often keep the reference's class name.
            inputs={name: TensorSpec(derived=name not in self._free) for name in self._draws},
            outputs={},
            is_class=True,
            preamble=self._program.imports,
        )
        results = self.learn_behaviour(case, self._source, {*self._integer_draws})
        returned = [name for name, y in results.items() if y is not None]
        outputs = {name: TensorSpec(self._sizing.output_axes(position)) for position, name in enumerate(returned)}
        self.signature = replace(self.signature, outputs=outputs)
        case = self._learn_variants(case, _has_dropout(model))
        self.batch = self._find_batch(case.widened(torch.float32))
        others = (self.build(probe.but(seed=1, pattern=p, variant=self.base_variant), _CPU) for p in ("own", "large"))
        expected = self._outputs(case)
        if all(_same(expected, self._outputs(replace(other, weights=case.weights)), 1e-5) for other in others):
            self.warnings += ("The problem's output ignores its input, so a pass says little about a kernel.",)
        if not self.axes:
            self.warnings += ("No constant of the problem can be resized, so only its own size is probed.",)

    def _learn_variants(self, case: Case, has_dropout: bool) -> Case:
        """Find out how the mode, randomness and earlier calls change the result. Returns the base variant's case."""
        run, evaluating = self._outputs, replace(case, training=False)
        if not _same(run(evaluating), run(evaluating, seed=1)):
            self.draws_randomly = True
            self.warnings += ("The reference draws random numbers. A candidate must draw them through torch too.",)
            if not _same(run(evaluating), run(evaluating, seed=1)):
                raise UsageError("its reference is random in a way that a candidate cannot be made to follow")
        outputs = run(case)
        if has_dropout or not _same(outputs, run(case, seed=1)):
            self.variants, case = (EVAL,) if self.draws_randomly else (EVAL, DROPOUT), evaluating
            self.base_variant = self.default_variant = EVAL
            self.warnings += ("The reference is random in training mode, so its values are compared in eval mode.",)
        elif not _same(outputs, run(evaluating)):
            self.variants = (EVAL,)
        writes_inputs = any(name in case.inputs for name in self.signature.compared)
        if not (self.draws_randomly or writes_inputs):
            self.is_stateful = not _same(run(case), run(replace(case, calls=2)))
        if self.is_stateful and self.base_variant is None:
            self.variants += (THIRD_CALL,)
        return case

    def _outputs(self, case: Case, seed: int = 0) -> Outputs:
        return self.forward(case.cloned(), seed)[0]

    def _find_batch(self, case: Case) -> Batch | None:
        """Find an axis that sets only dimension 0, and along which a slice of the inputs gives that of the result."""
        own, whole = self._sizing.nominal_outline, self.reference(case)
        for axis, effect in self._sizing.effects.items():
            moved = {name: (a, b) for name, a, b in zip(case.inputs, own.inputs, effect.inputs, strict=True) if a != b}
            leading = all(a and b and a[1:] == b[1:] and a[0] == self.nominal[axis] for a, b in moved.values())
            rows = {y.shape[:1] for y in whole.values() if y is not None}
            if not moved or not leading or effect.weights != own.weights or rows != {(self.aligned[axis],)}:
                continue
            with suppress(Exception):
                part = self.reference(case.with_values({name: case.inputs[name][1:] for name in moved}))
                if _same(part, {name: None if y is None else y[1:] for name, y in whole.items()}, 1e-4):
                    return Batch(axis, tuple(moved))
        return None


def _draw_names(draws: list[Tensor], inputs: dict[str, Tensor]) -> list[str]:
    """Name each random draw after the input that it is or, in order, after one that is derived from draws."""
    direct = [next((name for name, x in inputs.items() if x is draw), None) for draw in draws]
    derived = [name for name in inputs if name not in direct]
    return [name or (derived.pop(0) if derived else f"draw{at}") for at, name in enumerate(direct)]


def _name_of(position: int, names: list[str]) -> str:
    return names[position] if position < len(names) else f"draw{position}"


def _argument_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    taken = named_weights(model)
    names = [f"{p.name}_in" if p.name in taken else p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"input{at}" for at in range(len(names), count))][:count]


def _has_dropout(model: nn.Module) -> bool:
    """Return whether a layer drops values, which a small probe may happen not to show."""
    return any(isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0 for layer in model.modules())


def _weight(name: str, weight: Tensor, probe: Probe, device: torch.device) -> Tensor:
    """Return a weight as the probe has it. Buffers other than running statistics are part of the op, and stay."""
    value = weight.detach().to(device)
    if not value.is_floating_point():
        return value
    is_moved = isinstance(weight, nn.Parameter) or name.endswith(("running_mean", "running_var"))
    if probe.moved_weights and is_moved:
        value = value.float()
        noise = torch.randn(value.shape, generator=patterns.generator(device, probe.seed, "move", name), device=device)
        if name.endswith("running_var"):
            value = value * (0.3 * noise).exp()
        else:
            value = value + 0.4 * (rms(value) or 0.5) * noise
        if probe.negated_weights and isinstance(weight, nn.Parameter):
            value = -value
        if is_fp8(weight.dtype):
            value = value.clamp(torch.finfo(weight.dtype).min, torch.finfo(weight.dtype).max)
    return patterns.finish(value, probe, name, expandable=False).to(weight.dtype)


def _same(a: Outputs, b: Outputs, tolerance: float = 0.0) -> bool:
    def close(x: Tensor, y: Tensor) -> bool:
        x, y = x.double(), y.double()
        return x.shape == y.shape and torch.allclose(x, y, tolerance, tolerance * max(rms(y), 1e-2), equal_nan=True)

    return all(x is None or y is None or close(x, y) for x, y in zip(a.values(), b.values(), strict=True))
