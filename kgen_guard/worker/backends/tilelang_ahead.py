"""Compiles in the background the TileLang kernels that later calls will need. Each new shape costs it seconds."""

import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from kgen_guard.toolchain.compilation import compile_pool

_MODULE = "tilelang.jit"


class CompilingAhead(BaseException):
    """Ends a preparing call at its first compilation, since it has no kernel to go on with."""


class TileLangAhead:
    """Wraps the function through which TileLang compiles. What it builds lands in TileLang's own cache."""

    def __init__(self) -> None:
        self.is_preparing = False
        self._pool = compile_pool()
        self._compile: Callable[..., Any] | None = None
        self._jobs: dict[str, Future[Any]] = {}

    def install(self) -> bool:
        """Hook TileLang if the candidate has imported it, and return whether it is hooked."""
        module: Any = sys.modules.get(_MODULE)
        if self._compile is None and hasattr(module, "cached"):
            self._compile, module.cached = module.cached, self._cached
        return self._compile is not None

    def _cached(self, *args: Any, **kwargs: Any) -> Any:
        assert self._compile is not None
        key = repr((args, kwargs))  # A kernel's repr is its whole program.
        if self.is_preparing:
            if key not in self._jobs:
                self._jobs[key] = self._pool.submit(self._compile, *args, **kwargs)
            raise CompilingAhead
        if (job := self._jobs.get(key)) is not None and not job.cancel():
            wait([job])
        return self._compile(*args, **kwargs)
