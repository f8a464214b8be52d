"""The seats of a Ray cluster. Ray's own accounting keeps a timed kernel's GPU from every other task."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import ray

from kgen_guard.core.errors import UsageError
from kgen_guard.core.settings import Settings
from kgen_guard.pool.judges.ray_judge import RayJudge, fetched
from kgen_guard.pool.judges.site import JOBS_PER_GPU, MAX_JOBS, Site
from kgen_guard.pool.judges.work import JudgeLost
from kgen_guard.verifier.options import resolve

_TRIES = 3


def cluster(options: Mapping[str, Any], jobs: int | None) -> Site:
    device = options.get("device", "auto")
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError("with --ray the cluster assigns the GPUs: give --device auto, cpu or cuda")
    settings = resolve(**{**options, "device": "cpu"})
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]}
    if not nodes:
        raise UsageError("the Ray cluster has no node with a CPU to offer")
    has_gpu = any("GPU" in offers for offers in nodes.values())
    if device == "cuda" and not has_gpu:
        raise UsageError("the Ray cluster has no GPU; use --device cpu to emulate")
    if device == "cpu" or not has_gpu:
        cores = int(sum(offers["CPU"] for offers in nodes.values()))
        seat = partial(RayJudge, settings)
        return Site(settings, [seat] * (jobs or min(cores, MAX_JOBS)), [seat], _TRIES)
    asked = ray.remote(num_gpus=0.01)(_look_at_gpu).remote(options.get("target"), options.get("timeout"))
    try:
        node, found = fetched(asked)
    except JudgeLost as lost:
        raise UsageError(f"the Ray cluster cannot say what GPU it has: {lost}") from None
    # Like a local run, it keeps to GPUs of one model.
    model = [name for name in nodes.get(node, ()) if name.startswith("accelerator_type:")]
    alike = [offers for offers in nodes.values() if all(name in offers for name in ("GPU", *model))]
    cores, gpus = (int(sum(offers[name] for offers in alike)) for name in ("CPU", "GPU"))
    jobs = jobs or min(cores, JOBS_PER_GPU * gpus, MAX_JOBS)
    return gpu_site(settings.model_copy(update=found), gpus, jobs, model)


def gpu_site(settings: Settings, gpus: int, jobs: int, model: list[str]) -> Site:
    seat = partial(RayJudge, settings, resources=dict.fromkeys(model, 0.001))
    share = math.floor(1000 / math.ceil(jobs / gpus)) / 1000
    shared, alone = partial(seat, num_gpus=share), partial(seat, num_gpus=1, alone=True)
    return Site(settings, [shared] * jobs, [alone] * min(gpus, jobs), _TRIES)


def _look_at_gpu(target: str | None, timeout: float | None) -> tuple[str, dict[str, Any]]:
    settings = resolve(device="cuda", target=target, timeout=timeout)
    found = settings.model_dump(include={"device", "target", "timeout", "hardware", "runs_on"})
    return ray.get_runtime_context().get_node_id(), found
