"""The definitions of flashinfer-bench and SOL-ExecBench as ops."""

import json
import pickle

import pytest
import torch
from safetensors.torch import save_file

from kgen_guard import UsageError, verify
from kgen_guard.core.records import Integers, Probe
from kgen_guard.ops.loaders import OpRef, resolve_op
from support.formats import PAGED_KERNEL, PAGED_SUM, copied, definition, solution
from support.kernels import all_but, edited
from support.problems import saved

CPU = torch.device("cpu")
SMALL = {"batch_size": 2, "num_pages": 8, "num_kv_indices": 5}
RECORDED = {"kv_indptr": [0, 1, 5], "kv_indices": [7, 7, 0, 2, 1]}


def inputs(op, sizes, **fields):
    return op.build(Probe(sizes=sizes, dtype=op.contract.dtypes[0], **fields), CPU).inputs


def loaded(fields):
    return resolve_op(OpRef.of_problem(json.dumps(fields)))


def test_only_free_axes_vary_and_the_workloads_give_their_ranges():
    op = resolve_op(PAGED_SUM)
    assert {name: axis.limit for name, axis in op.axes.items()} == dict.fromkeys(SMALL, 64)
    assert op.task_sizes == [{"batch_size": 6, "num_pages": 64, "num_kv_indices": 40}, SMALL]
    made = inputs(op, SMALL)
    assert (made["cache"].shape, made["cache"].dtype, made["scale"]) == ((8, 4, 16), torch.bfloat16, 0.5)
    assert "page_size = 4" in op.statement() and "may be empty" in op.statement()


@pytest.mark.parametrize("pattern", [None, "short", "empty"])
def test_offsets_and_page_tables_are_valid_at_every_size(pattern):
    op, integers = resolve_op(PAGED_SUM), pattern and Integers(input="kv_indptr", pattern=pattern)
    for seed, (axis, size) in enumerate((axis, size) for axis in op.axes for size in (1, 2, 13, 64)):
        sizes = op.resized(op.aligned, {axis: size})
        made = inputs(op, sizes, seed=seed, integers=integers)
        lengths, pages = made["kv_indptr"].diff(), made["kv_indices"].tolist()
        assert made["kv_indptr"][0] == 0 and lengths.min() >= 0 and lengths.sum() == sizes["num_kv_indices"]
        assert (lengths.min() == 0) == (pattern == "empty" and sizes["batch_size"] > 1)
        assert len(set(pages)) == len(pages) and set(pages) <= set(range(sizes["num_pages"]))


def recording(folder, tensors):
    """Return a trace folder's definition, whose one workload has recorded its integers."""
    sources = {name: {"type": "safetensors", "path": "./blob/w.safetensors", "tensor_key": name} for name in RECORDED}
    workload = {"uuid": "w", "axes": SMALL | {"len_indptr": 3}, "inputs": sources}
    trace = {"definition": "paged_sum_ps4_d16", "workload": workload}
    saved(folder, json.dumps(trace), "workloads/sum/paged_sum_ps4_d16.jsonl")
    blob = saved(folder, "version https://git-lfs.github.com/spec/v1\n", "blob/w.safetensors")
    if tensors:
        save_file({name: torch.tensor(values, dtype=torch.int32) for name, values in tensors.items()}, blob)
    return saved(folder, json.dumps(definition()), "definitions/sum/paged_sum_ps4_d16.json")


def test_recorded_tensors_are_the_tasks_own_inputs(tmp_path):
    made = inputs(resolve_op(recording(tmp_path, RECORDED)), SMALL)
    assert {name: made[name].tolist() for name in RECORDED} == RECORDED


def test_a_recording_that_is_absent_is_noted_and_one_that_does_not_fit_is_refused(tmp_path):
    assert "only Git LFS pointers" in resolve_op(recording(tmp_path / "a", None)).warnings[0]
    with pytest.raises(UsageError, match=r"line 1: w.safetensors holds kv_indptr as \[2\]"):
        resolve_op(recording(tmp_path / "b", RECORDED | {"kv_indptr": [0, 5]}))


def test_expression_axes_and_an_input_function_are_followed():
    op = loaded({
        "name": "halves",
        "axes": {"n": {"type": "var"}, "twice": {"type": "expr", "expression": "2 * n"}},
        "inputs": {"x": {"shape": ["twice"], "dtype": "float32"}, "order": {"shape": ["n"], "dtype": "int64"}},
        "outputs": {"y": {"shape": ["n"], "dtype": "float32"}},
        "custom_inputs_entrypoint": "make",
        "reference": "import torch\n"
        "def make(axes, device): return {'order': torch.arange(axes['n'], device=device).flip(0)}\n"
        "def run(x, order): return x[::2][order]\n",
    })  # fmt: skip
    made = inputs(op, {"n": 3})
    assert (made["x"].shape, made["order"].tolist()) == ((6,), [2, 1, 0])


@pytest.mark.slow
def test_workloads_that_would_take_too_long_are_thinned_with_a_note(tmp_path):
    sizes = [{"batch_size": n, "len_indptr": n + 1, "num_pages": 9000, "num_kv_indices": n} for n in range(1000, 1040)]
    folder = copied(PAGED_SUM, tmp_path)
    saved(folder, "\n".join(json.dumps({"axes": axes}) for axes in sizes), "workload.jsonl")
    op = resolve_op(folder)
    run = sorted(sizes["batch_size"] for sizes in op.task_sizes)
    assert (run[0], run[-1]) == (1000, 1039) and op.warnings[0].startswith(f"{40 - len(run)} of the workloads'")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"type": "const", "value": 4', '"value": 4, "type": "const"').strip().encode(),
    ],
)
def test_files_as_people_save_them_give_the_same_op(tmp_path, resave):
    folder = copied(PAGED_SUM, tmp_path)
    for file in (folder / "definition.json", folder / "workload.jsonl"):
        file.write_bytes(resave(file.read_text()))
    assert OpRef.of(folder).files.digest == OpRef.of(PAGED_SUM).files.digest


def test_sorted_keys_leave_the_order_of_the_arguments_and_results_alone():
    fields = definition()
    fields["reference"] = edited(fields["reference"], ("return output", "return output, lengths.diff()"))
    fields["reference"] = edited(fields["reference"], ("    output = ", "    lengths = kv_indptr\n    output = "))
    fields["outputs"] = {"lengths": {"shape": ["batch_size"], "dtype": "int32"}, **fields["outputs"]}
    fields["inputs"] = dict(reversed(fields["inputs"].items()))
    op = loaded(fields)
    assert list(inputs(op, SMALL)) == ["cache", "kv_indptr", "kv_indices", "scale"]
    assert list(op.signature.outputs) == ["output", "lengths"]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("definition.json", '"name"', '"op_type": "sampling", "name"', "paged_sum_ps4_d16 is a sampling op"),
        ("definition.json", '"value": 4}', '"value": 4,}', "line 9: not valid JSON"),
        ("definition.json", ', "value": 4', "", "axes.page_size.value: field required"),
        ("definition.json", '"head_dim"], "dtype"', '"width"], "dtype"', "inputs.cache.shape: there is no axis width"),
        ("definition.json", '"int32"', '"int4"', "inputs.kv_indptr.dtype: int4 is not supported"),
        ("definition.json", '"kv_indices": {', '"ids": {', "inputs.ids: nothing says which integers it may hold"),
        ("workload.jsonl", '"len_indptr": 7', '"len_indptr": 6', "line 2: axes.len_indptr: the definition makes it 7"),
        ("workload.jsonl", '"num_pages": 8', '"num_pages": "many"', "line 1: axes.num_pages: input should be"),
        ("reference.py", "* scale", "* scales", "at line 9 of the reference: NameError"),
        ("reference.py", "return output", "return output[:, :1]", r"returns output in the shape \[\d+, 1\]"),
    ],
)
def test_an_unusable_file_is_refused_with_its_place_and_cause(tmp_path, file, old, new, message):
    with pytest.raises(UsageError, match=message):
        resolve_op(copied(PAGED_SUM, tmp_path, file, (old, new)))


def test_workloads_that_are_saved_as_one_array_are_refused_as_such(tmp_path):
    file = copied(PAGED_SUM, tmp_path) / "workload.jsonl"
    file.write_text(json.dumps([json.loads(line) for line in file.read_text().splitlines()], indent=2))
    with pytest.raises(UsageError, match="holds a JSON array, but must have one workload on each line"):
        resolve_op(file.parent)


def test_a_definition_travels_to_another_process_without_its_files(tmp_path):
    folder = copied(PAGED_SUM, tmp_path)
    sent = pickle.dumps(OpRef.of(str(folder)))
    folder.rename(tmp_path / "gone")
    assert SMALL in resolve_op(pickle.loads(sent)).task_sizes


@pytest.mark.slow
def test_a_solution_that_takes_its_output_passes(tmp_path, device):
    into = edited(PAGED_KERNEL, ("kv_indices, scale):", "kv_indices, scale, output):"), ("output = torch", "# "))
    path = saved(tmp_path, solution("into", {"main.py": into}, destination_passing_style=True), "solution.json")
    assert verify(path, PAGED_SUM, device=device, fuzz=1).passed


@pytest.mark.slow
def test_a_kernel_that_skips_empty_sequences_fails_although_no_workload_has_one(device):
    has_pages = "mask=(dims >= 0) & (tl.load(indptr_ptr + row) < tl.load(indptr_ptr + row + 1))"
    wrong = edited(PAGED_KERNEL, ("0) * scale)", f"0) * scale, {has_pages})"))
    report = verify(wrong, PAGED_SUM, device=device, waive=all_but("CMP-01"), explain=False, fail_fast=True)
    assert report.loose.passed and report.task.verdict == "fail"
    assert report.findings[0].probe.integers == Integers(input="kv_indptr", pattern="empty")
