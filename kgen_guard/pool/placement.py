"""Decides where verifier processes run, and how many."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice
from typing import Any

from kgen_guard.core.errors import UsageError
from kgen_guard.core.settings import Settings
from kgen_guard.pool.device_lock import lock_for
from kgen_guard.pool.process import VerifierProcess
from kgen_guard.pool.scheduler import Scheduler, Slot
from kgen_guard.verifier.options import resolve

JOBS_PER_GPU, _JOBS_EMULATED, MAX_JOBS = 8, 16, 256


@contextmanager
def open_scheduler(options: Mapping[str, Any], jobs: int | None = None, ray: str | None = None) -> Iterator[Scheduler]:
    """Schedule on this machine, or on the Ray cluster at an address. `options` are those of `verify`."""
    check_jobs(jobs, "--jobs")
    with ExitStack() as stack:
        if ray is None:
            settings = resolve(**options)
            slots = local_slots(local_devices(settings, options.get("device", "auto"), jobs))
        else:
            from kgen_guard.pool.ray_connection import connected

            stack.enter_context(connected(ray))
            from kgen_guard.pool.ray_cluster import cluster_slots

            settings, slots = cluster_slots(options, jobs)
        yield stack.enter_context(closing(Scheduler(settings, slots, warm=ray is not None)))


def check_jobs(jobs: object, name: str) -> None:
    if jobs is not None and not (isinstance(jobs, int) and 1 <= jobs <= MAX_JOBS):
        raise UsageError(f"{name} must lie between 1 and {MAX_JOBS}, not {jobs}")


def local_devices(settings: Settings, asked: str, jobs: int | None) -> list[str]:
    """Return the device of each job. Unless the user `asked` for one GPU, every GPU like the first is used."""
    devices = [settings.device]
    if ":" not in asked and not settings.emulated:
        import torch

        gpus = (f"cuda:{index}" for index in range(torch.cuda.device_count()))
        devices = [gpu for gpu in gpus if torch.cuda.get_device_name(gpu) == settings.hardware]
    most = _JOBS_EMULATED if settings.emulated else JOBS_PER_GPU * len(devices)
    return list(islice(cycle(devices), jobs or min(len(os.sched_getaffinity(0)), most)))


def local_slots(devices: Sequence[str]) -> list[Slot]:
    return [Slot(VerifierProcess(), device, lock_for(device), devices.count(device) > 1) for device in devices]
