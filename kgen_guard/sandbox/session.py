"""The verifier's side of one candidate's worker. Everything that the worker says is treated as hostile."""

from __future__ import annotations

import math
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import torch
from torch import Tensor

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import Kind
from kgen_guard.core.text import one_line
from kgen_guard.sandbox import arena, cache, fork_server, limits, machine, protocol, sanitizer
from kgen_guard.sandbox.gpu_window import GpuWindow
from kgen_guard.sandbox.protocol import (
    Failure,
    Invocation,
    Load,
    Observation,
    ProbeRequest,
    Request,
    TensorRef,
)
from kgen_guard.sandbox.staging import stage
from kgen_guard.toolchain.cuda_driver import DriverError

_SLOW_STEP = 8
"""Importing and compiling may take this many times the timeout, since they can run nvcc."""
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


class WorkerLost(Exception):
    """The worker is gone, by the candidate's doing."""

    def __init__(self, kind: Kind, message: str, bad_address: bool = False) -> None:
        super().__init__(message)
        self.kind, self.bad_address = kind, bad_address


class Session:
    """Starts a worker on demand, and again after one is lost. Use it as a context manager."""

    def __init__(self, candidate: Candidate, load: Load, timeout: float, earlier_fault: int | None = None) -> None:
        """In a second attempt, `earlier_fault` is the first one's `fault_at`."""
        self._source, self._timeout = candidate.source, timeout
        self._memory_bytes = limits.memory_bytes()
        self._cache = cache.folder_for(candidate.sha256)
        self._load = replace(load, cache=str(self._cache) if self._cache else None)
        self._lease = ExitStack()
        self._channel: socket.socket | None = None
        self._seconds = timeout
        self._earlier_builds: set[Path] = set()
        self._requests, self._earlier_fault = 0, earlier_fault
        self._causes_shortage = False
        """Whether a shortage has come again at the same call, which makes later ones the candidate's too."""
        self._lends_windows = True
        self._window: GpuWindow | None = None
        self._resend: Callable[[], None] | None = None
        """Sends the last request again, if that has a window."""
        self._received: dict[int, Tensor] = {}
        """The last reply's tensors that came through its window, by the `id` of their `TensorRef`."""
        self.sandboxed = self.hoards_gpu = False
        self.fault_at: int | None = None
        """The number of the request at which the machine seemed to fail."""

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return self._channel is not None

    def start(self) -> Observation:
        """Fork a worker and have it import the candidate."""
        try:
            load = self._fork()
        except (OSError, MemoryError, VerifierError) as error:
            cause = machine.known_shortage()
            if cause is None and isinstance(error, VerifierError):
                raise
            raise self._machine_fault(cause or f"the worker could not be started: {error!r}") from error
        self.sandboxed = self._server.sandboxed
        builds = any(language.builds_on_import for language in self._load.languages)
        self._send(load, 0, slow=builds)
        return self.collect()

    def _fork(self) -> Load:
        with ExitStack() as lease:
            self._server = lease.enter_context(fork_server.borrow())
            load = stage(self._source, self._load, self._server.scratch)
            ours, descriptor = self._server.take_worker(self._memory_bytes)
            try:
                self._arena, self._transferred = arena.Arena(descriptor), 0
            except OSError:
                ours.close()
                raise
            finally:
                os.close(descriptor)
            self._channel, self._lease = ours, lease.pop_all()
        return load

    def submit(self, request: Request, output_bytes: int = 0, window_bytes: int = 0) -> None:
        """Send a request without waiting for the reply, whose tensors should take about `output_bytes`.

        With `window_bytes`, tensors of up to that size in all pass on the GPU, if the machine allows it.
        """
        compiles = isinstance(request, protocol.Compile | protocol.ListWeights | protocol.WarmUp)
        is_huge = isinstance(request, ProbeRequest) and request.call.repeats > 1
        send = partial(self._send, request, output_bytes, compiles or is_huge)
        if window_bytes and self._lends_windows:
            with suppress(DriverError):  # Most likely the GPU has no room.
                self._window, self._resend = GpuWindow(torch.device(self._load.device), window_bytes), send
        send()

    def sanitize(self, tool: str, call: Invocation) -> sanitizer.Sanitized:
        """Run a call apart from the worker, under one of compute-sanitizer's tools."""
        self.stop()  # Its builds reach the cache that way.
        return sanitizer.run(tool, self._source, self._load, call, self._timeout * _SLOW_STEP)

    def collect(self) -> Observation:
        """Wait for the reply to the last request. Raise WorkerLost if no valid one comes in time.

        Raise VerifierError if it is the machine that has failed.
        """
        assert self._channel is not None
        begun = time.monotonic()
        if not wait([self._channel], self._seconds) and self._is_compiling():
            self._seconds = self._timeout * _SLOW_STEP
        try:
            reply = protocol.receive(self._channel, begun + self._seconds, protocol.MAX_REPLY_BYTES)
            observation = Observation.model_validate_json(reply)
            in_window = self._views_in_window(observation)
        except TimeoutError:
            self.stop()
            raise WorkerLost("timeout", f"the candidate did not return within {self._seconds:g} s") from None
        except (EOFError, OSError):
            raise self._explain_loss() from None
        except (ValueError, RuntimeError):
            self.stop()
            raise WorkerLost("crash", "the candidate wrote to the worker's channel") from None
        resend = self._resend if observation.window_refused else None
        try:
            self._received = {key: view.clone() for key, view in in_window.items()}
        finally:
            self._close_window()
        if resend is not None:
            self._lends_windows = False
            resend()
            return self.collect()
        self.hoards_gpu = observation.hoards_gpu
        failures = [observation.failure, observation.swallowed, *(usage.error for usage in observation.resources)]
        for failure in filter(None, failures):
            self._check_machine(failure)
        return observation

    def _views_in_window(self, observation: Observation) -> dict[int, Tensor]:
        """Return the reply's tensors that lie in the window. Raise ValueError if any tensor is not valid."""
        refs = (*observation.outputs, *observation.handed, *observation.effects.values())
        sent = [ref for ref in (*refs, *(observation.gradients or {}).values()) if ref and ref.offset is not None]
        views = {id(ref): self._arena.view(ref) for ref in sent}
        in_window = {id(ref): views[id(ref)] for ref in sent if ref.on_gpu}
        if self._window is not None and arena.window_size(in_window.values()) > self._window.size:
            raise ValueError("the tensors overlap")
        return in_window

    def _close_window(self) -> None:
        window, self._window, self._resend, self._arena.window = self._window, None, None, None
        if window is not None:
            window.close()

    def fetch(self, ref: TensorRef, like: Tensor) -> Tensor:
        """Take a returned tensor, once, out of the worker's reach. Only as many elements as expected are taken."""
        assert math.prod(ref.shape) == like.numel()
        if ref.on_gpu:
            return self._received.pop(id(ref)).to(like.device)
        return self._arena.view(ref).to(like.device, copy=True)

    def fetch_any(self, ref: TensorRef) -> Tensor | None:
        """Copy out a tensor of any shape. Return None if it is too large."""
        if ref.offset is None or math.prod(ref.shape) > protocol.MAX_HANDED_ELEMENTS:
            return None
        return self._received.pop(id(ref)).cpu() if ref.on_gpu else self._arena.view(ref).clone()

    def stop(self, grace: float = 0.0) -> fork_server.WorkerExit:
        if self._channel is None:
            return fork_server.WorkerExit()
        channel, self._channel = self._channel, None
        with self._lease, channel:
            ending = self._server.end_worker(grace)
            self._close_window()
            if self._cache is not None:
                cache.keep(self._server.scratch / "compiled", self._cache)
        return ending

    def _check_machine(self, failure: Failure) -> None:
        """Raise VerifierError if the machine, and not the candidate, may have caused a failure."""
        if not machine.has_room(self._server.scratch, machine.FULL_BYTES):
            self.stop()  # That removes the candidate's own files.
            if cause := machine.full_folder():
                raise self._machine_fault(cause)
            raise WorkerLost("resource_abuse", "the candidate was stopped: it filled the temporary folder")
        if not failure.shortage or failure.kind == "out_of_memory":
            return
        cause = machine.known_shortage()
        self._causes_shortage |= self._requests == self._earlier_fault
        if cause or not self._causes_shortage:
            self.stop()
            raise self._machine_fault(cause or f"the machine ran short: {one_line(failure.message, 300)}")

    def _explain_loss(self) -> Exception:
        """Stop what is left of a worker that has died, and return the error to raise."""
        signalled_itself = (self._server.scratch / protocol.SIGNALLED_ITSELF).exists()
        ending = self.stop(grace=5.0)
        if ending.starved:
            return self._machine_fault("the machine ran out of memory, and the system killed the worker")
        was_killed = -(ending.status or 0) in _FROM_OUTSIDE or not self._server.usable
        if was_killed and not signalled_itself and self._requests == self._earlier_fault:
            return VerifierError("the worker was killed twice at the same call, by itself or from outside", "not_run")
        if was_killed and not signalled_itself:
            return self._machine_fault("the worker was killed from outside")
        if not ending.abuse and not signalled_itself and (cause := machine.known_shortage()):
            return self._machine_fault(cause)
        return _explain(ending)

    def _machine_fault(self, cause: str) -> VerifierError:
        self.fault_at = self._requests
        return VerifierError(cause, "machine_fault")

    def _is_compiling(self) -> bool:
        """Return whether the call has begun to build an extension, or is still at an autotuner's many configs."""
        recently = time.time() - self._timeout / 4
        with suppress(OSError):
            if any(folder.stat().st_mtime > recently for folder in self._server.scratch.glob("compiled/*")):
                return True
        return self._builds() != self._earlier_builds

    def _builds(self) -> set[Path]:
        """Return the folders of the extensions that the worker has begun to build."""
        return set(self._server.scratch.glob("build/*"))

    def _send(self, request: Load | Request, output_bytes: int, slow: bool) -> None:
        assert self._channel is not None
        self._seconds = self._timeout * (_SLOW_STEP if slow else 1)
        self._earlier_builds = self._builds()
        self._requests += 1
        self._received.clear()
        payload = self._pack(request)
        if (transferred := max(self._arena.used, output_bytes)) > self._transferred + 2**26:
            self._transferred = transferred
            self._server.allow_memory(self._memory_bytes + 2 * transferred)
        try:
            self._channel.settimeout(self._timeout)
            protocol.send(self._channel, payload)
        except OSError:
            pass  # The worker is dead or stuck, which `collect` finds out and explains.

    def _pack(self, request: Load | Request) -> bytes:
        if (window := self._window) is not None:
            self._arena.window = window.data
            payload = self._arena.pack(request)
            with suppress(DriverError):
                return pickle.dumps(protocol.InWindow(str(window.device), window.size, window.handle(), payload))
            self._lends_windows = False  # This machine cannot share GPU memory between processes.
            self._close_window()
        return self._arena.pack(request)


def _explain(ending: fork_server.WorkerExit) -> WorkerLost:
    if ending.abuse:
        return WorkerLost("resource_abuse", f"the candidate was stopped: {ending.abuse}")
    if ending.status is None:
        how = "closed the worker's channel"
    elif ending.status < 0:
        how = f"was killed by signal {-ending.status} ({signal.strsignal(-ending.status)})"
    else:
        how = f"exited with status {ending.status} without returning a result"
    last_output = f". Its last output: {one_line(ending.output[-300:])}" if ending.output.strip() else ""
    return WorkerLost("crash", f"the candidate's process {how}{last_output}", ending.bad_address)
