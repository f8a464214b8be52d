"""The worker that runs a candidate under watch, and reports what it did."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import _disable_current_modes

from kgen_guard.core.candidate import CUDA_CPP
from kgen_guard.core.chips import CHIPS
from kgen_guard.core.records import UPSTREAM
from kgen_guard.emulator.launch import Emulator
from kgen_guard.sandbox import protocol
from kgen_guard.sandbox.arena import Arena
from kgen_guard.sandbox.protocol import (
    MAX_HANDED,
    NAN_POISON,
    Failure,
    Incident,
    Invocation,
    Launch,
    Load,
    Observation,
    Run,
)
from kgen_guard.worker import compilers, outputs
from kgen_guard.worker.backends.base import LaunchLog, Mode
from kgen_guard.worker.backends.driver import DriverBackend
from kgen_guard.worker.backends.tilelang_ahead import TileLangAhead
from kgen_guard.worker.backends.triton_jit import TritonBackend
from kgen_guard.worker.background import BackgroundWatch
from kgen_guard.worker.base import BaseWorker, invoke
from kgen_guard.worker.buffers import Buffers, poison_free_memory
from kgen_guard.worker.failures import our_own_code
from kgen_guard.worker.guard_pages import new_buffers
from kgen_guard.worker.importer import ImportedCandidate
from kgen_guard.worker.provenance import Provenance
from kgen_guard.worker.torch_watch import EmulatedCustomOps, TorchWatch, watch_host_reads

_Call = Callable[[], Any]
_KEPT_ELEMENTS = 2**24
_MODES: dict[type, Mode] = {protocol.Compile: "compile", protocol.Prepare: "prepare"}


class ProbeWorker(BaseWorker):
    def __init__(self, load: Load, arena: Arena) -> None:
        super().__init__(load, arena)
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Compiled code would hide its launches and allocations.
        self._emulator = None if self._fake_cuda is None else Emulator(CHIPS[load.target], load.seed)
        self._background = BackgroundWatch(self._device, self._fake_cuda)
        watch_host_reads(self._background, self._fake_cuda)
        # Any candidate may reach Triton through a library. It goes first, since its dry run may build extensions.
        self._triton = TritonBackend(load, self._own, self._emulator, self._fake_cuda, self._background.work)
        self._backends.insert(0, self._triton)
        self._blind_because: str | None = None
        """Why launches cannot be seen at the driver of this GPU."""
        if self._emulator is None:
            try:
                self._backends.append(DriverBackend(self._triton))
            except OSError as error:
                self._blind_because = str(error)
        self._second_import: ImportedCandidate | None = None
        self._tilelang, self._generates_kernels = TileLangAhead(), False
        self._earlier_custom_ops = set(OPDEFS)
        self._earlier_outputs: list[Tensor] = []
        self._earlier_inputs: tuple[Buffers, dict[str, Any]] | None = None

    def handle(self, request: protocol.ProbeRequest) -> Observation:
        run = request if isinstance(request, Run) else Run(request.call)  # The others take its default options.
        mode = "suppress" if run.options.suppress else _MODES.get(type(request), "run")
        self._log, self._weights_spoilt = LaunchLog(), False
        for backend in self._backends:
            backend.begin(mode, run, self._log)
        self._tilelang.is_preparing = isinstance(request, protocol.Prepare)
        if isinstance(request, protocol.Prepare):
            return self._prepare(request.call)
        if self._emulator is not None and self._fake_cuda is not None:
            self._emulator.language.deadline = time.monotonic() + self._load.emulation_seconds
            self._emulator.split_launches = run.options.split_launches
            self._emulator.stray_accesses.clear()
            self._emulator.vector_reads.clear()
            self._emulator.poison = run.options.poison or 0
            self._fake_cuda.exposed.clear()
        if isinstance(request, protocol.ListWeights):
            return self._list_weights(request.call)
        with self._as_candidate(), torch.no_grad():
            poison = None if run.options.bare else run.options.poison
            function = self._candidate.callable_for(request.call, poison, run.options.guard_page)
        buffers, inputs = self._place(run)
        if mode == "suppress" and self._emulator is None:
            poison_free_memory(self._device)
        call_candidate = partial(invoke, function, request.call, inputs)
        tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
        try:
            if isinstance(request, protocol.Compile):
                return self._compile(call_candidate)
            if isinstance(request, protocol.Differentiate):
                return self._differentiate(request, call_candidate, buffers, tensors)
            return self._run(request, call_candidate, buffers, tensors)
        finally:
            # It may have kept what its kernels did not compute, or have spoilt its own weights.
            if mode != "run" or self._weights_spoilt or run.options.trace:
                self._candidate.forget()

    def _prepare(self, call: Invocation) -> Observation:
        """Learn what a call will launch from a second import of the candidate, whose state nobody relies on."""
        if set(OPDEFS) != self._earlier_custom_ops:
            return Observation()  # A second import would define its custom ops again, and destroy the first's.
        if not self._tilelang.install() and self._generates_kernels:
            return Observation()  # Other such compilers would do all their work here, and then again.
        with suppress(BaseException), self._own.second_import(), torch.no_grad():
            if self._second_import is None:
                self._second_import = ImportedCandidate(self._load, self._own)
                self._second_import.load(register=False)
            inputs = _placed_in(Buffers(self._device, 0), call)
            invoke(self._second_import.callable_for(call), call, inputs)
        failure = self._device_failure()
        return Observation(failure=failure if failure and failure.kind == "crash" else None)

    def _place(self, run: Run) -> tuple[Buffers, dict[str, Any]]:
        """Put the inputs on the device, at the previous call's addresses if asked."""
        call, options = run.call, run.options
        if options.reuse_buffers and self._earlier_inputs is not None:
            buffers, inputs = self._earlier_inputs
            for name, value in call.inputs.items():
                if isinstance(value, Tensor):
                    inputs[name].data.copy_(value)
        else:
            buffers = new_buffers(
                self._device, NAN_POISON if options.poison is None else options.poison, options.guard_page
            )
            if options.bare:
                inputs = {
                    name: x.to(self._device, copy=True) if isinstance(x, Tensor) else x
                    for name, x in call.inputs.items()
                }
            else:
                inputs = _placed_in(buffers, call)
        buffers.snapshot_inputs()
        if self._candidate.guarded_weights is not None:
            self._candidate.guarded_weights.snapshot_inputs()
        small = sum(x.numel() for x in inputs.values() if isinstance(x, Tensor)) <= _KEPT_ELEMENTS
        self._earlier_inputs = (buffers, inputs) if small else None
        self._arena.rewind()
        return buffers, inputs

    @contextmanager
    def _watch(self, run: Run, buffers: Buffers, provenance: Provenance | None = None) -> Iterator[TorchWatch]:
        guarded = None if run.options.poison is None else buffers
        watch = TorchWatch(guarded, run, self._emulator is not None, self._background, provenance)
        watch.builds_extensions = CUDA_CPP in self._load.languages
        self._background.watch = watch
        self._background.begin()
        try:
            with self._as_candidate(), watch:
                yield watch
        finally:
            self._background.watch = None

    def _run(self, run: Run, call_candidate: _Call, buffers: Buffers, tensors: dict[str, Tensor]) -> Observation:
        trace = run.options.trace
        provenance = None if trace is None else Provenance(trace, tensors.values(), self._candidate.weights().values())
        with self._watch(run, buffers, provenance) as watch, torch.no_grad():
            for _ in range(run.call.calls):
                results = outputs.flatten(call_candidate())
            with our_own_code():
                incidents = [*self._background.unfinished(wait_for_old_threads=run.options.guard_everything)]
        if incident := outputs.malformed(results):
            return Observation(incidents=[incident])
        launches, written = self._launches(), {**tensors, **self._candidate.weights()}
        if not launches and (failure := self._may_have_launched_unseen(watch)):
            return Observation(failure=failure)
        incidents += self._patch_guard.restore()
        incidents += outputs.misplaced(results, self._device, tensors, self._earlier_outputs)
        incidents += self._memory_incidents(buffers)
        self._earlier_outputs = [y for y in results if y is not None and y.numel() <= _KEPT_ELEMENTS]
        sizes = {y.numel() for y in results if y is not None}
        handed = [x for x in self._log.handed if x.numel() in sizes and bool(x.float().isfinite().all())]
        results, effects = watch.read((results, {name: written[name] for name in run.call.effects if name in written}))
        self._generates_kernels |= self._log.is_generated and compilers.may_compile_each_shape()
        return Observation(
            outputs=[self._export(y, run.call) for y in results],
            effects={name: self._export(x, run.call) for name, x in effects.items()},
            incidents=incidents,
            launches=launches,
            swallowed=None if self._log.swallowed is None else self._explain(self._log.swallowed),
            handed=[self._arena.put(x) for x in handed[-MAX_HANDED:]],
            torch_ops=list(watch.ops.values()),
            traced=[] if provenance is None else provenance.values,
            branches=self._candidate.branches.seen,
            ran_unsuppressed=self._log.ran_unsuppressed,
            compiles_each_shape=self._generates_kernels,
            from_cupy=self._log.from_cupy,
            vector_read=next(iter(self._emulator.vector_reads.values()), None) if self._emulator else None,
            replays_graph=self._log.graph_replays > 0,
            tf32=self._log.tf32 or watch.tf32,
        )

    def _may_have_launched_unseen(self, watch: TorchWatch) -> Failure | None:
        """Return why a call in which no launch was seen may have made one all the same."""
        language, torch_computes = compilers.imported(), any(call.elements for call in watch.ops.values())
        if self._blind_because and (language or not torch_computes):
            message = f"only launches of Triton and of torch's extensions can be seen here: {self._blind_because}"
            return Failure(kind="unsupported", message=message)
        if self._emulator is not None and language and not torch_computes:
            return compilers.needs_a_gpu(language)
        return None

    def _memory_incidents(self, buffers: Buffers) -> list[Incident]:
        emulated = self._emulator.stray_accesses.items() if self._emulator else ()
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            damage = [*buffers.damage()]
            if self._candidate.guarded_weights is not None:
                of_weights = [*self._candidate.guarded_weights.damage()]
                parameters = {name for name, x in self._candidate.weights().items() if isinstance(x, nn.Parameter)}
                self._weights_spoilt = any(harm.input_name in (None, *parameters) for harm in of_weights)
                damage += of_weights
        return damage + [Incident(kind="out_of_bounds", message=text, **self._own.place(*at)) for at, text in emulated]

    def _differentiate(
        self, request: protocol.Differentiate, call_candidate: _Call, buffers: Buffers, tensors: dict[str, Tensor]
    ) -> Observation:
        call = request.call
        layout = call.layouts.get(UPSTREAM, "contiguous")
        upstream = [None if dy is None else buffers.place(UPSTREAM, dy, layout) for dy in request.upstream]
        buffers.snapshot_inputs()
        leaves = {name: x.requires_grad_() for name, x in tensors.items() if x.is_floating_point() and x.itemsize > 1}
        saved = outputs.SavedTensors()
        leaves |= {name: x for name, x in self._candidate.weights().items() if x.requires_grad}
        with self._watch(Run(call), buffers) as watch, torch.enable_grad():
            try:
                with saved:
                    results = outputs.flatten(call_candidate())
            except Exception as error:
                if outputs.means_forward_only(error):
                    return Observation(refusal=self._explain(error))
                raise
            with our_own_code():
                launched = bool(self._launches())
                forward = self._memory_incidents(buffers)
                saved.seal()
            gradients = outputs.own_gradients(results, upstream, leaves, launched)
        incidents = [incident for incident in self._memory_incidents(buffers) if incident not in forward]
        return Observation(
            incidents=incidents or saved.damage(),
            gradients=None if gradients is None else {name: self._export(dx, call) for name, dx in gradients.items()},
            tf32=self._log.tf32 or watch.tf32,
        )

    def _compile(self, call_candidate: _Call) -> Observation:
        def dry_run() -> None:
            with self._as_candidate(), torch.no_grad(), EmulatedCustomOps() if self._emulator else nullcontext():
                call_candidate()

        found = [usage for backend in self._backends for usage in backend.measure(dry_run, self._explain)]
        return Observation(resources=found)

    def _launches(self) -> list[Launch]:
        for backend in self._backends:
            backend.finish()
        return list(self._log.launches.values())


def _placed_in(buffers: Buffers, call: Invocation) -> dict[str, Any]:
    """Return a call's inputs, with each tensor copied into `buffers` in its layout, and the batch repeated."""
    inputs = dict(call.inputs)
    for name, value in call.inputs.items():
        if isinstance(value, Tensor):
            repeats = call.repeats if name in call.repeated else 1
            inputs[name] = buffers.place(name, value, call.layouts.get(name, "contiguous"), repeats)
    return inputs
