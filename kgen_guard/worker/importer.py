"""Imports a candidate, and gives the function or module instance that a call needs."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from kgen_guard.sandbox.protocol import Invocation, Load
from kgen_guard.toolchain.weights import named_weights


class ImportedCandidate:
    def __init__(self, load: Load) -> None:
        self._load = load
        self.source = Path(load.path).read_text(encoding="utf-8")
        self._instance: tuple[object, nn.Module] | None = None

    def load(self, register: bool = True) -> None:
        module = ModuleType("candidate")
        if register:
            sys.modules["candidate"] = module
        module.__file__ = self._load.path
        code = compile(self.source, self._load.path, "exec", dont_inherit=True)
        exec(self._load.preamble, vars(module))
        exec(code, vars(module))
        names = self._load.entry_names
        entry = next((getattr(module, name) for name in names if hasattr(module, name)), None)
        if not callable(entry):
            kind = "class" if self._load.entry_is_class else "function"
            raise LookupError(f"the file defines no {kind} {names[0]}")
        self._entry: Callable[..., Any] = entry

    def callable_for(self, call: Invocation) -> Callable[..., Any]:
        """Return what to call. A module is built as in KernelBench, and kept until its arguments or weights change."""
        if not self._load.entry_is_class:
            return self._entry
        key = (repr(call.init), call.init_seed, call.dtype, call.weights_version)
        if self._instance is None or self._instance[0] != key:
            self._instance = None
            torch.manual_seed(call.init_seed)
            init = [arg.clone() if isinstance(arg, Tensor) else arg for arg in call.init]
            self._instance = (key, self._entry(*init).to(device=torch.device("cuda"), dtype=call.dtype))
        return self._instance[1].train(call.training)

    def forget(self) -> None:
        self._instance = None

    def weights(self) -> dict[str, Tensor]:
        return named_weights(self._instance[1]) if self._instance else {}
