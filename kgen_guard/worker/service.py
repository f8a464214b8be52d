"""The process in which a candidate runs. It sees inputs, never expected values or a verdict."""

import gc
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import make_backend
from triton.runtime import driver

from kgen_guard.core.chips import CHIPS, DEFAULT_TARGET
from kgen_guard.sandbox import protocol
from kgen_guard.sandbox.arena import Arena
from kgen_guard.sandbox.gpu_window import GpuWindow
from kgen_guard.sandbox.isolation import gpu_nodes
from kgen_guard.sandbox.protocol import NAN_POISON, CandidateFailed, Load, Observation, StandBy
from kgen_guard.toolchain.compilation import gpu_target
from kgen_guard.worker import failures, triton_cache
from kgen_guard.worker.buffers import Buffers
from kgen_guard.worker.probe_worker import ProbeWorker
from kgen_guard.worker.timing_worker import TimingWorker

_IDLE_GPU_BYTES = 2**30


def warm_up() -> None:
    """Do once, before any fork, what every worker would otherwise repeat."""
    triton_cache.installation_key()
    make_backend(gpu_target(CHIPS[DEFAULT_TARGET])).hash()
    if gpu_nodes():
        with suppress(Exception):
            driver.set_active(CudaDriver())  # Builds Triton's C helpers, which does not start CUDA.
    gc.freeze()


def serve(channel: socket.socket, arena_descriptor: int) -> None:
    """Answer requests until the process is killed."""
    arena, has_imported = Arena(arena_descriptor), False
    worker: ProbeWorker | TimingWorker
    while True:
        request = arena.unpack(protocol.receive(channel))
        if isinstance(request, StandBy):
            _stand_by(torch.device(request.device))
            continue
        window = None
        if isinstance(request, protocol.InWindow):
            try:
                window = GpuWindow(torch.device(request.device), request.size, request.handle)
            except RuntimeError:
                protocol.send(channel, Observation(window_refused=True).model_dump_json().encode())
                continue
            arena.window = window.data
            request = arena.unpack(request.payload)
        try:
            if isinstance(request, Load):
                timed = request.timed
                worker = TimingWorker(request, arena) if timed else ProbeWorker(request, arena)
                _mark_signals_to_self(Path(request.path).with_name(protocol.SIGNALLED_ITSELF))
                has_imported = True
                observation = worker.load()
            else:
                observation = worker.handle(request)
        except CandidateFailed as failed:
            observation = Observation(failure=failed.failure)
        except (Exception, failures.WorkerFault) as error:
            failure = failures.describe_own(error.__cause__ or error)
            observation = Observation(failure=failure.model_copy(update={"before_import": not has_imported}))
        if window is not None:
            arena.window = None
            window.close()
        if not timed and torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _IDLE_GPU_BYTES:
            with suppress(RuntimeError):
                torch.cuda.empty_cache()
                observation.hoards_gpu = torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] / 4
        protocol.send(channel, observation.model_dump_json().encode())


def _mark_signals_to_self(marker: Path) -> None:
    """Leave a file if Python code signals this process or its supervisor. A killed process cannot say who did it."""
    ours = (0, os.getpid(), os.getppid())

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in ("os.kill", "os.killpg") and abs(args[0]) in ours and args[1]:
            marker.touch()

    sys.addaudithook(hook)
    signal.raise_signal = lambda number: os.kill(os.getpid(), number)  # It is not audited.


def _stand_by(device: torch.device) -> None:
    """Open the CUDA context, and load the kernels of torch that most candidates will need."""
    with suppress(Exception):  # Whatever is wrong with the device shows again when a candidate is loaded.
        torch.cuda.set_device(device)
        buffers = Buffers(device, NAN_POISON)
        x = buffers.place("x", torch.ones(64, 64))
        buffers.snapshot_inputs()
        torch.addmm(x, x, x)
        list(buffers.damage())
