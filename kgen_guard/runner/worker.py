"""The process in which a candidate runs. It sees inputs, never expected values or a verdict."""

from __future__ import annotations

import gc
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import make_backend
from triton.runtime import driver
from triton.runtime.cache import triton_key

from kgen_guard.chips import CHIPS, DEFAULT_TARGET
from kgen_guard.compilation import gpu_target
from kgen_guard.emulator.fake_cuda import FakeCuda, pretend_to_have
from kgen_guard.emulator.launch import Emulator
from kgen_guard.runner import failures, outputs, protocol, resources, stopwatch, triton_cache
from kgen_guard.runner.arena import Arena
from kgen_guard.runner.buffers import Buffers
from kgen_guard.runner.candidate import Candidate
from kgen_guard.runner.extensions import Extensions
from kgen_guard.runner.launches import LaunchHooks
from kgen_guard.runner.protocol import NAN_POISON, Call, Failure, Incident, Load, Observation, TensorRef
from kgen_guard.runner.sandbox import gpu_nodes
from kgen_guard.runner.torch_watch import TorchWatch
from kgen_guard.weights import summarise

_KEPT_ELEMENTS = 2**24
_IDLE_GPU_BYTES = 2**30
_OTHER_COMPILERS = ("cupy", "cutlass", "numba.cuda", "pycuda", "tilelang")


def warm_up() -> None:
    """Do once, before any fork, what every worker would otherwise repeat."""
    triton_key()
    make_backend(gpu_target(CHIPS[DEFAULT_TARGET])).hash()
    if gpu_nodes():
        with suppress(Exception):
            driver.set_active(CudaDriver())  # Builds Triton's C helpers, which does not start CUDA.
    gc.freeze()


def serve(channel: socket.socket, arena_descriptor: int) -> None:
    arena = Arena(arena_descriptor)
    worker: Worker | None = None
    while True:
        request = arena.unpack(protocol.receive(channel))
        if isinstance(request, str):
            _stand_by(torch.device(request))
            continue
        try:
            worker = worker or Worker(request, arena)
            observation = worker.load() if isinstance(request, Load) else worker.call(request)
        except _CandidateFailed as failed:
            observation = Observation(failure=failed.failure)
        except Exception as error:
            kind = "out_of_memory" if "out of memory" in str(error) else "internal"
            observation = Observation.model_validate({"failure": {"kind": kind, "message": repr(error)[:500]}})
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _IDLE_GPU_BYTES:
            with suppress(RuntimeError):
                torch.cuda.empty_cache()
        protocol.send(channel, observation.model_dump_json().encode())


def _stand_by(device: torch.device) -> None:
    """Open the CUDA context, and load the kernels of torch that most candidates will need."""
    with suppress(Exception):  # Whatever is wrong with the device shows again when a candidate is loaded.
        torch.cuda.set_device(device)
        buffers = Buffers(device, NAN_POISON)
        x = buffers.place("x", torch.ones(64, 64))
        buffers.seal()
        torch.addmm(x, x, x)
        list(buffers.damage())


class _CandidateFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Worker:
    def __init__(self, load: Load, arena: Arena) -> None:
        self._load, self._arena = load, arena
        self._device, chip = torch.device(load.device), CHIPS[load.target]
        self._emulator = self._fake_cuda = None
        if self._device.type == "cpu":
            os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
            pretend_to_have(chip)
            self._emulator, self._fake_cuda = Emulator(chip, load.seed), FakeCuda()
        else:
            torch.cuda.set_device(self._device)
            torch.cuda.synchronize()
        scratch, cache = Path(load.path).parent, Path(load.cache) if load.cache else None
        os.chdir(scratch)
        triton_cache.read_also_from([cache] if cache else [])
        self._candidate = Candidate(load)
        self._hooks = LaunchHooks(load, self._emulator, self._fake_cuda)
        self._extensions = Extensions(scratch, cache, CHIPS[load.built_for], emulated=self._emulator is not None)
        if "cpp_extension" in self._candidate.source + load.preamble:
            self._extensions.install()
        self._earlier_outputs: list[Tensor] = []
        self._earlier_inputs: tuple[Buffers, dict[str, Any]] | None = None

    def load(self) -> Observation:
        with self._as_candidate(loading=True):
            self._candidate.load()
        if others := [name for name in _OTHER_COMPILERS if name in sys.modules]:
            message = f"kernels written with {others[0]} cannot be observed; only Triton and CUDA C++ can"
            return Observation(failure=Failure(kind="unsupported", message=message))
        return Observation()

    def call(self, call: Call) -> Observation:
        self._hooks.begin(call)
        self._extensions.begin(suppress=call.action in ("suppress", "compile"))
        if self._emulator is not None and self._fake_cuda is not None:
            self._emulator.language.deadline = time.monotonic() + call.seconds
            self._emulator.stray_accesses.clear()
            self._fake_cuda.exposed.clear()
        with self._as_candidate(), torch.no_grad():
            function = self._candidate.callable_for(call)
        if call.action == "describe":
            return Observation(weights=summarise(self._candidate.weights()))
        buffers, inputs = self._place(call)
        positional = [value for name, value in inputs.items() if name not in call.by_keyword]
        keywords = {name: value for name, value in inputs.items() if name in call.by_keyword}

        def invoke() -> Any:
            return function(*positional, **keywords)

        if call.action == "time":
            with self._as_candidate(), self._hooks.removed(), torch.no_grad():
                return Observation(milliseconds=stopwatch.measure(invoke, call.trials, self._device))
        if call.action == "compile":
            return self._compile(invoke)
        tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
        return (self._run if call.upstream is None else self._differentiate)(call, invoke, buffers, tensors)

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
                if isinstance(value, Tensor):
                    repeats = call.repeats if name in call.repeated else 1
                    inputs[name] = buffers.place(name, value, call.layouts.get(name, "contiguous"), repeats)
        for name, weight in self._candidate.weights().items():
            if name in call.weights and call.weights[name].numel() == weight.numel():
                values = call.weights[name].reshape(weight.shape).to(weight.dtype)
                if weight.is_contiguous():
                    weight.data = buffers.place(name, values)
                else:
                    weight.data.copy_(values)
        buffers.seal()
        small = sum(x.numel() for x in inputs.values() if isinstance(x, Tensor)) <= _KEPT_ELEMENTS
        self._earlier_inputs = (buffers, inputs) if small else None
        self._arena.used = 0
        return buffers, inputs

    def _watch(self, call: Call, buffers: Buffers) -> TorchWatch:
        guarded = None if call.poison is None else buffers
        return TorchWatch(guarded, call, emulated=self._emulator is not None)

    def _run(self, call: Call, invoke: Callable[[], Any], buffers: Buffers, tensors: dict[str, Tensor]) -> Observation:
        with self._as_candidate(), self._watch(call, buffers) as watch, torch.no_grad():
            results = outputs.flatten(invoke())
        if incident := outputs.malformed(results):
            return Observation(incidents=[incident])
        for name, count in self._extensions.launches().items():
            self._hooks.count(name, launches=count)
        incidents = [*outputs.misplaced(results, self._device, tensors, self._earlier_outputs), *buffers.damage()]
        for line, message in self._emulator.stray_accesses.items() if self._emulator else ():
            incidents.append(Incident(kind="out_of_bounds", message=message, line=line))
        self._earlier_outputs = [y for y in results if y is not None and y.numel() <= _KEPT_ELEMENTS]
        return Observation(
            outputs=[self._export(y, call) for y in results],
            incidents=incidents,
            launches=list(self._hooks.launches.values()),
            torch_ops=list(watch.ops.values()),
            tf32=self._hooks.tf32 or watch.tf32,
        )

    def _differentiate(
        self, call: Call, invoke: Callable[[], Any], buffers: Buffers, tensors: dict[str, Tensor]
    ) -> Observation:
        upstream = [None if dy is None else dy.to(self._device, copy=True) for dy in call.upstream or ()]
        leaves = {name: x.requires_grad_() for name, x in tensors.items() if x.is_floating_point()}
        leaves |= {name: x for name, x in self._candidate.weights().items() if x.requires_grad}
        with self._as_candidate(), self._watch(call, buffers) as watch, torch.enable_grad():
            try:
                results = outputs.flatten(invoke())
            except RuntimeError:
                # Code that is only meant for inference may do what autograd forbids, such as pass `out=`.
                return Observation()
            launched = bool(self._hooks.launches or self._extensions.launches())
            gradients = outputs.own_gradients(results, upstream, leaves, launched)
        return Observation(
            gradients=None if gradients is None else {name: self._export(dx, call) for name, dx in gradients.items()},
            tf32=self._hooks.tf32 or watch.tf32,
        )

    def _export(self, tensor: Tensor | None, call: Call) -> TensorRef | None:
        """Of a repeated batch only the last repeat is sent, since its offsets are the largest."""
        if tensor is None:
            return None
        if call.repeats > 1 and tensor.ndim and len(tensor) % call.repeats == 0:
            tensor = tensor[-(len(tensor) // call.repeats) :]
        if tensor.numel() > call.largest_output:
            return TensorRef(dtype=str(tensor.dtype), shape=list(tensor.shape), offset=None)
        return self._arena.put(tensor)

    def _compile(self, invoke: Callable[[], Any]) -> Observation:
        try:
            with self._as_candidate(), torch.no_grad():
                invoke()
        except _CandidateFailed:
            # No kernel ran, so host code that reads a kernel's result may well have raised.
            if not self._hooks.to_compile:
                raise
        self._hooks.finish_compiling()
        found = resources.of_launches(self._hooks.to_compile, self._explain)
        natives = (usage for library in self._extensions.libraries for usage in resources.of_binary(library))
        found += [usage.model_copy(update={"launch": -1 - number}) for number, usage in enumerate(natives)]
        return Observation(resources=found)

    def _explain(self, error: BaseException, loading: bool = False) -> Failure:
        return failures.describe(error, self._load.path, self._candidate.source, loading)

    @contextmanager
    def _as_candidate(self, loading: bool = False) -> Iterator[None]:
        """Whatever is raised inside, or by the device afterwards, is the candidate's doing."""
        pretence: AbstractContextManager[Any] = self._fake_cuda or nullcontext()
        failure = None
        try:
            with pretence:
                yield
        except BaseException as error:
            failure = self._explain(error, loading)
        failure = self._device_failure() or failure
        if failure is not None:
            raise _CandidateFailed(failure)

    def _device_failure(self) -> Failure | None:
        """A fault that leaves the CUDA context unusable, or a launch error that nobody checked for."""
        if self._emulator is not None:
            return None
        try:
            torch.cuda.synchronize(self._device)
        except RuntimeError as error:
            return self._explain(error).model_copy(update={"kind": "crash"})
        try:
            torch.zeros(1, device=self._device)
        except RuntimeError as error:
            return self._explain(error)
        return None
