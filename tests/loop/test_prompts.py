"""What the prompts and the feedback say must be true of the installed Triton, and must not contradict itself."""

import inspect
import re
from pathlib import Path

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from kgen_guard import define_op, verify
from kgen_guard.core.extract import extract_code
from kgen_guard.core.feedback import feedback
from kgen_guard.core.records import KernelProfile, KernelTime, Probe, Timing
from kgen_guard.core.settings import BEYOND, Settings
from kgen_guard.core.speed_digest import speed_digest
from kgen_guard.core.suspect_lines import suspect_lines
from kgen_guard.loop.prompting import next_prompt
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.prompts import Prompts
from support.kernels import HEADER, all_but
from support.made_reports import finding, report
from support.made_runs import made_round
from support.problems import AFFINE, problem, saved

PACKAGE = Path(__file__).parents[2] / "kgen_guard"


def prompt(op="softmax", rounds=(), told="strict", language="triton", **settings):
    return next_prompt(Prompts(language=language), resolve_op(op), Settings(**settings), rounds, told).text


def test_every_triton_name_that_we_advise_exists():
    files = [file for folder in ("gates", "probing", "verifier/explain") for file in (PACKAGE / folder).glob("*.py")]
    advice = prompt() + "".join(file.read_text() for file in files)
    names = set(re.findall(r"\b(tl|libdevice)\.(\w+)", advice))
    assert len(names) > 20
    assert [name for module, name in names if not hasattr({"tl": tl, "libdevice": libdevice}[module], name)] == []


def test_gradients_are_asked_for_only_of_a_backward_op():
    forward, backward = prompt("softmax"), prompt("gdn_backward")
    assert "CMP-02" not in forward and "No backward pass is asked for" in forward
    assert "CMP-02" in backward and "No backward pass" not in backward


def test_a_task_that_promises_less_than_the_gates_try_says_that_a_kernel_may_refuse(tmp_path):
    assert "a clear error is accepted" in prompt(saved(tmp_path, AFFINE))
    assert "a clear error is accepted" not in prompt("softmax")


def test_a_problems_statement_names_its_dtype_and_the_modes_that_are_checked(tmp_path):
    plain = prompt(saved(tmp_path, AFFINE))
    assert "dtypes other than fp32" in plain and "eval mode" not in plain
    normalising = saved(tmp_path, problem("return self.norm(x)", layers="self.norm = nn.BatchNorm1d(width)"), "norm.py")
    assert "both in training mode and in eval mode" in prompt(normalising)


def test_feedback_says_what_an_obscure_pattern_holds():
    found = finding().model_copy(update={"probe": Probe(sizes={"N": 8}, pattern="surge", target="x")})
    assert "surge x. Surge values are -16384 in the first half" in feedback(report(found), "")


def test_the_keywords_that_we_advise_belong_to_those_functions():
    def takes(function, keyword):
        return keyword in inspect.signature(getattr(function, "fn", function)).parameters

    assert [takes(f, "propagate_nan") for f in (tl.maximum, tl.minimum, tl.clamp)] == [True] * 3
    assert not takes(tl.max, "propagate_nan") and not takes(tl.min, "propagate_nan")
    assert takes(tl.dot, "input_precision") and takes(triton.autotune, "reset_to_zero")
    absent = re.search(r"`tl` has no (.*?)\.", prompt())[1].split(", ")
    assert "pow" in absent and not any(hasattr(tl, name) for name in absent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("x = tl.arange(0, 24)", "power of 2"),
        ("x = tl.arange(0, 2097152)", "exceeds"),
        ("x = tl.exp(x.to(tl.float16))", "fp32"),
        ("x = tl.dot(x, x.to(tl.float16))", "same dtype"),
        ("x = x[0]", "unsupported tensor index"),
        ("for i in range(3):\n        break", "unsupported AST node"),
        ("for i in range(3):\n        if tl.sum(x) > 0:\n            return", "Cannot have `return`"),
        ("for i in range(3):\n        x = x.to(tl.float16)", "Loop-carried"),
        ("x += n.to(tl.int64)", "no attribute 'to'"),
        ("x += SCALE", "global variable"),
        ("x += tl.cast(n, tl.int64) + tl.sum(tl.where(rows[:, None] == n, x, 0.0), axis=0)", None),
        ("x = libdevice.rint(libdevice.pow(libdevice.tanh(x), libdevice.log1p(libdevice.expm1(x))))", None),
    ],
)
def test_the_notes_on_the_language_agree_with_the_compiler(tmp_path, line, error):
    text = (
        f"{HEADER}\nfrom triton.language.extra import libdevice\nSCALE = 2\n@triton.jit\ndef kernel(p, n):\n"
        f"    rows = tl.arange(0, 16)\n    x = tl.load(p + rows[:, None] * 16 + rows[None, :])\n    {line}\n"
    )
    namespace = {"__name__": "notes"}
    exec(compile(text, saved(tmp_path, text, "notes.py"), "exec"), namespace)
    source = ASTSource(namespace["kernel"], {"p": "*fp32", "n": "constexpr"}, {"n": 1})
    if error is None:
        assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]
    else:
        with pytest.raises(triton.CompilationError, match=error):
            triton.compile(source, GPUTarget("cuda", 90, 32))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "device"), [("triton", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
)
def test_the_example_in_the_notes_passes_every_gate(language, device):
    @define_op("M N, M N -> M", sizes={"M": 16, "N": 2500})
    def row_distance(a, b):
        return (a - b).square().sum(-1)

    result = verify(extract_code(prompt(language=language), ["row_distance"]), row_distance, device=device)
    assert result.passed, result.feedback()


def test_a_prompt_allows_torch_layers_or_forbids_them_but_never_both(tmp_path):
    module, function = prompt(saved(tmp_path, AFFINE)), prompt()
    assert "left to torch" in module and "no fallback" not in module
    assert "no fallback" in function and "layers" not in function


def test_a_prompt_demands_nothing_that_is_allowed_or_waived(tmp_path):
    demands = ('input_precision="ieee"', "TF32 is not allowed", "propagate_nan", "tl.atomic_add", "Pass every stride")
    problem = saved(tmp_path, AFFINE)
    strict, lenient = prompt(problem), prompt(problem, checks="task")
    assert all(demand in strict and demand not in lenient for demand in demands)
    assert len(lenient.split("if it shows only:\n\n")[1].split("\n\n")[0].splitlines()) == len(BEYOND)
    assert "propagate_nan" not in prompt(waive=("EXC-01",))


def test_the_notes_are_those_of_the_language():
    text = prompt(language="cuda", device="cuda:0", hardware="Made-up GPU")
    assert "in CUDA C++" in text.splitlines()[0] and "load_inline" in text and "tl." not in text


def test_the_ledger_is_short_and_only_strict_feedback_has_one():
    rounds = [made_round(number, "hard" if number % 2 else "fail") for number in range(1, 13)]
    lines = re.findall(r"^Round \d+: .*", prompt(rounds=rounds), re.MULTILINE)
    assert len(lines) == 8 and lines[0] == "Round 5: out of bounds (RES-01) at N=65, fp32"
    assert "Round 5" not in prompt(rounds=rounds, told="loose") + prompt(rounds=rounds, told="none")


def test_feedback_names_the_calls_that_can_cause_the_fault():
    source = (
        'a = tl.dot(x, y)\nb = tl.dot(x, y, input_precision="ieee")\nc = tl.dot(x, y, allow_tf32=True)\n'
        "d = tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)\ne = max(1, 2)  # tl.max(x)\nf = tl.max(x, 0)\n"
    )
    assert (suspect_lines("tf32", source), suspect_lines("swallowed_non_finite", source)) == ([1, 3], [6])
    assert suspect_lines("wrong_values", source) == suspect_lines("tf32", "tl.dot(") == []
    assert "May come from line 6: f = tl.max(x, 0)" in feedback(report(finding(kind="swallowed_non_finite")), source)


LAST_WRITE_WINS = f"""{HEADER}
@triton.jit
def kernel(index_ptr, x_ptr, base_ptr, out_ptr, n, size, BLOCK: tl.constexpr):
    at, rows = tl.program_id(0), tl.arange(0, BLOCK)
    last = tl.max(tl.where(tl.load(index_ptr + rows, rows < n, other=-1) == at, rows, -1), 0)
    tl.store(out_ptr + at, tl.load(base_ptr + at) + tl.load(x_ptr + last, last >= 0, other=0.0))

class ModelNew(torch.nn.Module):
    def forward(self, base, index, x):
        base, index, x, out = base.contiguous(), index.contiguous(), x.contiguous(), base.new_empty(base.shape)
        kernel[(len(base),)](index, x, base, out, len(x), len(base), triton.next_power_of_2(len(x)))
        return out
"""
SCATTER = """import torch
n, size = 8, 1024
class Model(torch.nn.Module):
    def forward(self, base, index, x):
        return base.index_add(0, index, x)
def get_inputs():
    return [torch.randn(size), torch.randint(0, size, (n,)), torch.randn(n)]
def get_init_inputs():
    return []
"""


@pytest.mark.slow
def test_repeated_indices_are_not_blamed_on_masks(tmp_path):
    result = verify(LAST_WRITE_WINS, saved(tmp_path, SCATTER), device="cpu", waive=all_but("CMP-01", "CMP-03"))
    causes = [found.cause or "" for found in result.findings]
    assert result.gate("CMP-03").status == "fail"
    assert all("index repeats a value" in cause and "mask" not in cause for cause in causes), causes


def timing(ms, floor=1.0, own_us=None, all_us=None, occupancy=0.5, **fields):
    profile = None
    if own_us:
        needs = {"blocks": 1024, "registers": 96, "shared_bytes": 49152, "occupancy": occupancy}
        walk = KernelTime(name="walk", own=True, launches=2, us=own_us, **needs)
        counts = {"own_kernels": 1, "all_kernels": 1 + (all_us > own_us)}
        profile = KernelProfile(own_us=own_us, all_us=all_us, slowest=[walk], **counts)
    known = {"device": "G", "probe": Probe(sizes={}), "baseline": "gold", "baseline_ms": 2}
    return Timing(candidate_ms=ms, floor_ms=floor, profile=profile, **known, **fields)


@pytest.mark.parametrize(
    ("timed", "limit"),
    [
        (timing(5, own_us=1500, all_us=1500), "the host"),
        (timing(5, own_us=2000, all_us=4900), "torch's kernels"),
        (timing(1.1, own_us=1090, all_us=1090), "the memory's bandwidth"),
        (timing(5, own_us=4900, all_us=4900), "not the peak rate"),
        (timing(5), "not the peak rate"),
        (timing(5, matrix_floor_ms=3.5), "the tensor cores"),
        (timing(5, own_us=4900, all_us=4900, occupancy=0.06), "too few threads at once in walk"),
        (timing(5, own_us=4900, all_us=4900, occupancy=0.06, matrix_floor_ms=1), "too few threads at once in walk"),
        (timing(5, own_us=4900, all_us=4900, occupancy=0.125), "too few threads at once in walk"),
        (timing(5, own_us=4900, all_us=4900, occupancy=0.125, matrix_floor_ms=1), "not the peak rate"),
    ],
)
def test_the_digest_names_the_likely_limit(timed, limit):
    assert speed_digest(timed, report())[-1].startswith(f"Likely limit: {limit}")


def test_the_digest_says_only_what_was_measured():
    assert speed_digest(timing(5, floor=0.0), report()) == speed_digest(timing(5, suspect="too fast"), report()) == []
    plain = report()
    spilling = plain.gates[0].model_copy(update={"id": "RES-02", "notes": ["in bf16, k spills 96 bytes a thread"]})
    best = made_round(1, "pass", timing=timing(5, 2, 2000, 4900), report=plain.model_copy(update={"gates": [spilling]}))
    assert (
        "Memory floor: 2 ms, to move the inputs and outputs once. The call takes 2.5 times as long.\n"
        "Kernels: 2 ms in 1 of its own, and 2.9 ms in 1 of torch's, in a call of 5 ms.\n"
        "  walk: 2 ms in 2 launches; 1,024 blocks, 96 registers, 48 KiB shared, occupancy 50%.\n"
        "Resources: in bf16, k spills 96 bytes a thread.\n"
    ) in prompt(rounds=[best])


def test_every_speed_prompt_has_the_baselines_that_the_first_pass_measured():
    first = made_round(1, "pass", timing=timing(5, other_baselines={"the PyTorch reference": 7.5}))
    faster = made_round(2, "pass", timing=timing(3))
    assert (
        "takes 3 ms, where gold, the verifier's own kernel, takes 2 ms.\n"
        "For comparison, the PyTorch reference takes 7.5 ms.\n"
    ) in prompt(rounds=[first, faster])


def test_the_prompt_gives_the_chips_limits():
    assert "The H100 has 132 multiprocessors, and a block may use 227 KiB of shared memory" in prompt()
