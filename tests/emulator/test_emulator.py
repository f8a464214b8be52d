"""The emulator against known answers. With a GPU, the same kernels must give the same answers there."""

import json
import math

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.compiler.errors import CompilationError
from triton.language.extra import libdevice

from kgen_guard.core.chips import CHIPS
from kgen_guard.emulator import operators
from kgen_guard.emulator.launch import Emulator
from kgen_guard.toolchain.compilation import Specialisation
from support import pins

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
NAN, INF = math.nan, math.inf


@pytest.fixture
def run(device):
    """Launches a kernel, and returns its tensor arguments afterwards."""
    emulator = Emulator(CHIPS["sm_90"])

    def launch(kernel, grid, *args, **kwargs):
        args = tuple(x.to(device, copy=True) if isinstance(x, torch.Tensor) else x for x in args)
        if device == "cpu":
            emulator.launch(Specialisation.bind(kernel, emulator.chip, args, kwargs), grid)
            assert emulator.stray_accesses == {}
        else:
            kernel[grid](*args, **kwargs)
        return [x.cpu() for x in args if isinstance(x, torch.Tensor)]

    return launch


def same(a, b):
    torch.testing.assert_close(a, torch.as_tensor(b, dtype=a.dtype), rtol=0, atol=0, equal_nan=True)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@triton.jit
def apply(x_ptr, y_ptr, function: tl.constexpr, N: tl.constexpr):
    tl.store(y_ptr + tl.arange(0, N), function(tl.load(x_ptr + tl.arange(0, N))))


@triton.jit
def identity(x):
    return x


@triton.jit
def square(x):
    return x * x


@triton.jit
def relu(x):
    return tl.maximum(x, 0.0)


@triton.jit
def strict_relu(x):
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def peak(x):
    return tl.zeros_like(x) + x.max()


@triton.jit
def tanh(x):
    return libdevice.tanh(x)


@triton.jit
def c_division(x):
    return x // 2 * 10 + x % 2


@triton.jit
def both(x):
    return tl.where(x > 0 and x < 3, 1, 0)


@triton.jit
def sums_from_the_end(x):
    return tl.cumsum(x, 0, reverse=True)


@triton.jit
def ascending(x):
    return tl.sort(x)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (relu, [NAN, -1.0, 2.0, -INF], [0.0, 0.0, 2.0, 0.0]),
        (strict_relu, [NAN, -1.0, 2.0, -INF], [NAN, 0.0, 2.0, 0.0]),
        (peak, [NAN, -1.0, 2.0, 1.0], [2.0] * 4),
        (tanh, [0.0, INF, -INF, NAN], [0.0, 1.0, -1.0, NAN]),
        (identity, [NAN, 1e20, -1e20, -2.7], [0, 2**31 - 1, -(2**31), -2]),
        (c_division, [-3, 3, -4, 0], [-11, 11, -20, 0]),
        (both, [0, 1, 2, 3], [0, 1, 1, 0]),
        (sums_from_the_end, [1, 2, 3, 4], [10, 9, 7, 4]),
        (ascending, [3.0, -1.0, 2.0, 0.0], [-1.0, 0.0, 2.0, 3.0]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_operations(run, function, x, expected):
    y = torch.zeros(4, dtype=torch.float32 if isinstance(expected[0], float) else torch.int32)
    x = torch.tensor(x, dtype=torch.float32 if isinstance(x[0], float) else torch.int32)
    same(run(apply, (1,), x, y, function, 4)[1], expected)


@triton.jit
def nearest_integer(x):
    return libdevice.float2int_rn(x)


@pytest.mark.parametrize(
    ("function", "source", "x", "target", "expected"),
    [
        (identity, torch.float32, [128.0, -129.0, 1e20, -1e20], torch.int8, [-128, 127, -1, 0]),
        (identity, torch.bfloat16, [127.0, 200.0, -128.0, NAN], torch.int8, [127, -56, -128, 0]),
        (identity, torch.float32, [256.0, 300.0, -5.0, INF], torch.uint8, [0, 44, 0, 255]),
        (identity, torch.float32, [4e4, -4e4, 2.9, NAN], torch.int16, [2**15 - 1, -(2**15), 2, 0]),
        (identity, torch.float32, [INF, -INF, -2.9, NAN], torch.int64, [2**63 - 1, -(2**63), -2, -(2**63)]),
        (identity, torch.float64, [1e20, -1e20, 2.9, NAN], torch.int32, [2**31 - 1, -(2**31), 2, -(2**31)]),
        (nearest_integer, torch.float32, [1e20, -1e20, 2.5, NAN], torch.int32, [2**31 - 1, -(2**31), 2, 0]),
    ],
)
def test_floats_that_an_integer_cannot_hold(run, function, source, x, target, expected):
    """The answers follow the PTX ISA's rules for `cvt`. For a byte, Triton converts to 16 bits and stores 8 of them."""
    _, y = run(apply, (1,), torch.tensor(x, dtype=source), torch.zeros(4, dtype=target), function, 4)
    assert y.tolist() == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_round_to_nearest_even_and_compute_on_values(run, dtype):
    x = normal(256)
    same(run(apply, (1,), x, x.to(dtype) * 0, identity, 256)[1], x.to(dtype))
    same(run(apply, (1,), x.to(dtype), x.to(dtype), square, 256)[1], x.to(dtype) * x.to(dtype))


@triton.jit
def product(a_ptr, b_ptr, c_ptr, PRECISION: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    tl.store(c_ptr + at, tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at).T, input_precision=PRECISION))


def test_fp32_products_are_tf32_unless_asked_otherwise(run):
    a, eye = torch.full((32, 32), 1 + 2**-10 + 2**-11 + 2**-20), torch.eye(32)
    same(run(product, (1,), a, eye, a, "ieee")[2], a)
    same(run(product, (1,), a, eye, a, None)[2], torch.full((32, 32), 1 + 2**-10))


def test_bf16_products_accumulate_in_fp32(run):
    a = normal(32, 32).bfloat16()
    torch.testing.assert_close(run(product, (1,), a, a, a.float(), None)[2], a.float() @ a.float().T)


@triton.jit
def diverging(counts_ptr, visits_ptr, limit):
    program = tl.program_id(0) + 5 * tl.program_id(1)
    tl.store(visits_ptr + program, tl.load(visits_ptr + program) + 1)
    if program >= limit:
        return
    total = 0
    for step in range(program, 3 * program, 2):
        if step.to(tl.int64) % 3 != 0:
            total += step
    tl.store(counts_ptr + program, total)


def test_programs_that_diverge_run_exactly_once(run):
    zeros = torch.zeros(100, dtype=torch.int32)
    counts, visits = run(diverging, (5, 20), zeros, zeros, 90)
    same(counts, [sum(s for s in range(p, 3 * p, 2) if s % 3) * (p < 90) for p in range(100)])
    same(visits, [1] * 100)


@triton.jit
def locked_increment(lock_ptr, total_ptr, tickets_ptr):
    tl.store(tickets_ptr + tl.program_id(0), tl.atomic_add(tickets_ptr + 8, 1))
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    tl.store(total_ptr, tl.load(total_ptr, volatile=True) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


def test_atomics_and_a_spin_lock(run):
    zero = torch.zeros(1, dtype=torch.int32)
    _, total, tickets = run(locked_increment, (8,), zero, zero, zero.repeat(9))
    assert (total.item(), sorted(tickets.tolist())) == (8, list(range(9)))


@triton.jit
def linear_recurrence(a, x, b, y):
    return a * b, x * b + y


@triton.jit
def scan_rows(decay_ptr, x_ptr):
    at = tl.program_id(0) * 32 + tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)[None, :]
    _, y = tl.associative_scan((tl.load(decay_ptr + at), tl.load(x_ptr + at)), 1, linear_recurrence)
    tl.store(x_ptr + at, y)


def test_a_scan_whose_operation_does_not_commute(run):
    decay, x = normal(12, 8), normal(12, 8).flip(0)
    expected = x.clone()
    for column in range(1, 8):
        expected[:, column] += expected[:, column - 1] * decay[:, column]
    torch.testing.assert_close(run(scan_rows, (3,), decay, x)[1], expected)


@triton.jit
def through_block_pointers(x_ptr, y_ptr, rows, columns):
    corner = (tl.program_id(0) * 4, 0)
    source = tl.make_block_ptr(x_ptr, (rows, columns), (columns, 1), corner, (4, 8), (1, 0))
    target = tl.make_block_ptr(y_ptr, (rows, columns), (columns, 1), corner, (4, 8), (1, 0))
    tile = tl.load(tl.advance(source, (1, 0)), boundary_check=(0, 1), padding_option="zero")
    tl.store(target, tile, boundary_check=(0, 1))


@pytest.mark.skipif(triton.__version__ >= "3.9", reason="Triton 3.9 has no block pointers")
def test_block_pointers(run):
    x = normal(7, 5)
    same(run(through_block_pointers, (2,), x, x, 7, 5)[1], torch.cat([x[1:], torch.zeros(1, 5)]))


@triton.jit
def through_descriptors(source, y_ptr, rows):
    target = tl.make_tensor_descriptor(y_ptr, [rows, 8], [8, 1], [4, 8])
    target.store([tl.program_id(0) * 4, 0], source.load([tl.program_id(0) * 4 + 1, 0]))


def test_tensor_descriptors():
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, y = normal(7, 8), torch.ones(7, 8)
    emulator, arguments = Emulator(CHIPS["sm_90"]), (TensorDescriptor.from_tensor(x, [4, 8]), y, 7)
    emulator.launch(Specialisation.bind(through_descriptors, emulator.chip, arguments, {}), (2,))
    same(y, torch.cat([x[1:], torch.zeros(1, 8)]))


@triton.jit
def overrun(y_ptr):
    tl.store(y_ptr + tl.arange(0, 8), 1.0)


def test_a_stray_store_is_reported_with_its_line_and_has_no_effect():
    emulator, memory = Emulator(CHIPS["sm_90"]), torch.zeros(8)
    short = torch.empty(0).set_(memory.untyped_storage()[:20])
    emulator.launch(Specialisation.bind(overrun, emulator.chip, (short,), {}), (1,))
    line = overrun.fn.__code__.co_firstlineno + 2
    assert emulator.stray_accesses == {
        (__file__, line): "in overrun, a store touches element 5 of y_ptr, which has 5 elements"
    }
    same(memory, [1.0] * 5 + [0.0] * 3)


@triton.jit
def breaks(y_ptr):
    for _ in range(4):
        break


def test_what_the_compiler_rejects_is_rejected(run):
    with pytest.raises(CompilationError):
        run(breaks, (1,), torch.zeros(1))
    with pytest.raises(RuntimeError, match="invalid argument"):
        run(overrun, (1, 65_536), torch.zeros(8))


EMULATOR = Emulator(CHIPS["sm_90"])
SHAPES = [(1,), (3,), (1, 4), (3, 2, 4), (3, 2, 1)]


@st.composite
def operands(draw):
    from kgen_guard.emulator.formats import stored
    from kgen_guard.emulator.tensors import as_tensor

    if draw(st.integers(0, 3)) == 0:
        return draw(st.sampled_from([3, -7, 2**40, 0.3, -2.5, 1e300, True]))
    dtype = draw(st.sampled_from([tl.int1, tl.int32, tl.int64, tl.uint32, tl.float32, tl.float16, tl.bfloat16]))
    numbers = (normal(*draw(st.sampled_from(SHAPES))) * 9).numpy()
    numbers += 2 * (numbers > 0) - 1
    return as_tensor(stored(abs(numbers) if dtype == tl.uint32 else numbers, dtype), dtype)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(sorted(operators._ON_ARRAYS)), operands(), operands())
def test_the_operator_shortcut_agrees_with_tritons_own_rules(name, left, right):
    import numpy as np

    with EMULATOR.language.installed(), np.errstate(all="ignore"):
        try:
            expected = operators.OPERATORS[name](left, right)
        except Exception:
            return
        for _ in range(2):
            result = EMULATOR.language.binary(name, left, right)
    if isinstance(expected, tl.tensor):
        assert result.type == expected.type
        np.testing.assert_array_equal(result.handle.data, expected.handle.data, strict=True)


@pytest.mark.parametrize("name", pins.PINS)
def test_results_are_those_recorded_on_a_gpu(run, name):
    function, error = pins.PINS[name]
    recorded = json.loads(pins.RECORDED.read_text(encoding="utf-8"))["results"][name]
    expected, result = torch.tensor([*map(float, recorded.split())], dtype=torch.float64), function(run).double()
    torch.testing.assert_close(result, expected, rtol=error, atol=error and 1e-44, equal_nan=True)
