"""Small kernels that pin the emulator to a GPU. `python tests/pins.py`, on a GPU, records pins.json afresh."""

import json
import math
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

RECORDED = Path(__file__).with_suffix(".json")
N = 32
NAN, INF = math.nan, math.inf
EDGES = [
    0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, -0.7, 3.14159, 1.00390625, 1.01171875, 1.00048828125, 7.0,
    -7.0, 20.0, -20.0, 88.0, -95.0, 300.0, 65519.0, 65521.0, 3e9, -3e38, 1e-40, -3e-6, 1e-20, INF, -INF, NAN,
]  # fmt: skip
INTEGERS = [0, 1, -1, 2, -2, 3, -3, 7, -7, 8, 31, 100, -100, 46341, 2**31 - 1, -(2**31) + 1] * 2
F32, F16, BF16, I32 = torch.float32, torch.float16, torch.bfloat16, torch.int32
EXACT, APPROXIMATE = 0.0, 4e-6
PINS = {}
"""For each name: a function from a launcher to a result, and the relative error that approximations explain."""


@triton.jit
def pairwise(x_ptr, y_ptr, out_ptr, scalar, count, FUNCTION: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out_ptr + at, FUNCTION(tl.load(x_ptr + at), tl.load(y_ptr + at), x_ptr + at, scalar, count))


def pin(*dtypes, out=None, error=EXACT):
    """The function gets x, y (the same values in another order), x's addresses, 0.1 and 5."""

    def register(function):
        jitted = triton.jit(function)
        for dtype in dtypes:

            def run(launch, dtype=dtype):
                x = torch.tensor(INTEGERS if dtype == I32 else EDGES, dtype=torch.float64).to(dtype)
                y = x[torch.arange(N) * 7 % N].roll(3)
                return launch(pairwise, (1,), x, y, torch.zeros(N, dtype=out or dtype), 0.1, 5, jitted, N)[2]

            PINS[f"{function.__name__} of {str(dtype)[6:]}"] = (run, error)
        return jitted

    return register


@pin(F32)
def to_bf16(x, y, p, s, n):
    return x.to(tl.bfloat16)


@pin(F32)
def to_fp16(x, y, p, s, n):
    return x.to(tl.float16)


@pin(F32)
def to_bf16_towards_zero(x, y, p, s, n):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


@pin(F32, out=I32)
def to_int32(x, y, p, s, n):
    return x.to(tl.int32)


@pin(F32, F16, BF16, I32)
def add(x, y, p, s, n):
    return x + y


@pin(F32, F16, BF16, I32)
def multiply(x, y, p, s, n):
    return x * y


@pin(F16, BF16, out=F32)
def times_a_literal(x, y, p, s, n):
    return x * 0.3


@pin(F32, BF16, out=F32)
def times_a_cast_argument(x, y, p, s, n):
    return x * s.to(x.dtype)


@pin(F32, F16, out=F32, error=APPROXIMATE)
def divide(x, y, p, s, n):
    return x / y


@pin(I32)
def floor_divide(x, y, p, s, n):
    return x // tl.where(y == 0, 5, y)


@pin(I32)
def remainder(x, y, p, s, n):
    return x % tl.where(y == 0, 5, y)


@pin(I32)
def shift(x, y, p, s, n):
    return (x >> 2) ^ (y << 3)


@pin(F32, F16, BF16)
def maximum(x, y, p, s, n):
    return tl.maximum(x, 0.25)


@pin(F32)
def minimum_keeping_nan(x, y, p, s, n):
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@pin(F32)
def clamp(x, y, p, s, n):
    return tl.clamp(x, -2.0, 3.0)


@pin(F32, out=I32)
def compare(x, y, p, s, n):
    return (x < y) * 1 + (x >= y) * 2 + (x == y).to(tl.int32) * 4 + (x != y).to(tl.int32) * 8


@pin(F32, BF16)
def largest(x, y, p, s, n):
    return tl.max(tl.where(x > 1000, 0.0, x))


@pin(I32)
def position_of_tied_largest(x, y, p, s, n):
    return tl.argmax(x, 0)


@pin(I32)
def running_sum(x, y, p, s, n):
    return tl.cumsum(x) - tl.cumsum(y, reverse=True)


@pin(I32)
def sort(x, y, p, s, n):
    return tl.sort(x)


@pin(F32, BF16)
def masked_load_without_other(x, y, p, s, n):
    return tl.load(p, mask=y > 0)


@pin(I32)
def loop_to_a_runtime_bound(x, y, p, s, n):
    for step in range(1, n, 2):
        x = x * 3 + step
    return x


@pin(I32, out=F32)
def philox(x, y, p, s, n):
    return tl.rand(n, x)


@pin(F32, error=1e-5)
def exp(x, y, p, s, n):
    return tl.exp(x)


@pin(F32, error=APPROXIMATE)
def exp2(x, y, p, s, n):
    return tl.exp2(x * 1.4)


@pin(F32, error=APPROXIMATE)
def log(x, y, p, s, n):
    return tl.log(x)


@pin(F32, error=APPROXIMATE)
def sqrt(x, y, p, s, n):
    return tl.sqrt(x)


@pin(F32, error=APPROXIMATE)
def rsqrt(x, y, p, s, n):
    return tl.rsqrt(x)


@pin(F32, error=1e-5)
def sigmoid(x, y, p, s, n):
    return tl.sigmoid(x)


@pin(F32, error=APPROXIMATE)
def erf(x, y, p, s, n):
    return tl.erf(x)


@pin(F32)
def floor(x, y, p, s, n):
    return tl.floor(x)


@pin(F32, error=APPROXIMATE)
def libdevice_tanh(x, y, p, s, n):
    return libdevice.tanh(x)


@pin(F32, error=APPROXIMATE)
def libdevice_expm1(x, y, p, s, n):
    return libdevice.expm1(x)


@pin(F32, error=APPROXIMATE)
def libdevice_log1p(x, y, p, s, n):
    return libdevice.log1p(x)


@pin(F32, error=APPROXIMATE)
def libdevice_pow(x, y, p, s, n):
    return libdevice.pow(x, 3.0)


@pin(F32)
def libdevice_round(x, y, p, s, n):
    return libdevice.round(x) + 2 * libdevice.rint(x * 0.5)


@triton.jit
def product(a_ptr, b_ptr, c_ptr, PRECISION: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(c_ptr + at, tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at), input_precision=PRECISION))


def _product(launch, dtype, precision):
    a, b = (((torch.arange(256.0).view(16, 16) * step % 97) / 97 + 0.1).to(dtype) for step in (13, 29))
    return launch(product, (1,), a, b, torch.zeros(16, 16), precision)[2][:2].flatten()


for _dtype, _precision in ((F32, None), (F32, "ieee"), (F32, "tf32x3"), (F16, None), (BF16, None)):
    _name = f"dot of {str(_dtype)[6:]}, {_precision or 'by default'}"
    PINS[_name] = (lambda launch, dtype=_dtype, precision=_precision: _product(launch, dtype, precision), 2e-6)


@triton.jit
def add_atomically(total_ptr, x_ptr, N: tl.constexpr):
    tl.atomic_add(total_ptr + tl.arange(0, N), tl.load(x_ptr + tl.arange(0, N)))


for _dtype in (F32, F16, BF16, I32):
    _terms = torch.tensor(INTEGERS if _dtype == I32 else EDGES, dtype=torch.float64).to(_dtype)
    PINS[f"atomic add of {str(_dtype)[6:]}"] = (
        lambda launch, x=_terms: launch(add_atomically, (300,), torch.zeros_like(x), x, N)[0],
        EXACT,
    )


def _on_gpu(kernel, grid, *args):
    args = [x.cuda() if isinstance(x, torch.Tensor) else x for x in args]
    kernel[grid](*args)
    return [x.cpu() for x in args if isinstance(x, torch.Tensor)]


if __name__ == "__main__":
    results = {name: " ".join(map(repr, run(_on_gpu).tolist())) for name, (run, _) in PINS.items()}
    origin = {"schema_version": 1, "gpu": torch.cuda.get_device_name(), "triton": triton.__version__}
    RECORDED.write_text(json.dumps({**origin, "results": results}, indent=1) + "\n", encoding="utf-8")
