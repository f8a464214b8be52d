"""`kgen-guard selfcheck --native`, as far as it goes without a GPU."""

import ast
import json
import runpy
from collections import Counter
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

from kgen_guard.core.chips import CHIPS
from kgen_guard.core.errors import UsageError, VerifierError
from kgen_guard.core.records import Environment, GateResult, LooseResult, Probe, Report
from kgen_guard.core.settings import Settings
from kgen_guard.evals.bench.records import Benchmark
from kgen_guard.evals.native import compiled, on_gpu, run
from kgen_guard.evals.native.records import NativeCheck
from kgen_guard.gates import GATE_IDS
from kgen_guard.ops.builtin.recurrence import MEMBERS as OPS
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.reference_kernels import native_source
from kgen_guard.reference_kernels.variants import MEMBERS, Variant
from kgen_guard.toolchain.compilation import Specialisation

OPTIONS = {"device": "cpu", "seed": 0, "sanitize": False, "bench": True}


@pytest.mark.slow
def test_every_variant_compiles_for_blackwell_and_fits(cli, tmp_path):
    arguments = ("selfcheck", "--native", "--target", "sm_100", "--json", "--out", "report.json")
    result = cli(*arguments, TRITON_DISABLE_LINE_INFO="1")
    record = json.loads(result.stdout)
    assert (record["failures"], record["unfinished"], result.returncode) == ([], [], 0)
    assert record == json.loads((tmp_path / "report.json").read_text())
    assert (record["schema_version"], record["verdict"], record["device"]) == (1, "pass", None)
    counts = Counter(kernel["name"] for kernel in record["kernels"])
    assert counts["reverse_heads"] >= 6 and counts["chunk_gradients"] >= 6
    assert counts["prepare_chunks"] >= 6 and counts["prepare_decayed"] >= 6 and counts["walk_legs"] >= 2
    assert counts["walk_outputs"] >= 12 and counts["walk_both_ways"] >= 12
    assert min(counts[name] for name in ("scan_outputs", "scan_both_ways", "gradients_heads")) >= 2
    for kernel in record["kernels"]:
        assert kernel["cubin_bytes"] > 0 and kernel["tcgen05_mma"] > 0 and kernel["wgmma"] == 0
        assert 0 < kernel["tmem_columns"] <= 512 and 0 < kernel["shared_bytes"] <= 227 * 1024
        assert 0 < kernel["registers"] <= 255 and kernel["spill_bytes"] >= 0
    assert record["helpers"] and all(one["cubin_bytes"] and not one["tcgen05_mma"] for one in record["helpers"])


@triton.jit
def square(ptr, SIZE: tl.constexpr):
    at = ptr + tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "shared_bytes", "problem"),
    [(16, 2**17, "has no tcgen05_mma"), (16, 64, "bytes of shared memory"), (17, 2**17, "does not compile")],
)
def test_a_bad_matrix_kernel_is_named(size, shared_bytes, problem):
    chip = replace(CHIPS["sm_100"], shared_bytes=shared_bytes)
    launch = Specialisation.bind(square, chip, (torch.empty(1, dtype=torch.float16), size), {})
    kernel, multiplies = compiled.compile_one(launch, "")
    assert multiplies and problem in kernel.problem


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_a_candidate_launches_its_own_gluon_kernel_or_refuses(name, tmp_path, monkeypatch):
    source, op, launched = native_source(name), on_gpu.narrowed(name), []
    definitions = [node.name for node in ast.parse(source).body if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    assert len(definitions) == len(set(definitions)) and "from kgen_guard" not in source
    assert op.contract.dtypes == (("bf16", "fp16") if name == "gdn_backward" else ("bf16",))
    assert resolve_op(name).contract.dtypes[0] == "fp32"
    (path := tmp_path / "candidate.py").write_text(source)
    entry = runpy.run_path(str(path))[name]

    def launch(kernel, *args, grid, warmup, **kwargs):
        launched.append(Specialisation.bind(kernel, CHIPS["sm_100"], args, kwargs))

    def inputs(dtype):
        return op.build(Probe(sizes=op.ragged, dtype=dtype), torch.device("cpu")).inputs

    monkeypatch.setattr(JITFunction, "run", launch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    with pytest.raises(ValueError, match="takes bfloat16 and float16"):
        entry(**inputs("fp32"))
    assert not launched
    given = inputs("bf16")
    entry(**given)
    assert {one.kernel.fn.__code__.co_filename for one in launched} == {str(path)}
    assert any(one.kernel.is_gluon() and one.kernel.cache_key for one in launched)
    variant = Variant.of(given["q"], given["v"], given.get("g"), given.get("beta", given.get("b")))
    assert variant[:2] == MEMBERS[name]


def passing_report(idle=None):
    def result(name):
        return GateResult(id=name, title="", status="skipped" if name == idle else "pass", probes=int(name != idle))

    return Report(
        verdict="pass", op="gdn_backward", seed=0, candidate_sha256="", loose=LooseResult(passed=True),
        environment=Environment(device="Stand-in", target="sm_100"),
        integrity=result("integrity"), gates=[*map(result, GATE_IDS)],
    )  # fmt: skip


@pytest.fixture
def bench_program(monkeypatch, tmp_path):
    """Has this code run in place of `kgen-guard bench`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(on_gpu, "_BENCH_MODULE", "bench_program")
    return (tmp_path / "bench_program.py").write_text


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Stand-in")
    monkeypatch.setattr(compiled, "compile_all", lambda *_: ([], []))
    return run.NativePlan(["gdn_backward"], Settings(device="cuda:0", target="sm_100"), bench=True)


def test_the_report_keeps_what_came_before_a_hung_benchmark(on_a_gpu, bench_program, monkeypatch, tmp_path):
    out, meanwhile = tmp_path / "report.json", []

    def say(part):
        meanwhile.append(NativeCheck.model_validate_json(out.read_text()))

    monkeypatch.setattr(on_gpu, "gates", lambda *_: passing_report())
    bench_program("import time; time.sleep(60)")
    monkeypatch.setattr(on_gpu, "_BENCH_SECONDS", 0.2)
    record = run.check(on_a_gpu, out, say)
    assert meanwhile[-1].reports == record.reports == [passing_report()]
    assert meanwhile[-1].verdict == record.verdict == "inconclusive"
    assert "did not finish within 0.2 s" in record.unfinished[0]
    assert NativeCheck.model_validate_json(out.read_text()) == record


@pytest.mark.parametrize(("error", "verdict"), [(3e-3, "pass"), (torch.inf, "fail")])
def test_a_benchmark_comes_back_and_its_errors_count(on_a_gpu, bench_program, monkeypatch, error, verdict):
    ms, shape = dict.fromkeys(("backward", "gpu_backward", "both", "gpu_both"), 1.0), (8, 2048, 16)
    row = {"op": "gdn_backward", "shape": shape, "contender": "gold native", "ms": ms, "floor_ms": 1, "peak_bytes": 1}
    plan = {"ops": [], "shapes": [], "backends": [], "head_size": 128, "dtype": "bf16", "decay": 0, "peers": False}
    result = Benchmark(
        device="", versions={}, plan=plan, copy_bytes_per_second=1, measurements=[{**row, "errors": {"dq": error}}],
        speedups=[], mean_speedups=[], complete=True, notes=[],
    )  # fmt: skip
    monkeypatch.setattr(on_gpu, "gates", lambda *_: passing_report())
    bench_program(f"print('a peer talks'); print({result.model_dump_json(indent=2)!r})")
    record = run.check(on_a_gpu, None, print)
    assert (record.bench, record.verdict) == ([result], verdict)


def test_a_benchmark_that_dies_has_no_result(bench_program):
    bench_program("raise SystemExit(7)")
    with pytest.raises(VerifierError, match="status 7"):
        on_gpu.bench("gdn_backward", "cuda:0")


@pytest.mark.parametrize(("visible", "chosen"), [("", 1), ("4,6", 6)])
def test_the_benchmark_sees_only_the_chosen_gpu(bench_program, monkeypatch, visible, chosen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    bench_program("import os; raise SystemExit(10 + int(os.environ['CUDA_VISIBLE_DEVICES']))")
    with pytest.raises(VerifierError, match=f"status {10 + chosen}"):
        on_gpu.bench("gdn_backward", "cuda:1")


@pytest.mark.parametrize(("idle", "verdict"), [(None, "pass"), ("EXC-02", "inconclusive")])
def test_a_pass_needs_every_gate_to_have_judged(on_a_gpu, monkeypatch, idle, verdict):
    monkeypatch.setattr(on_gpu, "gates", lambda *_: passing_report(idle))
    record = run.check(replace(on_a_gpu, bench=False), None, print)
    assert record.verdict == verdict and all(idle in line for line in record.unfinished)


@pytest.mark.parametrize(
    ("ops", "target", "changes", "message"),
    [
        ([], None, {}, "needs a Hopper or Blackwell GPU"),
        ([], "sm_120", {}, "is for sm_90, sm_100, sm_103"),
        (["softmax"], "sm_100", {}, "not 'softmax'"),
        ([], "sm_100", {"sanitize": True}, "only compiles"),
    ],
)
def test_wrong_usage_is_named(ops, target, changes, message):
    with pytest.raises(UsageError, match=message):
        run.plan(ops, target, **OPTIONS | changes)


def test_the_options_of_the_two_checks_do_not_mix(cli):
    for args, message in ((["--target", "sm_100"], "--target needs --native"), (["--native", "--quick"], "--quick")):
        result = cli("selfcheck", *args)
        assert result.returncode == 2 and message in result.stderr
