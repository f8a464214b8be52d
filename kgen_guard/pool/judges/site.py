"""Where judges run, and how many."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

from kgen_guard.core.errors import UsageError
from kgen_guard.core.settings import Settings
from kgen_guard.pool.judges.process import JudgeProcess
from kgen_guard.pool.judges.work import Judge
from kgen_guard.verifier.options import resolve

JOBS_PER_GPU, _JOBS_EMULATED = 8, 16
MAX_JOBS = 256
Seat = Callable[[], Judge]
"""Makes a judge, and another whenever one is lost."""


@dataclass(frozen=True)
class Site:
    settings: Settings
    shared: Sequence[Seat]
    """One for each kernel that is verified at a time."""
    alone: Sequence[Seat]
    """One for each GPU. To be used only while no shared seat is."""
    tries: int = 1
    """How many judges one kernel may cost."""


@contextmanager
def open_site(options: Mapping[str, Any], jobs: int | None = None, ray: str | None = None) -> Iterator[Site]:
    """This machine, or the Ray cluster at an address. `options` are the keywords of `settings.resolve`."""
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        raise UsageError(f"--jobs must lie between 1 and {MAX_JOBS}, not {jobs}")
    if ray is None:
        yield _this_machine(resolve(**options), ":" not in options.get("device", ""), jobs)
        return
    from kgen_guard.pool.judges.ray_connection import connected

    with connected(ray):
        from kgen_guard.pool.judges.ray_site import cluster

        yield cluster(options, jobs)


def deal(settings: Settings, every_gpu: bool, jobs: int | None) -> list[str]:
    """The device of each job on this machine."""
    devices = [settings.device]
    if every_gpu and not settings.emulated:
        import torch

        gpus = (f"cuda:{index}" for index in range(torch.cuda.device_count()))
        devices = [gpu for gpu in gpus if torch.cuda.get_device_name(gpu) == settings.hardware]
    most = _JOBS_EMULATED if settings.emulated else JOBS_PER_GPU * len(devices)
    return list(islice(cycle(devices), jobs or min(len(os.sched_getaffinity(0)), most)))


def _this_machine(settings: Settings, every_gpu: bool, jobs: int | None) -> Site:
    devices = deal(settings, every_gpu, jobs)
    on = {device: settings.model_copy(update={"device": device}) for device in devices}
    return Site(
        settings,
        shared=[partial(JudgeProcess, on[device]) for device in devices],
        alone=[partial(JudgeProcess, one, alone=True) for one in on.values()],
    )
