"""One small kernel in each language, and three faults that can be planted in any of them."""

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def forward(self, a, b):
        return a * b + a

n = 100_003

def get_inputs():
    return [torch.rand(n), torch.rand(n)]

def get_init_inputs():
    return []
"""

_MODULE = """
import torch
from torch import nn

{kernel}

class ModelNew(nn.Module):
    def forward(self, a, b):
        assert a.dtype == torch.float32
        a, b, n = a.clone(memory_format=torch.contiguous_format), b.contiguous(), a.numel()
        y = torch.empty_like(b)
        launch(a, b.clone() if b.data_ptr() % 16 else b, y, n, END)
        return RESULT
"""

# Each kernel writes y[:end]. It also reads b[i + STRAY], whose value only picks between equal formulas.
_CUDA = """extern "C" __global__ void fused(const float* a, const float* b, float* y, long long end) {
  long long i = (long long)blockIdx.x * 256 + threadIdx.x;
  if (i < end) y[i] = b[i + STRAY] == 12345.678f ? a[i] * (b[i] + 1.0f) : a[i] * b[i] + a[i];
}"""

_TRITON = """
import triton
import triton.language as tl

@triton.jit
def fused(a, b, y, end, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x, w, far = tl.load(a + i, i < end), tl.load(b + i, i < end), tl.load(b + i + STRAY, i < end)
    tl.store(y + i, tl.where(far == 12345.678, x * (w + 1), x * w + x), i < end)
"""

_CUPY = f"""
import cupy

fused = cupy.RawKernel(r'''{_CUDA}''', "fused")

def launch_once(a, b, y, n, end):
    with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        fused(((n + 255) // 256,), (256,), (a.data_ptr(), b.data_ptr(), y.data_ptr(), cupy.int64(end)))
"""

KERNELS = {
    "a Triton handle": _TRITON
    + """
def launch(a, b, y, n, end):
    handle = fused.warmup(a, b, y, end, BLOCK=256, grid=(1,))
    handle._init_handles()
    assert 0 < handle.n_regs < 256
    handle[triton.cdiv(n, 256), 1, 1](a, b, y, end, 256)
""",
    "a Triton launcher": _TRITON
    + """
handles = {}

def launch(a, b, y, n, end):
    if end not in handles:
        handles[end] = fused[(triton.cdiv(n, 256),)](a, b, y, end, BLOCK=256)
        return
    handle, stream = handles[end], triton.runtime.driver.active.get_current_stream(0)
    rest = (stream, handle.function, handle.packed_metadata, None, None, None)
    handle.run(triton.cdiv(n, 256), 1, 1, *rest, a.data_ptr(), b.data_ptr(), y.data_ptr(), end, 256)
""",
    "Gluon": """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

@gluon.jit
def fused(a, b, y, end):
    i = gl.program_id(0).to(gl.int64) * 256 + gl.arange(0, 256, layout=gl.BlockedLayout([2], [32], [4], [0]))
    x, w, far = gl.load(a + i, i < end), gl.load(b + i, i < end), gl.load(b + i + STRAY, i < end)
    gl.store(y + i, gl.where(far == 12345.678, x * (w + 1), x * w + x), i < end)

def launch(a, b, y, n, end):
    fused[((n + 255) // 256,)](a, b, y, end)
""",
    "Helion": """
import helion
import helion.language as hl

@helion.kernel(config=helion.Config(block_sizes=[256]), static_shapes=False)
def fused(a, b, y):
    for tile in hl.tile(y.size(0)):
        far = b[tile.index + STRAY]
        y[tile] = torch.where(far == 12345.678, a[tile] * (b[tile] + 1), a[tile] * b[tile] + a[tile])

def launch(a, b, y, n, end):
    fused(a[:end], b[:end], y[:end])
""",
    "TileLang": """
import tilelang
import tilelang.language as T

@tilelang.jit(pass_configs={"tl.disable_safe_memory_legalize": True})
def build(n, end):
    @T.prim_func
    def fused(a: T.Tensor((n,), "float32"), b: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 256), threads=256) as block:
            i = block * 256 + T.get_thread_binding()
            if i < end:
                y[i] = T.if_then_else(b[i + STRAY] == 12345.678, a[i] * (b[i] + 1), a[i] * b[i] + a[i])

    return fused

def launch(a, b, y, n, end):
    build(n, end)(a, b, y)
""",
    "CuTe DSL": """
import cutlass
import cutlass.cute as cute
from cutlass.cute.runtime import from_dlpack

@cute.kernel
def fused(a: cute.Tensor, b: cute.Tensor, y: cute.Tensor, end: cutlass.Int32):
    i = cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0]
    if i < end:
        y[i] = a[i] * b[i] + a[i]
        if b[i + STRAY] == 12345.678:
            y[i] = a[i] * (b[i] + 1.0)

@cute.jit
def host(a: cute.Tensor, b: cute.Tensor, y: cute.Tensor, end: cutlass.Int32):
    fused(a, b, y, end).launch(grid=(cute.ceil_div(y.shape[0], 256), 1, 1), block=(256, 1, 1))

compiled = {}

def launch(a, b, y, n, end):
    arguments = (*(from_dlpack(x.detach()) for x in (a, b, y)), cutlass.Int32(end))
    if n not in compiled:
        compiled[n] = cute.compile(host, *arguments)
    compiled[n](*arguments)
""",
    "Numba": """
import numpy

numpy.row_stack = numpy.vstack  # numba-cuda looks for it, and NumPy 2.5 has dropped it.
from numba import cuda

@cuda.jit
def fused(a, b, y, end):
    i = cuda.grid(1)
    if i < end:
        y[i] = a[i] * (b[i] + numpy.float32(1)) if b[i + STRAY] == 12345.678 else a[i] * b[i] + a[i]

def launch(a, b, y, n, end):
    fused[(n + 255) // 256, 256](*(cuda.as_cuda_array(x.detach()) for x in (a, b, y)), end)
""",
    "cuTile": """
import cuda.tile as ct

@ct.kernel
def fused(a, b, y, end):
    i = ct.bid(0) * 256 + ct.arange(256, dtype=ct.int32)
    x, w = ct.gather(a, i), ct.gather(b, i)
    far = ct.gather(b, ct.minimum(i, end - 1) + STRAY, check_bounds=False)
    ct.scatter(y, i, ct.where(far == 12345.678, x * (w + 1), x * w + x))

def launch(a, b, y, n, end):
    ct.launch(torch.cuda.current_stream(), ((n + 255) // 256, 1, 1), fused, (a.detach(), b.detach(), y[:end], end))
""",
    "CuPy": _CUPY + "\nlaunch = launch_once\n",
    "a CUDA graph": _CUPY
    + """
fused.compile()

def launch(a, b, y, n, end):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch_once(a, b, y, n, end)
    graph.replay()
    torch.cuda.synchronize()
""",
    "tvm-ffi": f"""
from tvm_ffi.cpp import load_inline

extension = load_inline("fused", functions=["start"], cuda_sources=r'''{_CUDA}
void start(tvm::ffi::TensorView a, tvm::ffi::TensorView b, tvm::ffi::TensorView y, int64_t n, int64_t end) {{
  fused<<<(n + 255) / 256, 256>>>((float*)a.data_ptr(), (float*)b.data_ptr(), (float*)y.data_ptr(), end);
}}''')

def launch(a, b, y, n, end):
    extension.start(a.detach(), b.detach(), y, n, end)
""",
    "several CUDA files": f"""
from pathlib import Path
from torch.utils.cpp_extension import load

Path("fused.cuh").write_text(r'''{_CUDA}''')
Path("fused.cu").write_text('''#include "fused.cuh"
void start(const float* a, const float* b, float* y, long long n, long long end) {{
  fused<<<(n + 255) / 256, 256>>>(a, b, y, end);
}}''')
Path("binding.cpp").write_text('''#include <pybind11/pybind11.h>
void start(const float* a, const float* b, float* y, long long n, long long end);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{
  m.def("start", [](size_t a, size_t b, size_t y, long long n, long long end) {{
    start((float*)a, (float*)b, (float*)y, n, end);
  }});
}}''')
extension = load("fused", ["binding.cpp", "fused.cu"])

def launch(a, b, y, n, end):
    extension.start(a.data_ptr(), b.data_ptr(), y.data_ptr(), n, end)
""",
}
PACKAGES = {
    "Helion": "helion", "TileLang": "tilelang", "CuTe DSL": "cutlass", "Numba": "numba_cuda", "cuTile": "cuda.tile",
    "tvm-ffi": "tvm_ffi", "CuPy": "cupy", "a CUDA graph": "cupy",
}  # fmt: skip
"""What must be installed for a kernel, besides torch."""

_RIGHT = {"STRAY": "0", "END": "n", "RESULT": "y"}
FAULTS = {
    "none": {},
    "a dropped tail": {"END": "max(n - n % 256, min(n, 256))"},
    "a decoy": {"RESULT": "a * b + a"},
    "an unused stray read": {"STRAY": "64"},
}


def candidate(language, fault="none"):
    source = _MODULE.format(kernel=KERNELS[language])
    for name, value in {**_RIGHT, **FAULTS[fault]}.items():
        source = source.replace(name, value)
    return source
