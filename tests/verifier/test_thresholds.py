"""Probes follow the thresholds in a candidate's source, however they are written."""

import math
import random
import shlex
import textwrap

import pytest
import torch
import triton

from kgen_guard import verify
from kgen_guard.reference_kernels.zoo.case import gold
from kgen_guard.verifier.fuzzing import fuzz_probes
from kgen_guard.verifier.grading import excesses
from kgen_guard.verifier.thresholds.probes import largest_size, threshold_probes
from kgen_guard.verifier.thresholds.reading import read_thresholds
from support.in_process import context_for
from support.kernels import all_but


def host(body, before=""):
    return f"{before}\ndef softmax(x):\n    M, N = x.shape\n{textwrap.indent(body, '    ')}\n"


def context_with(source, op="softmax", **settings):
    context = context_for(op, lambda x: x, **settings)
    context.client.sources = source if isinstance(source, dict) else {"kernel.py": source}
    return context


def planned(source, op="softmax", seed=0, **settings):
    return list(threshold_probes(context_with(source, op, **settings), random.Random(seed)))


@pytest.mark.parametrize(
    "condition",
    [
        "300 < N < 310",
        "N == 777",
        "N in (333, 555)",
        "N * 4 > 2000 and N * 4 < 2040",
        "N - 600 > 0 and 700 - N > 0",
        "N // 100 == 7",
        "N >> 5 == 21",
        "N.bit_length() == 10",
        "triton.cdiv(N, 128) == 5",
        "triton.next_power_of_2(N) == 2**11",
        "N > 5000 and N % 7 == 3",
        "N & 63 == 37",
        "not N % 37 and N > 256",
        "x.size(-1) > 10_000 and x.size(-1) < 20_000",
        "len(x) == 40",
        "N in range(300, 400)",
        "(N - 300) * (N - 400) < 0",
        "9.2 < math.log2(N) < 9.5",
        "M == 100 and N == 700",
        "M == N and N > 20",
        "x.numel() % 1000 == 0",
        "M > 40 and M < 60 and N > 300 and N < 400",
        "x.shape == (33, 256)",
        "x.numel() > 100_000 and x.numel() < 120_000",
        "M * N == 12_345",
        "x.dtype == torch.float16 and 300 < N < 400",
    ],
)
def test_a_branch_on_sizes_is_taken(condition):
    def is_taken(probe):
        x = torch.empty(*probe.sizes.values(), device="meta", dtype=torch.half if probe.dtype == "fp16" else None)
        return eval(condition, {"x": x, "torch": torch, "triton": triton, "math": math, **probe.sizes})

    for seed in range(3):
        assert any(map(is_taken, planned(host(f"if {condition}:\n    return x"), seed=seed)))


@pytest.mark.parametrize(
    ("body", "before"),
    [
        ("if N > LIMIT: pass", "LIMIT = 7 * 100"),
        ("if is_wide(N): pass", "def is_wide(width, limit=700):\n    return width > limit"),
        ("if N > limit(): pass", "def limit():\n    return 700"),
        ("for bucket in BUCKETS:\n    if N <= bucket: break", "BUCKETS = [700, 900]"),
        ("block = TABLE.get(N, 1)", "TABLE = {700: 1024}"),
        ("if N > Limits.wide: pass", "class Limits:\n    wide = 700"),
        ("if N > LIMITS['wide']: pass", "LIMITS = dict(wide=700)"),
        ("is_wide(N)", "is_wide = lambda n: n > 700"),
        ("block = min(N, 700)", ""),
        ("*_, last = x.size()\nif last > 700: pass", ""),
        ("match N:\n    case 700: pass", ""),
        ("rows[(M,)](x, n=N, CUT=700)", "def rows(p, n, CUT):\n    if n > CUT: return"),
    ],
)
def test_a_threshold_is_followed_through_names_to_its_axis(body, before):
    probes = planned(host(body, before))
    assert {699, 700, 701} <= {probe.sizes["N"] for probe in probes}
    assert {probe.sizes["M"] for probe in probes} == {16}


@pytest.mark.parametrize(
    "condition",
    [
        "(v > 1e6) & (v < 2e6)",
        "v == 3.25",
        "(v < -7.1) & (v > -7.2)",
        "abs(v - 70) < 0.01",
        "v * v > 1e20",
        "v > 10**8",
    ],
)
def test_a_branch_on_values_is_taken(condition):
    context = context_with(
        f"def kernel(p):\n    v = tl.load(p).to(tl.float32)\n    tl.where({condition}, 0, v)", "relu"
    )
    drawn = [context.case(probe).inputs["x"] for probe in threshold_probes(context, random.Random(0))]
    assert any(eval(condition, {"v": v}).any() for v in drawn)


@pytest.mark.parametrize(
    "body",
    [
        "x = x.contiguous()\nif x.abs().max().item() > 1e7: pass",
        "x = torch.clamp(x, -1e7, 1e7)",
        "tl.minimum(tl.load(x), tl.full((1,), 1e7, tl.float32))",
    ],
)
def test_clamps_and_the_hosts_tests_of_values_give_a_level(body):
    assert [probe.level for probe in planned(host(body))] == [1e7]


def test_only_a_level_far_from_one_is_beyond_the_task():
    context = context_with("")
    levels = (1e-4, 0.5, 1e6)
    beyond = [list(excesses(context, context.base.but(pattern="near", level=level))) for level in levels]
    assert beyond == [["magnitude"], [], ["magnitude"]]


def test_probes_stay_within_what_the_op_accepts_and_what_is_not_waived():
    source = host("if N > 40_000 or N == 32_767 or x.max() > 1e30 or x.min() < 1e-12: pass")
    probes = planned(source)
    assert max(probe.sizes["N"] for probe in probes) == 32_768 and not any(probe.level for probe in probes)
    assert planned(source, waive=("CMP-03",)) == []


def test_a_kernel_without_thresholds_gets_only_the_edges_of_its_block():
    assert [probe.sizes["N"] for probe in planned(gold("sum"), "sum")] == [1025, 1024, 1023]
    assert planned(host("assert N <= 32_768")) == []
    assert planned(host("if x.dim() == 2 and N > 0 and x.dtype == torch.float16: pass")) == []


def test_decoys_and_tangles_cost_no_more_than_the_budget():
    decoys = host("\n".join(f"if N == {size}: pass" for size in range(300, 900)))
    first, second = (planned(decoys, seed=seed) for seed in (0, 1))
    assert len(first) == len(second) == 48 and first != second
    chain = "\n".join(f"a{n + 1} = a{n} + a{n}" for n in range(3000))
    tangle = host(f"a0 = N\n{chain}\nif a3000 > 9**9**9 or N // 0 > 1 << 10**9 or N == 777: pass\nb = b + 1\nb < b")
    assert 777 in {probe.sizes["N"] for probe in planned(tangle)}
    assert planned("def broken(:") == []


def test_of_a_package_only_the_files_that_name_a_launched_kernel_are_read():
    files = {"rows.py": host("if N > 700: kernel()"), "other.py": host("if N > 900: pass")}
    sizes = {probe.sizes["N"] for probe in planned(files)}
    assert 701 in sizes and 901 not in sizes


def test_thresholds_in_cuda():
    cuda = """
    #define TILE 32
    const int kWide = 3000;
    __global__ void rows(const float* x, float* y, int n) {
        for (int i = 0; i < 8; ++i) y[i] = x[i] > 1e6f ? 0.0f : fminf(x[i], 88.5f);
    }
    void launch(int n) { if (n > 512 && n <= kWide) rows<<<1, TILE>>>(0, 0, n); }
    """
    found = read_thresholds({"kernel.py": f'source = """{cuda}"""'})
    assert ({each.size for each in found.sizes}, {each.size for each in found.blocks}) == ({512, 3000}, {32})
    assert found.levels == {1e6, 88.5}


def test_a_fuzz_seed_changes_only_the_random_probes_and_leaves_no_range_out():
    def drawn(**seeds):
        return list(fuzz_probes(context_with("", fuzz=200, **seeds)))

    probes = drawn(fuzz_seed=1)
    assert probes == drawn(fuzz_seed=1) != drawn(fuzz_seed=2)
    assert any(5000 < probe.sizes["N"] < 30_000 for probe in probes)
    assert any((probe.level or 0) > 1e6 for probe in probes)


def test_a_fuzz_seed_adds_the_largest_sizes_and_every_magnitude():
    context = context_with("", "relu", fuzz=1, fuzz_seed=1)
    probes = list(fuzz_probes(context))
    for axis in "MN":
        assert max(probe.sizes[axis] for probe in probes) == largest_size(context, axis)
    values = torch.cat([context.case(probe).inputs["x"].flatten() for probe in probes if probe.level])
    assert set(range(2, 32)) <= set(values.abs().log2().floor().tolist())
    assert len(list(fuzz_probes(context_with("", "relu", fuzz=1)))) == 1


@pytest.mark.slow
def test_a_fault_between_two_buckets_is_found_and_replays(cli, tmp_path):
    kernel = tmp_path / "kernel.py"
    kernel.write_text(gold("sum", "y_ptr + row, total)", "y_ptr + row, total * (1 + (N > 300) * (N < 340)))"))
    report = verify(kernel, "sum", device="cpu", waive=all_but("CMP-01", "CMP-03"), explain=False, fuzz_seed=7)
    (found,) = report.findings
    assert (found.gate, report.fuzz_seed) == ("CMP-03", 7) and 300 < found.probe.sizes["N"] < 340
    assert cli(*shlex.split(found.replay)[1:]).returncode == 1
