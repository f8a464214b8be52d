"""A call's GPU time is split between the candidate's kernels and those of libraries."""

from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.records import KernelProfile
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.ops.loaders.kernelbench import load_problem
from kgen_guard.reference_kernels import gold_source
from kgen_guard.verifier.floors import matrix_floor_ms
from kgen_guard.verifier.options import resolve
from kgen_guard.verifier.timing import time_against_baseline, with_other_baselines
from kgen_guard.worker.profiling import summarise
from support.problems import AFFINE, AFFINE_KERNEL

H100 = SimpleNamespace(
    major=9, minor=0, clock_rate=1_830_000, multi_processor_count=132, regs_per_multiprocessor=65_536,
    shared_memory_per_multiprocessor=228 * 1024, max_threads_per_multi_processor=2048,
)  # fmt: skip


def event(name, microseconds, device=DeviceType.CUDA, **fields):
    return FunctionEvent(id=0, name=name, thread=0, start_us=0, end_us=microseconds, device_type=device, **fields)


def test_a_kernel_is_the_candidates_unless_torch_or_a_library_launched_it():
    addmm = event("aten::addmm", 500, DeviceType.CPU)
    addmm.kernels.append(SimpleNamespace(name="some_gemm"))
    in_a_graph = ["void at::native::vectorized_elementwise_kernel<4>(int)", "triton_poi_fused_add_0", "Memcpy DtoD (D)"]
    events = [addmm, event("some_gemm", 50), *(event(name, 10) for name in in_a_graph)]
    events += [event("rows", 5), event("rows", 7), event("void tile<float>(float*)", 8)]
    events.append(event("a label round everything", 100, is_user_annotation=True))
    assert summarise(events, [], H100) == KernelProfile(own_kernels=2, all_kernels=6, own_us=20, all_us=100)
    assert summarise([addmm], [], H100) is None


@pytest.mark.parametrize(
    ("blocks", "threads", "registers", "shared_bytes", "occupancy"),
    [
        (10_000, 256, 32, 0, 1.0),
        (10_000, 128, 255, 0, 256 / 2048),
        (10_000, 128, 33, 0, 1536 / 2048),
        (10_000, 256, 32, 120_000, 256 / 2048),
        (10_000, 32, 32, 0, 0.5),
        (33, 1024, 32, 0, 1 / 8),
    ],
)
def test_occupancy_is_bound_by_the_scarcest_resource(blocks, threads, registers, shared_bytes, occupancy):
    needs = {"grid": [blocks, 1, 1], "block": [threads, 1, 1], "registers per thread": registers}
    launches = [{"name": "rows", "dur": 7, "args": {**needs, "shared memory": shared_bytes}}]
    launches.append({"name": "rows", "dur": 5, "args": {}})
    (kernel,) = summarise([event("rows", 7), event("rows", 5)], launches, H100).slowest
    assert (kernel.own, kernel.launches, kernel.us, kernel.occupancy) == (True, 2, 12, occupancy)


def test_the_matrix_floor_is_that_of_the_references_products():
    a = torch.empty(8192, 8192, device="meta")
    assert matrix_floor_ms(lambda: (a @ a).relu(), torch.bfloat16, H100) == pytest.approx(2 * 8192**3 / 989.4e9, 1e-3)
    assert matrix_floor_ms(lambda: a @ a, torch.float32, H100) == pytest.approx(2 * 8192**3 / 494.7e9, 1e-3)
    assert matrix_floor_ms(a.relu, torch.bfloat16, H100) is None


@pytest.mark.gpu
def test_a_function_is_profiled_by_kernel_and_timed_against_every_baseline():
    op, settings = resolve_op("flash_attention"), resolve(device="cuda")
    timing = time_against_baseline(Candidate(gold_source(op.name)), op, settings, 10, profiled=True)
    kernel = timing.profile.slowest[0]
    assert kernel.own and kernel.registers > 32 and kernel.shared_bytes and 0 < kernel.occupancy < 1
    assert 0 < timing.matrix_floor_ms < timing.candidate_ms
    op = resolve_op("softmax")
    timing = time_against_baseline(Candidate(gold_source(op.name)), op, settings, 10)
    assert len(with_other_baselines(timing, op, settings).other_baselines) == 2


@pytest.mark.gpu
def test_a_module_is_profiled_and_timed_against_the_compiled_reference():
    op, settings = load_problem(AFFINE, None, None), resolve(device="cuda")
    timing = time_against_baseline(Candidate(AFFINE_KERNEL), op, settings, 30, compiled=True, profiled=True)
    assert "torch.compile" in timing.baseline and timing.trusted_speedup > 0
    assert timing.profile.own_kernels == 1 < timing.profile.all_kernels
    assert 0 < timing.profile.own_us < timing.profile.all_us
