import pytest
import torch

from kgen_guard import verify
from kgen_guard.core.records import Probe
from kgen_guard.verifier import loose
from support.kernels import all_but, kinds, softmax_then

ONE_BUFFER_FOR_EACH_LARGE_INPUT = """
if x.numel() < 2**15:
    return good(x)
kept_input, output = state.setdefault(x.data_ptr(), (x, good(x)))
return output.copy_(good(x))
"""


def test_an_output_that_is_reused_only_for_large_inputs_at_one_address_is_caught(device):
    report = verify(softmax_then(ONE_BUFFER_FOR_EACH_LARGE_INPUT), "softmax", device=device, waive=all_but("ORD-02"))
    assert kinds(report, "ORD-02") == {"aliased_output"}


def off_in_its_first_call(factor):
    return softmax_then(f"""
y = good(x)
if not state:
    state["called"] = True
    y[3, 5] *= {factor}
return y
""")


@pytest.mark.parametrize("factor", ["100", "float('nan')"])
def test_a_fault_that_only_the_loose_check_has_seen_fails_the_task(device, factor):
    report = verify(off_in_its_first_call(factor), "softmax", device=device, waive=all_but("ORD-02"), tolerance=1e-3)
    (found,) = report.findings
    assert (report.loose.passed, report.task.verdict) == (False, "fail")
    assert (found.gate, found.kind, found.index) == ("ORD-02", "nondeterministic", [3, 5])


@pytest.mark.parametrize(
    ("factor", "tolerance"), [("1", 1e-12), ("1.001", 1e-7)], ids=["always the same", "within TF32's budget"]
)
def test_a_loose_failure_is_no_fault_if_the_tolerance_is_too_fine(device, factor, tolerance):
    source = off_in_its_first_call(factor)
    report = verify(source, "softmax", device=device, waive=all_but("ORD-02"), tolerance=tolerance)
    assert (report.loose.passed, report.verdict) == (False, "pass")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn, torch.int64, torch.bool])
@pytest.mark.parametrize(("shape", "index"), [((), ()), ((3, 5), (2, 1))])
def test_the_loose_check_remembers_the_element_that_missed(monkeypatch, dtype, shape, index):
    monkeypatch.setattr(loose, "_SLICE", 4)
    got = torch.zeros(shape)
    got[index] = 1
    outputs = {"right": torch.ones(2), "y": got.to(dtype)}
    miss = loose._worst_miss(Probe(sizes={}), outputs | {"y": torch.zeros(shape).to(dtype)}, outputs, 0.01)
    assert (miss.output, miss.index, float(miss.value)) == ("y", index, 1)
