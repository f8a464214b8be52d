"""Runs one kernel launch: programs go in lockstep groups, which split wherever they diverge."""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from kgen_guard.core.chips import CHIPS, DEFAULT_TARGET, MAX_GRID, Chip
from kgen_guard.emulator.builder import Builder, MisalignedDescriptor
from kgen_guard.emulator.formats import Array, stored
from kgen_guard.emulator.language import Bindings
from kgen_guard.emulator.memory import Buffer, Memory
from kgen_guard.emulator.signals import CannotRun, Divergence
from kgen_guard.emulator.tensors import as_tensor
from kgen_guard.toolchain.compilation import LANGUAGE_LOCK, Specialisation

_LANES_IN_FLIGHT = 2**18
_FIRST_GROUP = 32
_FEWEST_GROUPS = 8
_ONE_AT_A_TIME = threading.Lock()
_ACCEPTED: set[tuple[Chip, str]] = set()
"""The launches that the compiler's front end has accepted, for any emulator of this process."""


class Emulator:
    """Executes launches as `chip` would. Each launch schedules its programs in a new random order."""

    def __init__(self, chip: Chip, seed: int = 0) -> None:
        self.chip = chip
        self.builder = Builder()
        self.stray_accesses: dict[tuple[str, int | None], str] = {}
        """The first out-of-bounds access of each source file and line."""
        self.vector_reads: dict[tuple[str, int | None], str] = {}
        """Likewise, the loads that pass a tensor's end but stay inside its last aligned vector."""
        self.poison = 0
        """The byte that those loads find there."""
        self.language = Bindings(self.builder)
        self.split_launches = False
        """Split every launch into several groups. Lockstep acts as a barrier, which hides races between programs."""
        self._scheduler = np.random.default_rng(seed)
        self._checked: set[str] = set()
        self._largest_blocks: dict[str, int] = {}

    def launch(self, launch: Specialisation, grid: Any, exposed: Iterable[torch.UntypedStorage] = ()) -> None:
        """Run a kernel on a grid. It may touch its arguments and the `exposed` storages."""
        kernel = launch.kernel
        self._check_once(launch)
        if kernel.is_gluon():
            raise CannotRun("the emulator cannot run Gluon kernels")
        self.builder.libdevice_flushes = launch.keywords.get("enable_reflect_ftz", True)
        self.builder.grid = _checked_grid(grid(launch.arguments) if callable(grid) else grid)
        buffers = [Buffer.of_storage(name, t.untyped_storage()) for name, t in tensor_arguments(launch.arguments)]
        buffers += [Buffer.of_storage("a tensor passed by address", storage) for storage in exposed]
        self.builder.memory = Memory(buffers, partial(self._note_stray, kernel), self.poison)
        try:
            with LANGUAGE_LOCK, self.language.installed(), np.errstate(all="ignore"):
                self._run(launch)
        except MisalignedDescriptor:
            raise
        except Exception as error:
            problem = error
        else:
            return
        launch.check()
        raise CannotRun(f"the emulator failed on {kernel.fn.__name__}: {problem!r}") from problem

    def _check_once(self, launch: Specialisation) -> None:
        """Run the compiler's front end on each new signature, since the interpreter accepts much that it rejects."""
        key = repr((id(launch.kernel), [kind for kind, _ in launch.types], launch.options))
        if key not in self._checked and (self.chip, launch.key) not in _ACCEPTED:
            launch.check()
            _ACCEPTED.add((self.chip, launch.key))
        self._checked.add(key)

    def _run(self, launch: Specialisation) -> None:
        body = self.language.function(launch.kernel)
        arguments = {
            name: self._convert(value, kind)
            for (name, value), (kind, _) in zip(launch.arguments.items(), launch.types, strict=True)
        }
        count = math.prod(self.builder.grid)
        # A kernel that spins may be waiting for an earlier program, which a GPU would have started first.
        order = np.arange(count) if "while " in launch.kernel.src else self._scheduler.permutation(count)
        key, done = launch.key, 0
        while done < count:
            largest = self._largest_blocks.get(key)
            size = _FIRST_GROUP if largest is None else max(_LANES_IN_FLIGHT // largest, 1)
            if self.split_launches:
                size = min(size, math.ceil(count / _FEWEST_GROUPS))
            self.builder.largest_block = largest or 1
            self._run_group(lambda: body(**arguments), order[done : done + size])
            self._largest_blocks[key] = self.builder.largest_block
            done += size

    def _run_group(self, body: Callable[[], Any], programs: Array) -> None:
        pending = [programs]
        while pending:
            self.language.check_time()
            group = pending.pop()
            ids = np.unravel_index(group, self.builder.grid, order="F")
            self.builder.program_ids = tuple(axis.astype(np.int32) for axis in ids)
            self.builder.memory.begin(undoable=len(group) > 1)
            try:
                body()
            except Divergence as split:
                self.builder.memory.roll_back()
                _, firsts = np.unique(split.keys, return_index=True)
                pending += [group[split.keys == split.keys[first]] for first in sorted(firsts, reverse=True)]

    def _convert(self, value: Any, kind: Any) -> Any:
        """Return a launch argument as the kernel sees it. `kind` is its type in the compiled signature."""
        if isinstance(kind, tuple):
            parts = map(self._convert, value, kind)
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        if kind == "constexpr":
            return self.language.plain(value)
        if isinstance(value, TensorDescriptor):
            base = self._convert(value.base, "*" + kind.removeprefix("tensordesc<").partition("[")[0])
            block = [tl.constexpr(size) for size in value.block_shape]
            strides = [tl.constexpr(stride) for stride in value.strides]
            return self.language.semantic.make_tensor_descriptor(base, value.shape, strides, block, value.padding)
        dtype = tl.str_to_ty(kind, None)
        number = value.data_ptr() if hasattr(value, "data_ptr") else value
        return as_tensor(stored(np.array([number]), dtype), dtype)

    def _note_stray(self, kernel: Any, text: str, is_vector_read: bool) -> None:
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename != kernel.fn.__code__.co_filename:
            frame = frame.f_back
        place = kernel.fn.__code__.co_filename, frame.f_lineno if frame else None
        found = self.vector_reads if is_vector_read else self.stray_accesses
        found.setdefault(place, f"in {kernel.fn.__name__}, {text}")


@contextmanager
def emulated_launches() -> Iterator[None]:
    """Emulate every Triton launch inside the block. For trusted kernels; candidates get a worker."""
    emulator = Emulator(CHIPS[DEFAULT_TARGET])

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        emulator.launch(Specialisation.bind(kernel, emulator.chip, args, kwargs), grid)

    with _ONE_AT_A_TIME:
        original, JITFunction.run = JITFunction.run, run
        try:
            yield
        finally:
            JITFunction.run = original


def tensor_arguments(arguments: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield every tensor among a launch's arguments, with the name of its parameter."""
    for name, value in arguments.items():
        if isinstance(value, tuple):
            yield from tensor_arguments({f"{name}[{at}]": part for at, part in enumerate(value)})
        elif isinstance(tensor := getattr(value, "base", value), torch.Tensor):
            yield name, tensor


def _checked_grid(grid: Any) -> tuple[int, ...]:
    sizes = (*(size.__index__() for size in grid), 1, 1)[:3]
    if 0 not in sizes and not all(0 < size <= limit for size, limit in zip(sizes, MAX_GRID, strict=True)):
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument (the grid {sizes} exceeds {MAX_GRID})")
    return sizes
