"""A replayed launch plan does what the call that it recorded would do with the new tensors."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import JITFunction

from kgen_guard import reference_kernels as gold
from kgen_guard.reference_kernels import plans
from kgen_guard.reference_kernels.native.launch import NativeKernels
from kgen_guard.reference_kernels.recurrence import binaries, passes
from support.native_cases import GATES, Case, skip_unless_native_gpu

CPU = torch.device("cpu")
LAUNCHER_SETTINGS = (
    "global_scratch_size", "global_scratch_align", "profile_scratch_size", "profile_scratch_align", "launch_pdl",
    "launch_cooperative_grid", "gsan_enabled", "arg_annotations", "kernel_signature",
)  # fmt: skip


@pytest.fixture
def launches(monkeypatch):
    """No kernel runs. Each launch is noted as its kernel, its number of programs and its arguments."""
    noted = []

    class Launcher:
        def __init__(self, kernel):
            self.launch = lambda programs, *args: noted.append((kernel, programs, args))

        def __call__(self, programs, *args):
            self.launch(programs, *args[8:])

    class Binary:
        function = packed_metadata = None
        launch_metadata = staticmethod(lambda *args: None)

        def __init__(self, kernel, *args, grid, warmup, **options):
            self.kernel, self.run = kernel, Launcher(kernel)
            self[grid](*args, *(options[name] for name in kernel.arg_names[len(args) :]))

        def __getitem__(self, grid):
            return lambda *args: noted.append((self.kernel, grid[0], args))

    monkeypatch.setattr(JITFunction, "run", lambda kernel, *args, **options: Binary(kernel, *args, **options))
    monkeypatch.setattr(binaries, "_binaries", {})
    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setattr(plans, "_current_stream", lambda device: 0)
    return noted


def backward(q, k, v, g, b, w, do, initial, dht, cu_seqlens, native):
    return passes.backward(q, k, v, g, b, w, do, None, initial, dht, cu_seqlens, None, native)


def tensors_of(case):
    x = case.arguments()
    return [*x[:7], *x[8:], case.bounds and torch.tensor(case.bounds)]


def described(launches, named):
    """The launches, with each address replaced by a name, or by a number in the order of first use."""
    names = {x.data_ptr(): f"named {n}" for n, x in enumerate(named) if x is not None}

    def plain(argument):
        if hasattr(argument, "base"):
            return plain(argument.base), argument.shape, argument.strides, argument.block_shape
        if hasattr(argument, "data_ptr"):
            argument = argument.data_ptr()
        if isinstance(argument, int) and argument > 1 << 20:
            return names.setdefault(int(argument), len(names))
        return argument

    return [(kernel, programs, [*map(plain, arguments)]) for kernel, programs, arguments in launches]


@pytest.mark.parametrize("member", GATES)
@pytest.mark.parametrize("native", [None, NativeKernels(tmem=False, every=1)], ids=["triton", "native"])
@pytest.mark.parametrize("bounds", [None, (0, 5, 70)], ids=["batch", "packed"])
def test_a_replay_launches_what_the_recorded_call_did(member, native, bounds, launches):
    case, calls = Case(member, length=70, heads=2, group=2, bounds=bounds), []
    for inputs in (tensors_of(case), tensors_of(case)):
        results = plans.planned(backward, CPU, inputs, native)
        calls.append((described(launches, [*inputs, *results]), [x is None or (x.shape, x.dtype) for x in results]))
        replayed = not any(torch.is_tensor(x) for _, _, arguments in launches for x in arguments)
        launches.clear()
    assert replayed and calls[0] == calls[1]


def test_calls_in_which_pytorch_computes_or_inputs_overlap_get_no_plan(launches):
    padded, half, shared, misaligned = map(
        tensors_of, [Case("gdn", 48), Case("gdn", dtype=torch.float16), *[Case("gdn")] * 2]
    )
    shared[1] = shared[0]
    misaligned[3] = torch.zeros(misaligned[3].numel() + 1)[1:].view_as(misaligned[3])
    for inputs in (padded, half, shared, misaligned):
        plans.planned(backward, CPU, inputs, None)
    assert list(plans._plans.values()) == [None] * 4


def test_a_plan_does_not_hide_a_wrong_argument(launches):
    inputs = tensors_of(Case("gdn"))
    plans.planned(backward, CPU, inputs, None)
    for wrong in (inputs[1][:, 1:], inputs[1].float()):
        with pytest.raises(ValueError, match="k must"):
            plans.planned(backward, CPU, [inputs[0], wrong, *inputs[2:]], None)


def test_plans_are_few_and_keep_no_tensor(launches, monkeypatch):
    monkeypatch.setattr(plans, "_MOST_PLANS", 2)
    for length in (1, 2, 3):
        plans.planned(backward, CPU, tensors_of(Case("gdn", length=length)), NativeKernels(tmem=False))
    (plan,) = plans._plans.values()
    for _, _, arguments, pointers in plan.launches:
        assert not any(map(torch.is_tensor, arguments))
        assert all(one.descriptor is None or one.descriptor.base is None for one in pointers)


def test_descriptors_are_encoded_once_and_nothing_is_launched_meanwhile(monkeypatch):
    """With the installed Triton's own wrappers, round a launcher that only takes notes."""
    launched, encoded = [], []
    monkeypatch.setattr(nvidia, "make_tensordesc_arg", lambda descriptor, *_: encoded.append(descriptor) or ["map"])
    monkeypatch.setattr(triton.runtime.driver, "_active", Mock())
    wrapper = object.__new__(nvidia.CudaLauncher)
    vars(wrapper).update(
        launch=nvidia.wrap_handle_tensordesc(lambda *args: launched.append(args), {0: "tensordesc<bf16[8]>"}, [{}]),
        **dict.fromkeys(LAUNCHER_SETTINGS, 0),
    )
    call = plans._encoded(Mock(run=wrapper), 5, 7, ["descriptor"])
    assert not launched
    call(), call()
    assert encoded == ["descriptor"] and len(launched) == 2
    assert launched[0][:4] == (5, 1, 1, 7) and "map" in launched[0][-1]


@pytest.mark.gpu
@pytest.mark.parametrize(("member", "name"), [("gdn", "chunk_gated_delta_rule"), ("kda", "chunk_kda")])
@pytest.mark.parametrize("backend", ["triton", "native"])
@pytest.mark.parametrize("bounds", [None, (3, 70, 70, 200)], ids=["batch", "packed"])
def test_replays_graphs_and_compiled_calls_give_the_same_bits(member, name, backend, bounds):
    if backend == "native":
        skip_unless_native_gpu()
    case = Case(member, 128, heads=4, group=2, length=3100, bounds=bounds)  # Long enough for GDN's relay.
    x = [t if t is None else t.cuda() for t in tensors_of(case)]

    def call(*inputs):
        return getattr(gold, name)(*inputs, cu_seqlens=x[9], backend=backend)[0]

    def step(function):
        leaves = [t.clone().requires_grad_() for t in x[:5]]
        o = function(*leaves)
        return o.detach(), *torch.autograd.grad(o, leaves, x[6])

    plans._plans.clear()
    torch.compiler.reset()
    first, graph = step(call), torch.cuda.CUDAGraph()
    assert len(plans._plans) == 2
    with torch.cuda.graph(graph):
        captured = step(call)
    graph.replay()
    for results in (*(step(call) for _ in range(4)), captured, step(torch.compile(call, fullgraph=True))):
        torch.testing.assert_close(results, first, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_thread_that_has_made_no_cuda_call_can_repeat_anothers_replay():
    inputs = [x.cuda() for x in tensors_of(Case("gdn"))[:5]]

    def output():
        return gold.chunk_gated_delta_rule(*inputs)[0].cpu()

    first, _ = output(), output()
    hits = plans._bound.cache_info().hits
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(output).result(), first)
    assert plans._bound.cache_info().hits == hits + 1
