"""One probe of a kernel, written out by `kgen-guard replay`. Run it with pytest."""

import importlib.util
import subprocess
import sys
from importlib.machinery import SourceFileLoader
from math import inf, nan  # noqa: F401
from pathlib import Path

import pytest

ABOUT = 'M=2 N=1, fp32, signed inputs: y is wrong by 0.18 in relative L2'
OPTIONS = ['--gate', 'CMP-01', '--probe', '{"sizes":{"M":2,"N":1},"pattern":"signed"}', '--seed', '0', '--target', 'sm_90']

# Each file's path from here, and its text at the time. That text is used only if the path leads nowhere.
FILES = [
    (
        'kernels/wrong.py',
        'import torch\n'
        'import triton\n'
        'import triton.language as tl\n'
        '\n'
        '\n'
        '@triton.jit\n'
        'def kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):\n'
        '    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)\n'
        '    x = tl.load(x_ptr + at, mask=at < n)\n'
        '    tl.store(y_ptr + at, tl.abs(x), mask=at < n)\n'
        '\n'
        '\n'
        'def relu(x):\n'
        '    x = x.contiguous()\n'
        '    y = torch.empty_like(x)\n'
        '    kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)\n'
        '    return y\n',
    ),
]


@pytest.fixture
def files(tmp_path):
    found = []
    for number, (path, text) in enumerate(FILES):
        file = Path(__file__).parent / path
        if not file.is_file():
            file = tmp_path / f"recorded_{number}.py"
            file.write_text(text, encoding="utf-8")
        found.append(str(file))
    return found


def test_under_its_gate(files):
    """Needs kgen-guard, and no GPU."""
    pytest.importorskip("kgen_guard")
    op = 'relu'
    command = [sys.executable, "-m", "kgen_guard", "replay", files[0], '--op', op, *OPTIONS]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


# A tensor is its values, dtype, strides and offset.
INPUTS = {'x': ([[0.9362977147102356], [-0.16573263704776764]], 'float32', [1, 1], 0)}
BY_KEYWORD = []
# An output is its true values, its dtype, and the error that each element may have.
OUTPUTS = [([[0.9362977147102356], [0.0]], 'float32', [[1.75710421264372e-06], [9.634218405652556e-07]])]


def test_values_with_torch_alone(files):
    """Needs a GPU, and no kgen-guard. It runs the kernel in this process, and checks only what it returns."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")

    def view(values, dtype, strides, offset):
        values = torch.tensor(values, dtype=getattr(torch, dtype), device="cuda")
        span = offset + 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides))
        places = torch.arange(span, device="cuda").as_strided(values.shape, strides, offset)
        memory = values.new_full((span,), nan if values.is_floating_point() else -1)
        memory[places] = values
        return memory.as_strided(values.shape, strides, offset)

    inputs = {name: view(*x) if isinstance(x, tuple) else x for name, x in INPUTS.items()}
    keywords = {name: inputs.pop(name) for name in BY_KEYWORD if name in inputs}
    spec = importlib.util.spec_from_loader("kernel", SourceFileLoader("kernel", files[0]))
    kernel = sys.modules["kernel"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kernel)
    results = getattr(kernel, 'relu')(*inputs.values(), **keywords)
    for result, expected in zip(results if isinstance(results, (tuple, list)) else [results], OUTPUTS, strict=True):
        if expected is None:
            assert result is None
            continue
        true, allowed = (torch.tensor(x, dtype=torch.float64) for x in expected[::2])
        assert (result.shape, result.dtype) == (true.shape, getattr(torch, expected[1]))
        assert ((result.cpu().double() - true).abs() <= allowed).all(), f"{result} should be {true}"
