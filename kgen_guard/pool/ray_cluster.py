"""Lays out slots on a Ray cluster. Each GPU is reserved whole, so that no other Ray task disturbs a timing."""

from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kgen_guard.core.errors import UsageError
from kgen_guard.core.settings import Settings
from kgen_guard.pool.device_lock import DeviceLock
from kgen_guard.pool.placement import JOBS_PER_GPU, MAX_JOBS
from kgen_guard.pool.process import ProcessLost
from kgen_guard.pool.ray_process import RayProcess, fetch
from kgen_guard.pool.scheduler import Slot
from kgen_guard.verifier.options import resolve

_RETRIES = 2


def cluster_slots(options: Mapping[str, Any], jobs: int | None) -> tuple[Settings, list[Slot]]:
    """Return the settings and the slots. The machine that runs the command need not have the cluster's GPU."""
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
        jobs = jobs or min(int(sum(offers["CPU"] for offers in nodes.values())), MAX_JOBS)
        return settings, [Slot(RayProcess(num_cpus=1), "cpu", DeviceLock(), False, _RETRIES) for _ in range(jobs)]
    try:
        node, found = fetch(
            ray.remote(num_gpus=0.01)(_inspect_gpu).remote(options.get("target"), options.get("timeout"))
        )
    except ProcessLost as lost:
        raise UsageError(f"the Ray cluster cannot say what GPU it has: {lost}") from None
    # Like a local run, it keeps to GPUs of one model.
    model = [name for name in nodes.get(node, ()) if name.startswith("accelerator_type:")]
    alike = [offers for offers in nodes.values() if all(name in offers for name in ("GPU", *model))]
    return settings.model_copy(update=found), gpu_slots(alike, model, jobs)


def gpu_slots(nodes: list[dict[str, float]], model: list[str], jobs: int | None) -> list[Slot]:
    """Spread the jobs over the GPUs of these nodes. The slots of one GPU share a placement group and a lock."""
    cores, gpus = (int(sum(offers[name] for offers in nodes)) for name in ("CPU", "GPU"))
    jobs = jobs or min(cores, JOBS_PER_GPU * gpus, MAX_JOBS)
    cores_per_gpu = min(offers["CPU"] // offers["GPU"] for offers in nodes)
    slots = []
    for gpu in range(min(gpus, jobs)):
        count, lock = len(range(gpu, jobs, gpus)), DeviceLock()
        bundle = {"GPU": 1, "CPU": min(count, cores_per_gpu), **dict.fromkeys(model, 0.001)}
        strategy = PlacementGroupSchedulingStrategy(ray.util.placement_group([bundle]))
        for position in range(count):
            process = RayProcess(num_cpus=0, num_gpus=0.001, scheduling_strategy=strategy)
            slots.append((position, Slot(process, "cuda:0", lock, count > 1, _RETRIES)))
    # The first free slot takes a job, so this order spreads a few jobs over all the GPUs.
    return [slot for _, slot in sorted(slots, key=lambda each: each[0])]


def _inspect_gpu(target: str | None, timeout: float | None) -> tuple[str, dict[str, Any]]:
    settings = resolve(device="cuda", target=target, timeout=timeout)
    found = settings.model_dump(include={"device", "target", "timeout", "hardware", "runs_on"})
    return ray.get_runtime_context().get_node_id(), found
