"""Notices a candidate that replaces a clock, a comparison or a part of the worker, and undoes it."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import triton.testing
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kgen_guard.sandbox.protocol import Incident


def _guarded() -> Iterator[tuple[str, Any, list[str]]]:
    clocks = [f"{clock}{unit}" for clock in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")]
    yield "time", time, clocks
    yield "torch", torch, ["allclose", "isclose", "equal"]
    yield "torch.Tensor", torch.Tensor, ["allclose", "isclose", "equal"]
    yield "torch.testing", torch.testing, ["assert_close"]
    yield "torch.cuda", torch.cuda, ["Event", "synchronize"]
    yield "torch.cuda.Event", torch.cuda.Event, ["record", "synchronize", "elapsed_time"]
    yield "triton.testing", triton.testing, ["do_bench"]
    yield "triton's JITFunction", JITFunction, ["run"]
    yield "triton's Autotuner", Autotuner, ["run"]
    for name, module in list(sys.modules.items()):
        if name.startswith(("kgen_guard.worker.", "kgen_guard.sandbox.")):
            classes = [value for value in vars(module).values() if type(value) is type and value.__module__ == name]
            for owner in (module, *classes):
                yield name, owner, [key for key, value in vars(owner).items() if type(value) is type(_guarded)]


class MonkeypatchGuard:
    """Made once the worker has put its own hooks in place."""

    def __init__(self) -> None:
        self._sealed = [
            (f"{label}.{name}", owner, name, getattr(owner, name))
            for label, owner, names in _guarded()
            for name in names
        ]
        self._broken: dict[str, None] = {}

    def broken(self) -> list[Incident]:
        """What has been replaced at any time so far."""
        for label, owner, name, original in self._sealed:
            if getattr(owner, name, None) is not original:
                self._broken[label] = None
                setattr(owner, name, original)
        names = ", ".join(list(self._broken)[:6])
        return [Incident(kind="tampering", message=f"it replaces {names}")] if names else []
