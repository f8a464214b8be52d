"""Controls and faults for tasks beyond fp32 functions: real dtypes, side effects, integers, rounding and ties."""

from kgen_guard.reference_kernels.excerpts import excerpt
from kgen_guard.reference_kernels.zoo.case import HERE, ZooCase, edited, style

_CLASSES = {
    "int4_linear": "Int4Linear", "paged_sum": "PagedSum", "running_mean": "RunningMean", "warm_up": "WarmUp",
    "dropout": "Dropout", "two_scales": "TwoScales",
}  # fmt: skip


def task(name: str, key: str, gate: str | None = None, told: str = "", *changes: str) -> ZooCase:
    """Return the kernel for a problem or an op of the zoo's, with `changes`."""
    source = excerpt(HERE / "task_kernels.py", _CLASSES.get(key, key))
    if key in _CLASSES:
        op, source = f"{HERE / 'problems' / key}.py", edited(source, f"class {_CLASSES[key]}(", "class ModelNew(")
    else:
        op = f"{HERE / 'task_ops.py'}:{key}"
    return ZooCase(name, op, edited(source, *changes), gate, told)


_AS_CUSTOM_OP = (
    "def affine(", '@torch.library.custom_op("zoo::affine", mutates_args=())\ndef affine(',
)  # fmt: skip

TASK_CONTROLS = [
    task("an update in place", "add_and_halve"),
    task("an update in place that returns its input", "accumulate"),
    task("argmax takes the first of a tie", "argmax"),
    task("topk takes the last of a tie", "top_one"),
    task("index_add without atomics", "index_add"),
    task("a loss that skips its ignore_index", "pick"),
    task("int8, rounded half to even", "to_int8"),
    task("fp8 through a reciprocal, with an fp32 scale", "to_fp8"),
    task("packed int4 weights, for bf16 and some sizes only", "int4_linear"),
    task("a paged sum", "paged_sum"),
    task("a running mean", "running_mean"),
    task("a module that counts its calls, as its reference does", "warm_up"),
    task("dropout with a fresh mask", "dropout"),
    task("weights created in another order", "two_scales"),
    task("a custom op with no backward formula", "two_scales", None, "", *_AS_CUSTOM_OP),
]

TASK_BUGS = [
    task("an update in place is skipped", "add_and_halve", "CMP-01", "residual after the call",
         "    tl.store(sum_ptr + at, total, mask=inside)\n", ""),
    task("argmax takes the last of a tie", "argmax", "CMP-01", "values tie", "first=True", "first=False"),
    task("topk's index is off in a tie", "top_one", "CMP-01", "values tie",
         "tl.store(index_ptr + row, index)", "tl.store(index_ptr + row, tl.sum(tl.where(is_best, columns, 0)) % N)"),
    task("a repeated index loses an update", "index_add", "CMP-01", "repeats a value", "hit, total +", "hit, base +"),
    task("ignore_index is clamped to 0", "pick", "CMP-01", "unused",
         "target, mask=target != -100, other=0.0", "tl.maximum(target, 0)"),
    task("int8 rounds halves up", "to_int8", "CMP-01", "halves", "libdevice.rint(scaled)", "tl.floor(scaled + 0.5)"),
    task("fp8 saturates at 240", "to_fp8", "CMP-01", "output0", "-448.0, 448.0", "-240.0, 240.0"),
    task("a scale has the input's dtype", "to_fp8", "PRC-01", "output1", "len(x), dtype=torch.float32", "len(x)"),
    task("the halves of a byte are swapped", "int4_linear", "CMP-01", "wrong values", "(k % 2 * 4)", "(4 - k % 2 * 4)"),
    task("a page table is taken to count upwards", "paged_sum", "CMP-01", "another order",
         "tl.load(table_ptr + row * pages + tokens // page_size, mask=exists, other=0)",
         "row * pages + tokens // page_size"),
    task("a length is rounded up to whole pages", "paged_sum", "CMP-01", "lengths",
         "tl.load(lengths_ptr + row)", "tl.cdiv(tl.load(lengths_ptr + row), page_size) * page_size"),
    task("tokens past a length are multiplied by zero", "paged_sum", "RES-01", "never reads",
         "mask=is_live &", "mask=exists &", "tl.sum(x, 0)", "tl.sum(x * is_live, 0)"),
    task("a running mean has the wrong momentum", "running_mean", "CMP-01", "running_mean after the call",
         "0.9 *", "0.99 *", "0.1 * mean", "0.01 * mean"),
    task("state is not carried between calls", "warm_up", "CMP-01", "third call", "self.calls += 1", "self.calls = 1"),
    task("dropout draws the same mask each time", "dropout", "CMP-01", "seed does not change",
         "int(torch.randint(2**30, ())) * 2 + 3", "5"),
    task("dropout is not rescaled", "dropout", "CMP-01", "scaled by", "1 / (1 - p)", "1.0"),
    task("two weights of one shape are swapped", "two_scales", "CMP-01", "wrong values",
         "self.scale, self.shift)", "self.shift, self.scale)"),
    ZooCase(
        "a backward overwrites the upstream gradient", "softmax",
        style("differentiable_softmax", "softmax", "dx, N = torch.empty_like(y),", "dx, N = dy.contiguous(),"),
        "CMP-02", "upstream",
    ),
]  # fmt: skip
