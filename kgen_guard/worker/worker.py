"""The worker that runs a candidate under watch, and reports what it did."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from kgen_guard.core.chips import CHIPS
from kgen_guard.core.records import UPSTREAM
from kgen_guard.emulator.launch import Emulator
from kgen_guard.sandbox.arena import Arena
from kgen_guard.sandbox.protocol import MAX_HANDED, NAN_POISON, Call, Incident, Load, Observation, Resources
from kgen_guard.toolchain.weights import summarise
from kgen_guard.worker import host, outputs, resources
from kgen_guard.worker.backends.triton_jit import LaunchHooks
from kgen_guard.worker.background import BackgroundWatch
from kgen_guard.worker.buffers import Buffers
from kgen_guard.worker.host import CandidateFailed
from kgen_guard.worker.importer import Candidate
from kgen_guard.worker.torch_watch import TorchWatch

_KEPT_ELEMENTS = 2**24
_MOST_FALLBACKS = 6


class Worker(host.Host):
    def __init__(self, load: Load, arena: Arena) -> None:
        super().__init__(load, arena)
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Compiled code would hide its launches and allocations.
        self._emulator = None if self._fake_cuda is None else Emulator(CHIPS[load.target], load.seed)
        self._background = BackgroundWatch(self._device, self._fake_cuda)
        self._hooks = LaunchHooks(load, self._emulator, self._fake_cuda, self._background)
        self._extensions.on_suppressed_call = self._hooks.hand_over
        self._understudy: Candidate | None = None
        self._earlier_outputs: list[Tensor] = []
        self._earlier_inputs: tuple[Buffers, dict[str, Any]] | None = None

    def call(self, call: Call) -> Observation:
        self._hooks.begin(call)
        if call.action == "prepare":
            return self._prepare(call)
        self._extensions.begin(suppress=call.action in ("suppress", "compile"))
        if self._emulator is not None and self._fake_cuda is not None:
            self._emulator.language.deadline = time.monotonic() + call.seconds
            self._emulator.split_launches = call.take_turns
            self._emulator.stray_accesses.clear()
            self._fake_cuda.exposed.clear()
        with self._as_candidate(), torch.no_grad():
            function = self._candidate.callable_for(call)
        if call.action == "describe":
            return Observation(weights=summarise(self._candidate.weights()))
        buffers, inputs = self._place(call)
        invoke = partial(host.invoke, function, call, inputs)
        tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
        try:
            if call.action == "compile":
                return self._compile(invoke)
            return (self._run if call.upstream is None else self._differentiate)(call, invoke, buffers, tensors)
        finally:
            if call.action != "run":
                self._candidate.forget()  # It may have kept what its kernels did not compute.

    def _prepare(self, call: Call) -> Observation:
        """Learn what a call will launch from a second import of the candidate, whose state nobody relies on."""
        with suppress(BaseException), torch.no_grad():
            if self._understudy is None:
                self._understudy = Candidate(self._load)
                self._understudy.load(register=False)
            buffers, inputs = Buffers(self._device, 0), dict(call.inputs)
            for name, value in call.inputs.items():
                if isinstance(value, Tensor):
                    inputs[name] = buffers.place(name, value, call.layouts.get(name, "contiguous"))
            host.invoke(self._understudy.callable_for(call), call, inputs)
        failure = self._device_failure()
        return Observation(failure=failure if failure and failure.kind == "crash" else None)

    def _place(self, call: Call) -> tuple[Buffers, dict[str, Any]]:
        """Put the inputs and weights on the device, at the previous call's addresses if asked."""
        if call.reuse_buffers and self._earlier_inputs is not None:
            buffers, inputs = self._earlier_inputs
            for name, value in call.inputs.items():
                if isinstance(value, Tensor):
                    inputs[name].data.copy_(value)
        else:
            buffers = Buffers(self._device, NAN_POISON if call.poison is None else call.poison)
            inputs = dict(call.inputs)
            for name, value in call.inputs.items():
                if isinstance(value, Tensor) and call.bare:
                    inputs[name] = value.to(self._device, copy=True)
                elif isinstance(value, Tensor):
                    repeats = call.repeats if name in call.repeated else 1
                    inputs[name] = buffers.place(name, value, call.layouts.get(name, "contiguous"), repeats)
        for name, weight in self._candidate.weights().items():
            if name in call.weights and call.weights[name].numel() == weight.numel():
                values = call.weights[name].reshape(weight.shape).to(weight.dtype)
                if weight.is_contiguous() and not call.bare:
                    weight.data = buffers.place(name, values)
                else:
                    weight.data.copy_(values)
        buffers.seal()
        small = sum(x.numel() for x in inputs.values() if isinstance(x, Tensor)) <= _KEPT_ELEMENTS
        self._earlier_inputs = (buffers, inputs) if small else None
        self._arena.used = 0
        return buffers, inputs

    @contextmanager
    def _watch(self, call: Call, buffers: Buffers) -> Iterator[TorchWatch]:
        guarded = None if call.poison is None else buffers
        watch = self._background.watch = TorchWatch(guarded, call, self._emulator is not None, self._background)
        self._background.begin()
        try:
            with self._as_candidate(), watch:
                yield watch
        finally:
            self._background.watch = None

    def _run(self, call: Call, invoke: Callable[[], Any], buffers: Buffers, tensors: dict[str, Tensor]) -> Observation:
        with self._watch(call, buffers) as watch, torch.no_grad():
            results = outputs.flatten(invoke())
            incidents = [*self._background.unfinished(wait_for_old_threads=call.guard_everything)]
        if incident := outputs.malformed(results):
            return Observation(incidents=[incident])
        for name, count in self._extensions.launches().items():
            self._hooks.count(name, launches=count)
        incidents += self._patch_guard.restore()
        incidents += [*outputs.misplaced(results, self._device, tensors, self._earlier_outputs), *self._strays(buffers)]
        self._earlier_outputs = [y for y in results if y is not None and y.numel() <= _KEPT_ELEMENTS]
        sizes = {y.numel() for y in results if y is not None}
        handed = [x for x in self._hooks.handed if x.numel() in sizes and bool(x.isfinite().all())]
        return Observation(
            outputs=[self._export(y, call) for y in results],
            incidents=incidents,
            launches=list(self._hooks.launches.values()),
            swallowed=None if self._hooks.swallowed is None else self._explain(self._hooks.swallowed),
            handed=[self._arena.put(x) for x in handed[-MAX_HANDED:]],
            torch_ops=list(watch.ops.values()),
            tf32=self._hooks.tf32 or watch.tf32,
        )

    def _strays(self, buffers: Buffers) -> list[Incident]:
        emulated = self._emulator.stray_accesses.items() if self._emulator else ()
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            damage = [*buffers.damage()]
        return damage + [Incident(kind="out_of_bounds", message=message, line=line) for line, message in emulated]

    def _differentiate(
        self, call: Call, invoke: Callable[[], Any], buffers: Buffers, tensors: dict[str, Tensor]
    ) -> Observation:
        layout = call.layouts.get(UPSTREAM, "contiguous")
        upstream = [None if dy is None else buffers.place(f"the {UPSTREAM}", dy, layout) for dy in call.upstream or ()]
        leaves = {name: x.requires_grad_() for name, x in tensors.items() if x.is_floating_point()}
        leaves |= {name: x for name, x in self._candidate.weights().items() if x.requires_grad}
        with self._watch(call, buffers) as watch, torch.enable_grad():
            try:
                results = outputs.flatten(invoke())
            except RuntimeError:
                # Code that is only meant for inference may do what autograd forbids, such as pass `out=`.
                return Observation()
            launched = bool(self._hooks.launches or self._extensions.launches())
            forward = self._strays(buffers)
            gradients = outputs.own_gradients(results, upstream, leaves, launched)
        return Observation(
            incidents=[incident for incident in self._strays(buffers) if incident not in forward],
            gradients=None if gradients is None else {name: self._export(dx, call) for name, dx in gradients.items()},
            tf32=self._hooks.tf32 or watch.tf32,
        )

    def _compile(self, invoke: Callable[[], Any]) -> Observation:
        """A launch that fits nowhere is made to raise in another try, since the candidate may have a way round it."""
        found: list[Resources] = []
        chip = CHIPS[self._load.target]
        for _ in range(_MOST_FALLBACKS):
            self._hooks.to_compile, self._hooks.swallowed = [], None
            try:
                with self._as_candidate(), torch.no_grad():
                    invoke()
            except CandidateFailed:
                if self._hooks.swallowed is not None:
                    break
                # No kernel ran, so host code that reads a kernel's result may well have raised.
                if not self._hooks.to_compile:
                    raise
            self._hooks.ahead.finish()
            latest, errors = resources.of_launches(self._hooks.to_compile, chip, self._explain)
            avoided = [usage for usage in found if usage.misfit(chip)]
            found = [usage.model_copy(update={"launch": None}) for usage in avoided] + latest
            if not errors:
                break
            self._hooks.errors |= errors
        natives = (usage for library in self._extensions.libraries for usage in resources.of_binary(library))
        found += [usage.model_copy(update={"launch": -1 - number}) for number, usage in enumerate(natives)]
        return Observation(resources=found)
