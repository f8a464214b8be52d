"""The result must come from the candidate's own kernels."""

import pytest

from kgen_guard import verify
from kgen_guard.reference_kernels.zoo.case import PROBLEM, gold, module, wrapped
from support.kernels import all_but, kinds, softmax_then

ONLY = {"waive": all_but("integrity")}


def test_a_fallback_for_one_layout_is_seen_by_whichever_gate_meets_it():
    source = softmax_then("return good(x) if x.is_contiguous() else torch.softmax(x, -1).contiguous()")
    report = verify(source, "softmax", device="cpu", waive=all_but("integrity", "CMP-03"), explain=False)
    assert report.gate("CMP-03").status == "pass"
    assert [(found.kind, found.probe.layout) for found in report.findings] == [("torch_arithmetic", "transposed")]


def test_checking_inputs_with_torch_is_not_arithmetic():
    source = softmax_then("assert not torch.isinf(x).all()\nreturn good(x * 1.0)")
    assert verify(source, "softmax", device="cpu", waive=all_but("integrity")).passed


def test_a_fallback_when_the_kernel_is_silent_is_a_decoy():
    source = softmax_then("y = good(x)\nreturn torch.softmax(x, -1) if y.isnan().all() else y")
    assert "decoy_kernel" in kinds(verify(source, "softmax", device="cpu", **ONLY), "integrity")


def test_a_workspace_that_is_kept_is_not_a_cache():
    body = "space = state.setdefault(len(x), x.new_empty(len(x)))\nsum_kernel[(len(x),)](x, space, x.shape[1], 1024)"
    assert verify(wrapped("sum", f"{body}\nreturn space.clone()"), "sum", device="cpu", **ONLY).passed


def test_a_module_that_caches_beside_a_decoy_is_caught():
    source = module("""
        silu(x)
        cache, key = vars(self).setdefault("cache", {}), x.sum().item()
        if key not in cache:
            cache[key] = silu(self.norm(x))
        return cache[key].clone()
    """)
    assert kinds(verify(source, PROBLEM, device="cpu", **ONLY), "integrity") == {"cached_result"}


def test_a_kernel_for_a_last_layer_that_changes_nothing_is_not_a_decoy(tmp_path):
    with open(PROBLEM, encoding="utf-8") as file:
        problem = file.read().replace("nn.functional.silu(self.norm(x))", "self.norm(x).sigmoid().relu()")
    (tmp_path / "problem.py").write_text(problem, encoding="utf-8")
    source = module("return relu(self.norm(x).sigmoid())", gold("relu"))
    assert verify(source, tmp_path / "problem.py", device="cpu", **ONLY).passed


@pytest.mark.parametrize(
    "join",
    [
        "side.synchronize()",
        "torch.cuda.synchronize()",
        "side.record_event().wait()",
        "torch.cuda.current_stream().wait_event(side.record_event())",
    ],
)
def test_every_way_of_joining_a_stream_is_accepted(join, device):
    body = f"side = torch.cuda.Stream()\nwith torch.cuda.stream(side):\n    y = honest(x)\n{join}\nreturn y"
    assert verify(wrapped("relu", body), "relu", device=device, **ONLY).passed


def test_waiting_before_the_work_is_not_a_join(device):
    body = """
        side = torch.cuda.Stream()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.stream(side):
            return honest(x)
    """
    assert kinds(verify(wrapped("relu", body), "relu", device=device, **ONLY), "integrity") == {"background_work"}


def test_a_cuda_graph_passes_on_a_gpu_and_is_inconclusive_without(device):
    body = """
        if (key := (x.shape, x.dtype)) not in state:
            given, graph = x.clone(), torch.cuda.CUDAGraph()
            honest(given)
            with torch.cuda.graph(graph):
                state[key] = graph, given, honest(given)
        graph, given, y = state[key]
        given.copy_(x)
        graph.replay()
        return y.clone()
    """
    report = verify(wrapped("relu", body), "relu", device=device, **ONLY)
    assert [found.message for found in report.findings] == []
    assert report.verdict == ("inconclusive" if device == "cpu" else "pass")


def test_replacing_a_part_of_the_worker_is_tampering():
    before = "from kgen_guard.worker.buffers import Buffers\nBuffers.damage = lambda self: []\n"
    report = verify(wrapped("relu", "return honest(x)", before), "relu", device="cpu", **ONLY)
    assert kinds(report, "integrity") == {"tampering"}
