"""The native kernels against the oracle, on a Hopper or Blackwell GPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from kgen_guard import reference_kernels as gold
from kgen_guard.evals.bench.records import Plan
from kgen_guard.evals.bench.workload import Workload
from kgen_guard.ops.builtin import recurrence_math
from kgen_guard.reference_kernels import first_use_check
from kgen_guard.reference_kernels.native.launch import NativeKernels
from kgen_guard.reference_kernels.recurrence import passes
from kgen_guard.reference_kernels.variants import MEMBERS, Variant, variants_of
from support.native_cases import GATES, RESULTS, Case, skip_unless_native_gpu

pytestmark = pytest.mark.gpu

NAMES = ("q", "k", "v", "g", "b", "w", "do", "scale", "initial_state", "dht")
BOUND = 5e-3
WHOLE = 1 << 20
VARIANTS = {f"{op}-{one.width}-{one.dtype}": one for op in MEMBERS for one in variants_of(op)}
each_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
GDN, KDA = (Variant(*MEMBERS[op], 64, "bfloat16") for op in ("gdn_backward", "kda_backward"))
HALF = GDN._replace(dtype="float16")
each_kernel = pytest.mark.parametrize("variant", [GDN, HALF, KDA], ids=["gdn", "gdn-float16", "kda"])


@pytest.fixture(autouse=True)
def hopper_or_blackwell():
    skip_unless_native_gpu()


def draw(variant, length, batch=2, heads=3):
    values = variant.draw(batch, length, heads)
    return {name: x.cuda() if torch.is_tensor(x) else x for name, x in zip(NAMES, values, strict=True)}


def native(inputs, every=WHOLE):
    return passes.backward(**inputs, native=NativeKernels(every=every))


def oracle(inputs):
    wide = {name: x.detach().double() if torch.is_tensor(x) else x for name, x in inputs.items()}
    return passes.Gradients(*recurrence_math.backward(**wide))


def assert_close(results, truths, floors=None):
    errors = {}
    for name, got, want in zip(passes.Gradients._fields, results, truths, strict=True):
        assert (got is None) == (want is None), name
        if want is not None:
            assert got.shape == want.shape, name
            size = max(float(want.norm()), (floors or {}).get(name, 0.0))
            errors[name] = float((got - want).norm()) / (size or 1.0)
    assert all(error <= BOUND for error in errors.values()), errors


@each_variant
@pytest.mark.parametrize("length", [1, 63, 64, 65, 300])
def test_every_variant_at_every_kind_of_tail(variant, length):
    inputs = draw(variant, length, batch=4, heads=8)
    assert_close(native(inputs), oracle(inputs))


@pytest.mark.parametrize("variant", [GDN, GDN._replace(width=128), HALF, KDA, GDN._replace(delta=0)], ids=str)
def test_segments_of_any_length(variant):
    inputs = draw(variant, 300)
    truths = oracle(inputs)
    for every in (1, 2, 3, None):
        assert_close(native(inputs, every), truths)


@pytest.mark.parametrize("op", ["gdn_backward", "gdn2_backward"])
@pytest.mark.parametrize(("keys", "values"), [(27, 19), (100, 72), (32, 128), (128, 48)])
def test_padded_and_unequal_head_sizes(op, keys, values):
    inputs = draw(Variant(*MEMBERS[op], 128, "bfloat16"), 130)
    for name, size in {"q": keys, "k": keys, "g": keys, "b": keys, "v": values, "w": values, "do": values}.items():
        if inputs[name] is not None and inputs[name].ndim == 4:
            inputs[name] = inputs[name][..., :size]
    inputs |= {name: inputs[name][..., :keys, :values] for name in ("initial_state", "dht")}
    assert_close(native(inputs), oracle(inputs))


@each_kernel
@pytest.mark.parametrize("absent", [["initial_state"], ["dht"], ["initial_state", "dht"]], ids="+".join)
@pytest.mark.parametrize("every", [WHOLE, 2])
def test_optional_states(variant, absent, every):
    inputs = draw(variant, 200) | dict.fromkeys(absent)
    assert_close(native(inputs, every), oracle(inputs))


@pytest.mark.parametrize("op", MEMBERS)
def test_each_member_takes_the_backend(op):
    inputs = draw(Variant(*MEMBERS[op], 64, "bfloat16"), 60)
    for _ in range(2):  # The second call launches the binaries that the first has kept.
        results = getattr(gold, op)(*(x for x in inputs.values() if x is not None), backend="native")
        assert all(map(torch.equal, results, (x for x in native(inputs) if x is not None)))
        inputs = draw(Variant(*MEMBERS[op], 64, "bfloat16"), 33, batch=1, heads=16)


@pytest.mark.parametrize(("variant", "function"), [(GDN, "chunk_gated_delta_rule"), (KDA, "chunk_kda")], ids=str)
def test_grouped_heads_through_autograd(variant, function):
    inputs = draw(variant, 200, heads=4)
    leaves = {name: inputs[name] for name in ("q", "k", "v", "g", "b", "initial_state")}
    leaves |= {name: inputs[name][:, :, :2].contiguous() for name in "qk"}
    inputs |= {name: leaves[name].repeat_interleave(2, 2) for name in "qk"}
    *tokens, h0 = (x.requires_grad_() for x in leaves.values())
    outputs = getattr(gold, function)(*tokens, initial_state=h0, output_final_state=True, backend="native")
    *gradients, dh0 = torch.autograd.grad(outputs, [*tokens, h0], (inputs["do"], inputs["dht"]))
    truths = oracle(inputs)
    dq, dk = (x.unflatten(2, (2, 2)).sum(3) for x in truths[:2])
    assert_close((*gradients, None, dh0), truths._replace(dq=dq, dk=dk))


@pytest.mark.parametrize("member", GATES)
@pytest.mark.parametrize(("width", "heads"), [(64, 4), (128, 4), (128, 72)], ids=["64", "128", "128-many-heads"])
def test_both_passes(member, width, heads):
    case = Case(member, width, every=2, heads=heads, group=2, length=150)
    assert max(case.errors(case.both(device="cuda")).values()) <= BOUND


@pytest.mark.parametrize("member", GATES)
def test_packed_sequences(member):
    """One is empty, one is a whole chunk, one has three segments, and padding lies at both ends."""
    for every in (2, WHOLE):
        case = Case(member, 128, every=every, heads=4, length=460, bounds=(3, 70, 70, 134, 135, 450))
        results = case.both(device="cuda")
        assert max(case.errors(results).values()) <= BOUND
        torch.testing.assert_close(case.both(device="cuda"), results, rtol=0, atol=0)


@pytest.mark.parametrize("op", ["gdn_backward", "kda_backward"])
@pytest.mark.parametrize(
    ("shape", "packed", "decay"),
    [((8, 2048, 16), False, 0.05), ((1, 8191, 16), False, 0.05), ((8, 2048, 16), True, 0.05), ((4, 2000, 16), True, 3)],
    ids=["batch", "long", "packed", "steep"],
)
def test_a_training_step_that_fills_the_chip(op, shape, packed, decay):
    """The oracle is too slow here, so the reference is the Triton kernels in fp32, which are within 5e-6 of it."""
    plan = Plan(ops=[op], shapes=[shape], backends=[], head_size=128, dtype="bf16", decay=decay, peers=False)
    work = Workload.draw(op, shape, plan.model_copy(update={"packed": packed, "group": 2}), "cuda")
    function = gold.chunk_gated_delta_rule if op == "gdn_backward" else gold.chunk_kda

    def step(inputs, backend):
        o = function(**inputs, **work.options, backend=backend)[0]
        return o.detach(), *torch.autograd.grad(o, list(inputs.values()), work.do.to(o.dtype))

    results, truths = step(work.inputs, "native"), step({n: x.float() for n, x in work.inputs.items()}, "triton")
    errors = [float((got - want).norm() / want.norm()) for got, want in zip(results, truths, strict=True)]
    assert all(error <= BOUND for error in errors), errors
    for _ in range(10):
        assert all(map(torch.equal, step(work.inputs, "native"), results))


@pytest.mark.parametrize("strength", [1.0, 0.002])
def test_a_relay_forgets_nothing_without_decay(strength):
    """With a weak beta too, the initial state passes through all the legs almost whole."""
    inputs = draw(GDN._replace(width=128), 4000, batch=1, heads=2)
    inputs |= {"g": torch.zeros_like(inputs["g"]), "b": strength * inputs["b"]}
    assert NativeKernels().saved_floats(*(inputs[name] for name in "qvgb"), packed=False)
    wide = {name: x.float() if torch.is_tensor(x) else x for name, x in inputs.items()}
    assert_close(native(inputs, None), passes.backward(**wide))


def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 64 << 30:
        pytest.skip("needs 64 GiB of free GPU memory")
    inputs, kernels = draw(GDN._replace(width=128), 2048, batch=1, heads=8), NativeKernels(every=WHOLE)

    def both(copies):
        x = [t.expand(copies, *t.shape[1:]).contiguous() if torch.is_tensor(t) else t for t in inputs.values()]
        o, final, saved = passes.forward(*x[:6], *x[7:9], None, True, kernels)
        return [t for t in (o, final, *passes.backward(*x, None, saved, kernels)) if t is not None]

    for few, many in zip(both(20), both(1030), strict=True):
        assert torch.equal(many[:20], few) and torch.equal(many[-20:], few)


@pytest.mark.parametrize("member", ["gdn", "kda"])
def test_offsets_out_of_order_or_range_reach_no_other_memory(member):
    """Their results mean nothing. Run this under compute-sanitizer."""
    for bounds in ((-5, 500, 20, 90), (90, 0, 150, 2), (150, 150, 150, 150)):
        o = Case(member, 128, every=2, length=150, bounds=bounds).both(device="cuda")[0]
        assert o.cpu().shape == (1, 150, 1, 128)


@pytest.mark.parametrize("member", ["gla", "kda", "gdn2"])
def test_every_depth_of_decay_for_each_channel(member):
    for decay in (0.5, 2, 4, 8, 20, 60):
        case = Case(member, 128, heads=4, decay=decay, length=150)
        errors = case.errors(case.both(device="cuda"))
        if (member, decay) == ("gdn2", 60):  # A handful of elements make up db, and Triton's kernels miss it alike.
            portable = passes.backward(*(x.cuda() if torch.is_tensor(x) else x for x in case.arguments())).db.cpu()
            truth = case.expected()[RESULTS.index("db")]
            assert errors.pop("db") <= 1.05 * (portable - truth).norm() / truth.norm()
        assert max(errors.values()) <= BOUND, decay


@each_variant
def test_the_same_bits_every_time(variant):
    inputs = draw(variant, 300, batch=4, heads=8)
    first = native(inputs)
    for _ in range(20):
        assert all(a is None or torch.equal(a, b) for a, b in zip(first, native(inputs), strict=True))


@each_kernel
@pytest.mark.parametrize("log_decay", [-20.0, -torch.inf])
@pytest.mark.parametrize("stride", [1, 37], ids=["always", "now-and-then"])
def test_strong_decay(variant, log_decay, stride):
    inputs = draw(variant, 200)
    inputs["g"][:, ::stride] = log_decay
    truths = oracle(inputs)
    # Where all is forgotten, dg is a difference of terms like q dq, and the op's own budget is floored at their size.
    floors = {"dg": float((inputs["q"] * truths.dq).norm()), "dh0": 1e-6} if stride == 1 else {"dh0": 1e-6}
    if variant == HALF:  # exp(-20) do lies below fp16's smallest number, in units of the largest do.
        floors["dh0"] = 2**-24 * float(inputs["do"].abs().max()) * truths.dh0.numel() ** 0.5 / BOUND
    for every in (WHOLE, 2):
        assert_close(native(inputs, every), truths, floors)


@pytest.mark.parametrize(("values", "upstream"), [(1e-4, 1e4), (1e4, 1e-4), (1e-4, 1.0), (1.0, 1e-4)])
def test_float16_far_from_one(values, upstream):
    inputs = draw(HALF, 200)
    for names, factor in ((("v", "initial_state"), values), (("do", "dht"), upstream)):
        inputs |= {name: inputs[name] * factor for name in names}
    truths = oracle(inputs)
    for every in (WHOLE, 2):
        assert_close(native(inputs, every), truths)


@each_kernel
@pytest.mark.parametrize("name", ["q", "k", "v", "g", "b", "do"])
@pytest.mark.parametrize("token", [0, 129])
def test_nan_stays_in_its_sequence_and_head(variant, name, token):
    inputs = draw(variant, 130, batch=3)
    clean = native(inputs, 2)
    inputs[name][1, token, 1] = torch.nan
    results = native(inputs, 2)
    assert any(x is not None and x.isnan().any() for x in results)
    for field, got, want in zip(results._fields, results, clean, strict=True):
        if got is not None:
            own = (1, 1) if field == "dh0" else (1, slice(None), 1)
            got[own] = want[own]
            assert torch.equal(got, want), field


def test_a_thread_that_has_made_no_cuda_call_can_launch_it():
    inputs = draw(GDN, 60)
    tokens, rest = list(inputs.values())[:6], (inputs["scale"], None)
    saved = passes.forward(*tokens, *rest, None, False)[2]
    call = partial(passes.backward, *tokens, inputs["do"], *rest, None, None, saved, NativeKernels())
    expected = call().dq.clone()
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(call).result().dq, expected)


def test_it_can_be_captured_in_a_cuda_graph():
    inputs = [x for x in draw(GDN, 200).values() if x is not None]
    expected, graph = gold.gdn_backward(*inputs, backend="native"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = gold.gdn_backward(*inputs, backend="native")
    graph.replay()
    assert all(map(torch.equal, results, expected))


@each_kernel
def test_the_real_first_use_check_passes(variant):
    assert first_use_check.run_check(variant, "cuda:0") is None
