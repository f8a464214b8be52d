"""The native kernels' own source, executed on the CPU, against the oracle."""

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.runtime.errors import InterpreterError

from support.gluon_hazards import hazards
from support.gluon_simulator import Simulator, simulated_launches
from support.gluon_traces import Recorder
from support.native_cases import GATES, Case

RELATIVE_L2 = {torch.bfloat16: 5e-3, torch.float16: 1e-3}

# GDN meets every combination of width, dtype and segments, which choose the kernels' code. Each value of those three
# meets each state present and absent, and the two states meet each other in all four ways.
GDN_CASES = [
    Case("gdn", 128, torch.bfloat16, initial=True, dht=True, every=4),
    Case("gdn", 128, torch.bfloat16, initial=False, dht=False, every=3),
    Case("gdn", 128, torch.float16, initial=False, dht=True, every=4),
    Case("gdn", 128, torch.float16, initial=True, dht=False, every=3),
    Case("gdn", 64, torch.bfloat16, initial=True, dht=False, every=4),
    Case("gdn", 64, torch.bfloat16, initial=False, dht=True, every=3),
    Case("gdn", 64, torch.float16, initial=False, dht=False, every=4),
    Case("gdn", 64, torch.float16, initial=True, dht=True, every=3),
]
# Four chunks, the last of 23 tokens. In segments of three, the last chunk is left to a program of its own.
# `choose_backend` gives the native kernel fp16 only for GDN.
CASES = [
    *GDN_CASES,
    *(Case(member, 128, every=4, processors=2) for member in GATES if member != "gdn"),
    *(Case(member, 64, every=3, processors=2) for member in GATES if member != "gdn"),
    *(Case(member, 128, initial=False, dht=False, every=2) for member in ("ssd", "gla", "kda")),
    *(Case("gdn", 64, dtype, every=2, length=129, batch=2, heads=4, group=2) for dtype in RELATIVE_L2),
    Case("gdn", 64, every=1, length=4 * 64 + 5, batch=2, heads=2, decay=0.001),
    Case("gdn", 128, every=1, decay=0.001, initial=False, dht=False),
    Case("kda", every=2, length=129, batch=2, heads=2, group=2),
    *(Case(member, length=length) for member in ("gdn", "kda") for length in (5, 128)),
    *(Case(member, every=2, length=210, bounds=(3, 70, 70, 205), processors=2) for member in ("gdn", "kda")),
    *(Case("kda", decay=decay, length=70, processors=1) for decay in (3, 200)),
]  # fmt: skip


@pytest.fixture(autouse=True)
def nan_in_empty_tensors():
    """Whatever a kernel fails to write, or reads unwritten, then spoils a gradient."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)
    assert torch.empty(1).isnan()
    yield
    torch._C._set_deterministic_algorithms(before)


def check(case, tmem):
    recorder = Recorder()
    with simulated_launches(recorder):
        errors = case.errors(case.both(tmem))
    assert all(error < RELATIVE_L2[case.dtype] for error in errors.values()), errors
    assert ("walk_outputs" in recorder.kernels) == (case.dtype == torch.bfloat16)
    if GATES[case.member][0] < 2 and not case.bounds:
        assert recorder.kernels.count("reverse_heads") == case.batch * case.heads * -(-case.length // (64 * case.every))
    is_relay = case.member == "gdn" and case.dtype == torch.bfloat16 and not case.bounds
    assert ("walk_legs" in recorder.kernels) == (is_relay and case.length > 64 * case.every)
    kinds = {event.kind for trace in recorder.traces for event in trace}
    assert kinds & {"tcgen05", "wgmma"} == {"tcgen05" if tmem else "wgmma"}
    for trace in recorder.traces:
        assert not hazards(trace)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_blackwell_path_matches_the_oracle(case):
    check(case, tmem=True)


@pytest.mark.slow
@pytest.mark.parametrize("member", GATES)
def test_the_hopper_path_matches_the_oracle(member):
    check(Case(member, 128, every=3, processors=1), tmem=False)


@gluon.jit
def convert(source, target, COUNT: gl.constexpr):
    at = gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(target + at, gl.load(source + at).to(target.dtype.element_ty))


def test_the_simulator_converts_bf16_as_torch_does():
    ties = 1 + torch.arange(512) / 256
    exact = torch.cat([ties, torch.randn(512, generator=torch.Generator().manual_seed(0))])
    rounded, widened = torch.empty_like(exact, dtype=torch.bfloat16), torch.empty_like(exact)
    with simulated_launches(Simulator()):
        convert[(1,)](exact, rounded, COUNT=1024)
        convert[(1,)](rounded, widened, COUNT=1024)
    assert torch.equal(widened, exact.bfloat16().float())


@gluon.jit
def wait_for_nothing():
    signal = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(signal, count=1)
    mbarrier.wait(signal, 0)


def test_the_simulator_does_not_hang():
    with simulated_launches(Simulator()), pytest.raises(InterpreterError, match="would never end"):
        wait_for_nothing[(1,)]()
