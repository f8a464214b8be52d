"""`--sanitize`."""

import pytest
import torch

from kgen_guard import verify
from kgen_guard.reference_kernels.zoo.case import gold
from kgen_guard.sandbox import sanitizer
from kgen_guard.sandbox.protocol import Invocation, Load
from support.kernels import all_but

ONLY = {"sanitize": True, "waive": all_but("RES-01")}
UNUSED_READ = gold("gelu", "tl.load(x_ptr + at, mask=at < count)", "tl.load(x_ptr + at)")
SPECIALISED = """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

ROW = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def write(tile, ready):
    tile.store(gl.arange(0, 128, ROW).to(gl.int64))
    mbarrier.arrive(ready)


@gluon.jit
def read(out_ptr, tile, ready):
    mbarrier.wait(ready, 0)
    gl.store(out_ptr + gl.arange(0, 128, ROW), tile.load(ROW))


@gluon.jit
def hand_over(out_ptr):
    tile = gl.allocate_shared_memory(gl.int64, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ready = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(ready, count=1)
    gl.warp_specialize([(write, (tile, ready)), (read, (out_ptr, tile, ready))], [4], [24])


def relu(x, relu=relu):
    hand_over[(32,)](x.new_empty(128, dtype=torch.int64), num_warps=4)
    return relu(x)
"""
needs_the_tool = pytest.mark.skipif(sanitizer.program() is None, reason="needs compute-sanitizer")


@pytest.mark.slow
def test_without_a_gpu_the_report_says_that_nothing_was_sanitized():
    report = verify(gold("relu"), "relu", device="cpu", **ONLY)
    assert report.passed
    assert report.gate("RES-01").notes == ["not sanitized: that needs a GPU"]


@pytest.mark.gpu
@needs_the_tool
def test_a_read_whose_value_is_never_used_is_found_with_its_line():
    (unplaced, *_) = verify(UNUSED_READ, "gelu", device="cuda", waive=ONLY["waive"]).findings
    assert (unplaced.kind, unplaced.line) == ("out_of_bounds", None)
    report = verify(UNUSED_READ, "gelu", device="cuda", **ONLY)
    assert report.findings, report
    found = report.findings[0]
    assert (found.kind, "--sanitize" in found.replay) == ("out_of_bounds", True)
    assert "tl.load(x_ptr + at)" in UNUSED_READ.splitlines()[found.line - 1]


@pytest.mark.gpu
@needs_the_tool
@pytest.mark.parametrize("op", ["layernorm", "flash_attention"])
def test_a_correct_kernel_is_clean(op):
    report = verify(gold(op), op, device="cuda", **ONLY)
    assert (report.verdict, report.reason, report.findings) == ("pass", None, [])
    assert len(report.gate("RES-01").notes) == len(sanitizer.TOOLS)


@pytest.mark.gpu
@needs_the_tool
def test_a_correct_warp_specialised_kernel_passes_with_a_note():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a Hopper GPU or a later one")
    report = verify(gold("relu") + SPECIALISED, "relu", device="cuda", **ONLY)
    assert report.verdict == "pass", report.feedback()
    assert any("hand_over are not counted" in note for note in report.gate("RES-01").notes)


@pytest.mark.parametrize(
    ("kernel", "path", "others", "counts"),
    [
        ("hand_over", "candidate.py", "", False),
        ("hand_over", "standard.py", "", False),
        ("outer", "kernels.py", "def outer(p):\n    candidate.hand_over(p)", False),
        ("looped", "kernels.py", "def looped(n):\n    for _ in tl.range(n, warp_specialize=True): pass", False),
        ("map_kernel", "candidate.py", "", True),
        ("plain", "kernels.py", "def plain(p):\n    plain(p)  # gl.warp_specialize(...)", True),
        ("hand_over", "cuda.cu", "this is not Python", True),
    ],
)
def test_a_race_counts_unless_its_triton_kernel_specialises_warps(kernel, path, others, counts):
    log = f"""\
========= Error: Race reported between Read access at {kernel}+0x150 in {path}:2
=========     and Write access at {kernel}+0x680 in {path}:27 [48 hazards]
=========
========= Invalid __shared__ read of size 16 bytes
=========     at {kernel}+0x170 in {path}:2
"""
    incidents, unjudged = sanitizer.parse(log, gold("relu") + SPECIALISED, {"package/kernels.py": others})
    assert [incident.kind for incident in incidents] == ["nondeterministic"] * counts + ["out_of_bounds"]
    assert unjudged == (set() if counts else {kernel})


def test_the_tools_output_gives_one_incident_for_each_place():
    block = """\
========= Invalid __global__ read of size 16 bytes
=========     at map_kernel+0x170 in candidate.py:{line}
=========     by thread ({thread},0,0) in block (1,0,0)
=========
"""
    log = "".join(block.format(line=line, thread=at) for at, line in enumerate((17, 17, 18)))
    incidents = sanitizer.parse(f"========= COMPUTE-SANITIZER\nthe candidate prints\n{log}", "", {}).incidents
    assert [(incident.kind, incident.line) for incident in incidents] == [("out_of_bounds", 17), ("out_of_bounds", 18)]
    assert incidents[0].message.endswith("an invalid global read of size 16 bytes in map_kernel")


@pytest.mark.slow
def test_the_call_runs_under_the_tool_in_a_process_of_its_own(tmp_path, monkeypatch):
    """A script stands in for the tool, so that the child process is tested without a GPU too."""
    tool = tmp_path / "compute-sanitizer"
    tool.write_text('#!/bin/sh\nshift 8\n"$@"\necho "========= ERROR SUMMARY: 0 errors"\n')
    tool.chmod(0o755)
    monkeypatch.setattr(sanitizer, "program", lambda: str(tool))
    source = gold("relu") + "\nimport os\nassert os.environ['PYTORCH_NO_CUDA_MEMORY_CACHING'] == '1'\n"
    load = Load(("relu",), False, frozenset(), "cpu", "sm_90", "sm_90", 0, 60.0, "", False)
    assert sanitizer.run("memcheck", source, load, Invocation({"x": torch.ones(4, 8)}), 300) == ([], set())
