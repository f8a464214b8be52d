"""Runs Triton's real compiler for a named chip. Needs no GPU."""

from __future__ import annotations

import ast
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

from kgen_guard.core.chips import Chip
from kgen_guard.core.parsing import one_at_a_time

COMPILER_THREADS = "kgen-guard-compiler"
LANGUAGE_LOCK = threading.RLock()
"""Held while the emulator has changed `triton.language`, and while the compiler's front end uses it."""
_TF32_DOT = re.compile(r"tt\.dot .*inputPrecision = tf32\b[^:]*: tensor<[\dx]+xf32>")


def multiplies_as_tf32(compiled: Any) -> bool:
    return bool(_TF32_DOT.search(compiled.asm.get("ttir", "")))


def compile_pool() -> ThreadPoolExecutor:
    """Return threads to compile on. They run in parallel, since most of a compilation releases the GIL."""
    _parse_one_at_a_time()
    return ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0))), COMPILER_THREADS)


@cache
def _parse_one_at_a_time() -> None:
    """Put the lock round `ast.parse` itself, which Triton calls on the thread that compiles."""
    ast.parse = one_at_a_time(ast.parse)  # noqa: TID251


def gpu_target(chip: Chip) -> Any:
    return GPUTarget("cuda", chip.capability, 32)


@cache
def _backend(chip: Chip) -> Any:
    return make_backend(gpu_target(chip))


@cache
def _binder(kernel: Any, chip: Chip) -> Any:
    return create_function_from_signature(kernel.signature, kernel.params, _backend(chip))


def _holds_memory(argument: Any) -> bool:
    """Return whether a kernel argument is a tensor or a tensor descriptor."""
    return hasattr(argument, "data_ptr") or hasattr(getattr(argument, "base", None), "data_ptr")


@dataclass
class Specialisation:
    """One launch's arguments, bound to a kernel and typed exactly as they would be on `chip`."""

    kernel: Any
    chip: Chip
    arguments: dict[str, Any]
    types: list[tuple[Any, Any]]
    keywords: dict[str, Any]
    options: dict[str, Any]

    @classmethod
    def bind(cls, kernel: Any, chip: Chip, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Specialisation:
        keywords = {
            **kwargs,
            "debug": kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug,
            "instrumentation_mode": triton.knobs.compilation.instrumentation_mode,
        }
        arguments, types, options = _binder(kernel, chip)(*args, **keywords)
        return cls(kernel, chip, arguments, list(types), keywords, options)

    @property
    def key(self) -> str:
        """A string that is equal for launches that share compiled code."""
        return repr((id(self.kernel), self.types, self.options))

    def without_tensors(self) -> Specialisation:
        """Return a copy without the tensors. Compiling needs only types, and a queued job should not hold memory."""

        def stripped(values: dict[str, Any]) -> dict[str, Any]:
            return {name: None if _holds_memory(value) else value for name, value in values.items()}

        return replace(self, arguments=stripped(self.arguments), keywords=stripped(self.keywords))

    def _source(self) -> tuple[Any, Any]:
        options, signature, constants, attributes = self.kernel._pack_args(
            _backend(self.chip), self.keywords, self.arguments, self.types, self.options
        )
        source_type = GluonASTSource if self.kernel.is_gluon() else ASTSource
        return source_type(self.kernel, signature, constants, attributes), options

    def check(self) -> None:
        """Run the compiler's front end alone, which is quick and raises every error of the language."""
        source, options = self._source()
        backend, context = _backend(self.chip), ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        source.make_ir(gpu_target(self.chip), options, functions, backend.get_module_map(), context)

    def compile(self) -> Any:
        """Compile to a cubin."""
        source, options = self._source()
        make_ir = source.make_ir

        def locked_make_ir(*args: Any) -> Any:
            with LANGUAGE_LOCK:
                return make_ir(*args)

        source.make_ir = locked_make_ir
        return triton.compile(source, target=gpu_target(self.chip), options=options.__dict__)
