"""Compiles in the background what later calls will launch. On a GPU, compiling is most of a run's time."""

import sys
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from triton.runtime import driver

from kgen_guard.core.chips import Chip
from kgen_guard.toolchain.compilation import Specialisation, compile_pool

_SWITCH_SECONDS = 5e-4


class CompileAhead:
    """Compiles Triton launches into the disk cache, where the real launch finds them."""

    def __init__(self, chip: Chip, emulated: bool) -> None:
        self._chip, self._emulated, self._pool = chip, emulated, compile_pool()
        self._begun: set[str] = set()
        self._jobs: dict[str, Future[None]] = {}

    def begin(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Start compiling a launch. Its grid, which an autotuner still has among the keywords, plays no part."""
        kwargs = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        with suppress(Exception):  # The real launch will raise it again.
            self.submit(Specialisation.bind(kernel, self._chip, args, kwargs))

    def submit(self, launch: Specialisation) -> None:
        if (key := _key(launch)) not in self._begun:
            sys.setswitchinterval(_SWITCH_SECONDS)  # Or each torch call would wait 5 ms for the interpreter.
            self._begun.add(key)
            self._jobs[key] = self._pool.submit(self._build, launch.without_tensors())

    def claim(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Wait for the job of a launch that is about to be made, or cancel the job if it has not started."""
        with suppress(Exception):
            self._begun.add(key := _key(Specialisation.bind(kernel, self._chip, args, kwargs)))
            if (job := self._jobs.pop(key, None)) is not None and not job.cancel():
                wait([job])

    def finish(self) -> None:
        wait(self._jobs.values())

    def _build(self, launch: Specialisation) -> None:
        compiled = launch.compile()
        if not self._emulated:
            driver.active.launcher_cls(compiled.src, compiled.metadata)  # Some Triton releases build C code for it.


def _key(launch: Specialisation) -> str:
    """Return a key that, unlike `launch.key`, is equal for two imports of one file."""
    return repr((launch.kernel.cache_key, launch.types, launch.options))
