"""Hooks on Triton's launch path: count, suppress, emulate or only compile each launch, and pin autotuning."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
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
from kgen_guard.emulator.signals import CannotRun, TooSlow
from kgen_guard.sandbox.protocol import CandidateFailed, Invocation, Load, Resources, Run
from kgen_guard.toolchain.compilation import Specialisation, multiplies_as_tf32
from kgen_guard.worker.backends import resources
from kgen_guard.worker.backends.base import Explain, LaunchLog, Mode
from kgen_guard.worker.backends.compile_ahead import CompileAhead
from kgen_guard.worker.backends.triton_handles import EmulatedHandle, LazyHandle
from kgen_guard.worker.own_code import OwnCode

_GRAPH: Any = torch.cuda.CUDAGraph
_UNFIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
_MOST_FALLBACKS = 6
_HELION = "_helion_"
"""Helion names the Triton kernel that it generates after its source function, with this in front."""


class TritonBackend:
    """The `LaunchBackend` for `kernel[grid](...)`, autotuned or not, and for CUDA graphs of such launches."""

    def __init__(
        self, load: Load, own: OwnCode, emulator: Emulator | None, fake_cuda: FakeCuda | None, work: Callable[[], Any]
    ) -> None:
        """Every launch that is really made runs inside `with work()`."""
        self._own, self._chip = own, CHIPS[load.target]
        self._emulator, self._fake_cuda, self._work = emulator, fake_cuda, work
        self._ahead = CompileAhead(CHIPS[load.built_for], emulated=emulator is not None)
        self._unspecialised: dict[Any, Any] = {}
        self._errors: dict[str, Exception] = {}
        """How launches fail, by their compiled code. One that is not really made must fail in the same way."""
        self._uses_tf32: dict[str, bool] = {}
        self._captured: set[Any] = set()
        """The kernels that went into CUDA graphs."""
        self._handles: dict[str, tuple[Any, bool]] = {}
        """By the name of its code, each kernel that was compiled for a GPU, and whether it multiplies as TF32."""
        self.is_launching = False
        self.begin("run", Run(Invocation()), LaunchLog())  # For launches made on import.
        self._run_for_real: Callable[..., Any] = JITFunction.run
        self._tune_for_real: Callable[..., Any] = Autotuner.run
        self._replay_for_real: Callable[..., Any] = _GRAPH.replay
        JITFunction.run = lambda kernel, *args, **kwargs: self._launch(kernel, args, kwargs)
        Autotuner.run = lambda tuner, *args, **kwargs: self._tune(tuner, args, kwargs)
        _GRAPH.replay = lambda graph: self._replay(graph)

    def begin(self, mode: Mode, run: Run, log: LaunchLog) -> None:
        self._mode, self._log = mode, log
        self._call, self._keep_subnormals = run.call, run.options.keep_subnormals
        if mode != "suppress":
            self._errors = {}
        self._to_compile: list[list[tuple[str, Specialisation]]] = []
        """For each launch, its alternative configs."""
        self._config: str | None = None
        self._config_count = 1

    def finish(self) -> None:
        """Do nothing: each launch was logged when it was made."""

    def measure(self, dry_run: Callable[[], None], explain: Explain) -> list[Resources]:
        """Compile every launch. If one cannot fit, rerun with it raising, since the candidate may have a fallback."""
        found: list[Resources] = []
        for _ in range(_MOST_FALLBACKS):
            self._to_compile, self._log.swallowed = [], None
            try:
                dry_run()
            except CandidateFailed:
                if self._log.swallowed is not None:
                    break
                # No kernel ran, so host code that reads a kernel's result may well have raised.
                if not self._to_compile:
                    raise
            self._ahead.finish()
            latest, errors = resources.of_launches(self._to_compile, self._chip, explain)
            avoided = [usage for usage in found if usage.misfit(self._chip)]
            found = [usage.model_copy(update={"launch": None}) for usage in avoided] + latest
            if not errors:
                break
            self._errors |= errors
        return found

    def count_handle(self, name: str, launches: int) -> bool:
        """Log launches that the driver saw, if they are of a Triton kernel's handle. Returns whether they are."""
        if name not in self._handles:
            return False
        kernel, tf32 = self._handles[name]
        self._count(kernel, launches)
        if tf32:
            self._log.tf32 = f"tl.dot in {name}"
        return True

    def _launch(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        grid, warmup = kwargs.pop("grid"), kwargs.pop("warmup")
        if self._keep_subnormals:
            kwargs["enable_reflect_ftz"] = False
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            if self._emulator is not None:
                launch = Specialisation.bind(kernel, self._chip, args, kwargs)
                if not warmup:
                    self._emulate(launch, grid)
                return EmulatedHandle(launch, self._emulate)
            handle = partial(self._run_for_real, kernel, *args, grid=grid, warmup=True, **kwargs)
            if warmup:
                return self._noted(kernel, handle())
            if self._mode == "prepare":
                self._ahead.begin(self._variants(kernel)[0], args, kwargs)
                return None
            bind = partial(Specialisation.bind, kernel, self._chip, args, kwargs)
            if self._mode == "run":
                with self._attempt(bind):
                    compiled = self._noted(kernel, self._run_on_gpu(kernel, grid, args, kwargs))
                self._note_tf32(kernel, self._uses_tf32[compiled.hash])
            else:
                self._skip(bind())
                compiled = LazyHandle(lambda: self._noted(kernel, handle()))
            if torch.cuda.is_current_stream_capturing():
                self._captured.add(kernel)
            self._count(kernel)
        return compiled

    def _emulate(self, launch: Specialisation, grid: Any) -> None:
        assert self._emulator is not None and self._fake_cuda is not None
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            if self._mode == "run":
                self._emulator.builder.used_tf32 = False
                with self._attempt(lambda: launch):
                    _run_emulated(self._emulator, launch, grid, self._fake_cuda.exposed.values())
                self._note_tf32(launch.kernel, self._emulator.builder.used_tf32)
            elif self._mode == "prepare":
                self._ahead.submit(launch)
            else:
                self._skip(launch)
        self._count(launch.kernel)

    def _count(self, kernel: Any, launches: int = 1) -> None:
        name = kernel.fn.__name__
        is_helions = name.startswith(_HELION) and self._own.defines(name.removeprefix(_HELION))
        own = is_helions or kernel.fn.__code__.co_filename in self._own.files
        self._log.is_generated |= is_helions
        self._log.count(name if own else f"{kernel.fn.__module__}.{name}", own, launches, self._config_count)

    def _noted(self, kernel: Any, compiled: Any) -> Any:
        """Return a compiled kernel, and remember it in case the candidate launches it by itself."""
        if compiled.hash not in self._uses_tf32:
            self._uses_tf32[compiled.hash] = multiplies_as_tf32(compiled)
        self._handles[compiled.name] = kernel, self._uses_tf32[compiled.hash]
        return compiled

    def _note_tf32(self, kernel: Any, tf32: bool) -> None:
        if tf32:
            self._log.tf32 = f"tl.dot in {kernel.fn.__name__}"

    def _skip(self, launch: Specialisation) -> None:
        if (error := self._errors.get(launch.key)) is not None:
            self._log.swallowed = error
            raise error
        if self._mode == "suppress":
            self._log.keep_arguments(x for _, x in tensor_arguments(launch.arguments))
            return
        if self._config is None:
            self._to_compile.append([])
        self._to_compile[-1].append((self._config or "", launch))

    @contextmanager
    def _attempt(self, bind: Callable[[], Specialisation]) -> Iterator[None]:
        """Make a launch for real, and remember how it fails."""
        try:
            with self._launching():
                yield
        except Exception as error:
            self._log.swallowed = error
            with suppress(Exception):
                self._errors[bind().key] = error
            raise

    @contextmanager
    def _launching(self) -> Iterator[None]:
        self.is_launching = True
        try:
            with self._work():
                yield
        finally:
            self.is_launching = False

    def _replay(self, graph: Any) -> None:
        self._log.graph_replays += 1
        for kernel in self._captured:
            self._count(kernel)
        if self._mode != "suppress":
            with self._launching():
                self._replay_for_real(graph)

    def _variants(self, kernel: Any) -> list[Any]:
        """Return the builds of a kernel to try, in order of preference."""
        if not self._call.unspecialised:
            return [kernel]
        if kernel not in self._unspecialised:
            self._unspecialised[kernel] = _unspecialise(kernel)
        return [variant for variant in (self._unspecialised[kernel], kernel) if variant is not None]

    def _run_on_gpu(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for variant in self._variants(kernel):
            self._ahead.claim(variant, args, kwargs)
            try:
                return self._run_for_real(variant, *args, grid=grid, warmup=False, **kwargs)
            except (CompilationError, *_UNFIT):
                if variant is kernel:
                    raise
                self._unspecialised[kernel] = None  # It relies on a 1 being a constant, or on an alignment.
        return None

    def _tune(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Launch the pinned config, or the next that fits, in place of a benchmark of them all."""
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
        first = self._call.config % len(configs) if self._call.config is not None else _cheapest(configs)
        if self._emulator is None and self._call.rehearse and isinstance(tuner.fn, JITFunction):
            for config in configs:
                if config is not configs[first]:
                    self._ahead.begin(tuner.fn, args, {**kwargs, **config.all_kwargs()})
        if self._emulator is None and self._call.autotune:
            with _disable_current_modes():  # Its benchmark's own buffers and streams are not the candidate's.
                return self._tune_for_real(tuner, *args, **kwargs)
        compiling = self._mode == "compile" or (self._mode == "prepare" and self._emulator is not None)
        if compiling:
            self._to_compile.append([])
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

        if self._call.rehearse and len(tuner.configs) > 1 and self._mode == "run":
            tuner.pre_hook(named)
            launch()
            tuner.post_hook(named, exception=None)
            tuner.pre_hook(named, reset_only=True)
        tuner.best_config = config
        return launch()


def _cheapest(configs: list[Any]) -> int:
    """Return the index of the config with the fewest elements a warp: it compiles fastest and has most tile edges."""

    def elements(at: int) -> float:
        sizes = (size for size in configs[at].kwargs.values() if type(size) is int and size >= 16)
        return float(math.prod(sizes) / (configs[at].num_warps or 4))

    return min(range(len(configs)), key=elements)


def _unspecialise(kernel: Any) -> Any:
    """Return a copy of the kernel, as if every argument were listed under `do_not_specialize`."""
    if any(param.do_not_specialize for param in kernel.params):
        return None  # The candidate has already chosen what to specialise on.
    names = [param.name for param in kernel.params if not param.is_constexpr]
    copy = type(kernel)(kernel.fn, do_not_specialize=names, debug=kernel.debug, noinline=kernel.noinline)
    copy.pre_run_hooks = kernel.pre_run_hooks
    return copy if copy.src == kernel.src else None


def _run_emulated(
    emulator: Emulator, launch: Specialisation, grid: Any, exposed: Iterable[torch.UntypedStorage]
) -> None:
    for name, tensor in tensor_arguments(launch.arguments):
        if on_host(tensor) and tensor.numel():
            raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
    try:
        emulator.launch(launch, grid, exposed)
    except TooSlow:
        raise
    except CannotRun:
        launch.compile()  # Raises if a GPU could not run it either.
        raise
