"""Hooks on Triton's launch path: count, suppress, emulate or only compile each launch, and pin autotuning."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction

from kgen_guard.core.chips import CHIPS
from kgen_guard.emulator.fake_cuda import FakeCuda, on_host
from kgen_guard.emulator.launch import Emulator, tensor_arguments
from kgen_guard.sandbox.protocol import MAX_HANDED, MAX_HANDED_ELEMENTS, Call, Launch, Load
from kgen_guard.toolchain.compilation import Specialisation, multiplies_as_tf32
from kgen_guard.worker.ahead import CompileAhead
from kgen_guard.worker.background import BackgroundWatch

_GRAPH: Any = torch.cuda.CUDAGraph
_UNFIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


class LaunchHooks:
    """Installed once in a worker. `begin` resets it for each call."""

    def __init__(
        self, load: Load, emulator: Emulator | None, fake_cuda: FakeCuda | None, background: BackgroundWatch
    ) -> None:
        self._background = background
        self._path, self._chip = load.path, CHIPS[load.target]
        self._emulator, self._fake_cuda = emulator, fake_cuda
        self._run_for_real: Callable[..., Any] = JITFunction.run
        self.ahead = CompileAhead(CHIPS[load.built_for])
        self._twins: dict[Any, Any] = {}
        self.errors: dict[str, Exception] = {}
        """How launches fail, by their compiled code. One that is not really made must fail in the same way."""
        self._uses_tf32: dict[str, bool] = {}
        self.begin(Call())
        self._replay_for_real: Callable[..., Any] = _GRAPH.replay
        JITFunction.run = lambda kernel, *args, **kwargs: self._launch(kernel, args, kwargs)
        Autotuner.run = lambda tuner, *args, **kwargs: self._tune(tuner, args, kwargs)
        _GRAPH.replay = lambda graph: self._replay(graph)
        self._captured: dict[str, bool] = {}
        """The kernels that went into CUDA graphs, and whether each is the candidate's own."""

    def begin(self, call: Call) -> None:
        self.call = call
        if call.action != "suppress":
            self.errors = {}
        self.launches: dict[str, Launch] = {}
        self.swallowed: Exception | None = None
        self.handed: deque[torch.Tensor] = deque(maxlen=8 * MAX_HANDED)
        self.tf32: str | None = None
        self.to_compile: list[list[tuple[str, Specialisation]]] = []
        """For each launch, its alternative configs."""
        self._config: str | None = None
        self._config_count = 1

    def count(self, name: str, own: bool = True, launches: int = 1) -> None:
        launch = self.launches.setdefault(name, Launch(kernel=name, own=own, count=0))
        launch.count += launches
        launch.own &= own
        launch.configs = max(launch.configs, self._config_count)

    def _launch(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        grid, warmup = kwargs.pop("grid"), kwargs.pop("warmup")
        name = kernel.fn.__name__
        kwargs |= {"enable_reflect_ftz": False} if self.call.keep_subnormals else {}
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            if warmup and self._emulator is None:
                return self._run_for_real(kernel, *args, grid=grid, warmup=True, **kwargs)
            if warmup:
                return _unloaded(Specialisation.bind(kernel, self._chip, args, kwargs).compile())
            if self.call.action == "prepare":
                self.ahead.begin(self._variants(kernel)[0], args, kwargs)
                return None
            own = kernel.fn.__code__.co_filename == self._path
            real = self.call.action not in ("suppress", "compile")
            compiled = (self._attempt if real else self._pretend)(kernel, grid, args, kwargs)
            if self._emulator is None and torch.cuda.is_current_stream_capturing():
                self._captured[name] = own
            self.count(name, own)
        return compiled

    def _pretend(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        launch = Specialisation.bind(kernel, self._chip, args, kwargs)
        if (error := self.errors.get(launch.key)) is not None:
            self.swallowed = error
            raise error
        if self.call.action == "suppress":
            self.hand_over([x for _, x in tensor_arguments(launch.arguments)])
            return
        if self._config is None:
            self.to_compile.append([])
        self.to_compile[-1].append((self._config or "", launch))

    def hand_over(self, arguments: list[Any]) -> None:
        """Keep what a suppressed kernel would have read."""
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            tensors = (x for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point())
            self.handed.extend(x.detach().clone() for x in tensors if x.numel() <= MAX_HANDED_ELEMENTS)

    def _attempt(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with self._background.work():
                compiled, tf32 = self._execute(kernel, grid, args, kwargs)
        except Exception as error:
            self.swallowed = error
            with suppress(Exception):
                self.errors[Specialisation.bind(kernel, self._chip, args, kwargs).key] = error
            raise
        if tf32:
            self.tf32 = f"tl.dot in {kernel.fn.__name__}"
        return compiled

    def _replay(self, graph: Any) -> None:
        for name, own in self._captured.items():
            self.count(name, own)
        if self.call.action != "suppress":
            with self._background.work():
                self._replay_for_real(graph)

    def _execute(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        if self._emulator is None or self._fake_cuda is None:
            compiled = self._run_on_gpu(kernel, grid, args, kwargs)
            if compiled.hash not in self._uses_tf32:
                self._uses_tf32[compiled.hash] = multiplies_as_tf32(compiled)
            return compiled, self._uses_tf32[compiled.hash]
        for name, tensor in tensor_arguments({**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}):
            if on_host(tensor) and tensor.numel():
                raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
        self._emulator.builder.used_tf32 = False
        self._emulator.launch(kernel, grid, args, kwargs, self._fake_cuda.exposed.values())
        return None, self._emulator.builder.used_tf32

    def _variants(self, kernel: Any) -> list[Any]:
        """What to launch for a kernel, in order of preference."""
        if self.call.unspecialised and kernel not in self._twins:
            self._twins[kernel] = _unspecialised(kernel)
        twin = self._twins[kernel] if self.call.unspecialised else None
        return [kernel] if twin is None else [twin, kernel]

    def _run_on_gpu(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for variant in self._variants(kernel):
            self.ahead.claim(variant, args, kwargs)
            try:
                return self._run_for_real(variant, *args, grid=grid, warmup=False, **kwargs)
            except (CompilationError, *_UNFIT):
                if variant is kernel:
                    raise
                self._twins[kernel] = None  # It relies on a 1 being a constant, or on an alignment.
        return None

    def _tune(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Launch the pinned config, or the next that fits, in place of a benchmark of them all."""
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
        first = self.call.config % len(configs) if self.call.config is not None else _cheapest(configs)
        if self._emulator is None and self.call.rehearse and isinstance(tuner.fn, JITFunction):
            for config in (config for config in configs if config is not configs[first]):
                self.ahead.begin(tuner.fn, args, {**kwargs, **config.all_kwargs()})
        compiling = self.call.action == "compile"
        if compiling:
            self.to_compile.append([])
        self._config_count = len(configs)
        try:
            for config in configs[first:] + configs[:first]:
                self._config = str(config)
                try:
                    result = self._launch_config(tuner, config, args, kwargs)
                except _UNFIT:
                    if config is configs[first - 1]:
                        raise
                else:
                    if not compiling:
                        return result
            return None
        finally:
            self._config, self._config_count = None, 1

    def _launch_config(self, tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if conflicts := kwargs.keys() & config.kwargs.keys():
            raise ValueError(f"Conflicting meta-parameters: {', '.join(sorted(conflicts))} are auto-tuned symbols")
        named = {**tuner.nargs, **kwargs, **config.all_kwargs()}

        def launch() -> Any:
            if config.pre_hook:
                config.pre_hook(named)
            return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

        if self.call.rehearse and len(tuner.configs) > 1 and self.call.action == "run":
            tuner.pre_hook(named)
            launch()
            tuner.post_hook(named, exception=None)
            tuner.pre_hook(named, reset_only=True)
        tuner.best_config = config
        return launch()


def _cheapest(configs: list[Any]) -> int:
    """The config with the fewest elements for each warp compiles fastest, and crosses the most tile edges."""

    def elements(at: int) -> float:
        sizes = (size for size in configs[at].kwargs.values() if type(size) is int and size >= 16)
        return float(math.prod(sizes) / (configs[at].num_warps or 4))

    return min(range(len(configs)), key=elements)


def _unspecialised(kernel: Any) -> Any:
    """The same kernel, as if every argument were listed under `do_not_specialize`."""
    if any(param.do_not_specialize for param in kernel.params):
        return None  # Its author has already chosen what to specialise on.
    names = [param.name for param in kernel.params if not param.is_constexpr]
    twin = type(kernel)(kernel.fn, do_not_specialize=names, debug=kernel.debug, noinline=kernel.noinline)
    twin.pre_run_hooks = kernel.pre_run_hooks
    return twin if twin.src == kernel.src else None


def _unloaded(compiled: Any) -> Any:
    """A compiled kernel for host code that sizes its grid by occupancy, on a machine that cannot load it."""
    compiled._init_handles = lambda: None
    compiled.n_regs, compiled.n_spills = 64, 0
    return compiled
