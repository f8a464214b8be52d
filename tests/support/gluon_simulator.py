"""Runs Gluon kernels on the CPU in tilelens's simulator, with what that lacks or gets wrong put right.

tilelens executes the kernel's own Python through Gluon's front end. Shared and tensor memory, their views,
the products, mbarriers and all arithmetic on registers are its own. This adapter supplies:

- bf16: conversions that round to nearest even, and the operands of products as numbers rather than bits;
- TMA copies that address memory by the descriptor's shape and strides, not by those of the tensor behind it;
- calls of `gluon.jit` helpers, `static_range`, `sum`, and constexpr parameters under postponed annotations;
- the register layouts of loads and elementwise results, which have no effect on any number;
- NaN in fresh shared and tensor memory, where tilelens has zeros;
- an error for a wait that would never end, where tilelens hangs;
- a fixed order for a producer warp, which runs as early as its waits allow.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from threading import Semaphore
from unittest.mock import patch

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from kgen_guard.emulator.formats import storage_type, stored, values
from kgen_guard.emulator.launch import emulated_launches
from kgen_guard.reference_kernels.native import levels, prepare

if triton.__version__.startswith(("3.6.", "3.9.")):
    pytest.skip("tilelens 3.1.1 runs on neither Triton 3.6 nor 3.9", allow_module_level=True)

# The front end first. Left to itself, tilelens imports it during a launch and so forgets which program is running.
import_module("tilelens.core.frontend.gluon")
tilelens = import_module("tilelens.core.simulation.gluon")


def number(scalar):
    """A scalar of the kernel or a constant, as an int."""
    scalar = getattr(scalar, "handle", scalar)
    return int(scalar.data.item() if isinstance(scalar, TensorHandle) else scalar)


def _laid_out(data, dtype, layout):
    return TensorHandle(data, dtype, {"gluon.layout": layout})


def _in_fp32(operand):
    return TensorHandle(values(operand).astype(np.float32), gl.float32)


class Descriptor(tilelens.TensorDescriptor):
    """A copy reads zeros outside the descriptor's shape, and writes nothing there."""

    def __init__(self, host):
        super().__init__(host.base, host.shape, host.strides, host.block_shape, host.layout, host.padding)
        memory = host.base.view(-1).view(torch.uint8).numpy()
        self.cells, self.itemsize = memory.view(storage_type(self.dtype)), host.base.itemsize

    @property
    def block_shape(self):
        """A list, as in the compiler."""
        return list(self._block_shape)

    @block_shape.setter
    def block_shape(self, sizes):
        self._block_shape = sizes

    def _overlap(self, at):
        """Which elements of a block lie inside, and their offsets. Addresses wrap round at 64 bits."""
        grid = np.ix_(
            *(np.arange(number(start), number(start) + size) for start, size in zip(at, self.block_shape, strict=True))
        )
        inside, offsets = np.ones(self.block_shape, bool), np.zeros(self.block_shape, np.uint64)
        for index, limit, stride in zip(grid, self.shape, self.strides, strict=True):
            inside &= (index >= 0) & (index < number(limit))
            offsets += index.astype(np.uint64) * np.uint64(number(stride) * self.itemsize)
        return inside, offsets[inside] // np.uint64(self.itemsize)

    def load_block(self, at):
        inside, offsets = self._overlap(at)
        block = np.zeros(self.block_shape, self.cells.dtype)
        block[inside] = self.cells[offsets]
        return block

    def store_block(self, at, block):
        inside, offsets = self._overlap(at)
        self.cells[offsets] = block[inside]


class Simulator(tilelens.Builder):
    """Each product and copy completes as it is issued."""

    def __init__(self):
        super().__init__()
        self.in_producer = False
        # Outside Triton's debug mode these checks assert nothing, and they take a quarter of the time.
        object.__setattr__(self.options, "sanitize_overflow", False)

    def program(self, kernel, arguments):
        kernel.fn(**arguments)

    def warp_specialize(self, partitions, **_):
        """The producer runs first, and again after each arrival, until it must wait. Only one side runs at a time."""
        (consume, consumed), (produce, produced) = partitions
        self._turns, self._consuming, self._producing = {False: Semaphore(0), True: Semaphore(0)}, True, True

        def producer():
            self._turns[True].acquire()
            try:
                produce(*produced)
            finally:
                self._producing = self.in_producer = False
                self._turns[False].release()

        with ThreadPoolExecutor(1) as thread:
            outcome = thread.submit(producer)
            try:
                self._change_sides()
                consume(*consumed)
            finally:
                self._consuming = False
                self._change_sides()
                outcome.result()

    def _change_sides(self):
        if self._producing:
            mine, self.in_producer = self.in_producer, not self.in_producer
            self._turns[not mine].release()
            self._turns[mine].acquire()

    def _has_fired(self, barrier, phase):
        state = self._barrier_state(barrier)
        return state.ready and state.phase == number(phase) & 1

    def _let_consumers_reach(self, barrier, phase):
        while self.in_producer and self._consuming and not self._has_fired(barrier, phase):
            self._change_sides()

    def _layout_from_source(self, source, args):
        """Where tilelens finds no layout for a result, any operand's will do."""
        operands = (arg.attr.get("gluon.layout") for arg in args if isinstance(arg, TensorHandle))
        layouts = (super()._layout_from_source(source, args), *operands)
        return next((x for x in layouts if x is not None and not isinstance(x, gl.AutoLayout)), layouts[0])

    def get_gluon_layout_from_tensor(self, handle):
        """tilelens keeps a tensor's layout through a reshape, even to another rank."""
        layout = super().get_gluon_layout_from_tensor(handle)
        fits = isinstance(layout, gl.AutoLayout) or layout.rank == handle.data.ndim
        return layout if fits else gl.AutoLayout()

    def cast_impl(self, source, target):
        if gl.bfloat16 not in (source.dtype.scalar, target.scalar):
            return super().cast_impl(source, target)
        return TensorHandle(stored(values(source), target.scalar), target.scalar)

    def binary_op(self, left, right, op):
        if left.dtype.scalar == gl.bfloat16:
            raise NotImplementedError("tilelens would compute with the bits of these bf16 values")
        return super().binary_op(left, right, op)

    def create_tcgen05_mma(self, a, b, *rest):
        return super().create_tcgen05_mma(_in_fp32(a), _in_fp32(b), *rest)

    def create_warpgroup_mma(self, a, b, *rest):
        return super().create_warpgroup_mma(_in_fp32(a), _in_fp32(b), *rest)

    def create_local_alloc(self, kind, value=None):
        return self._fresh(super().create_local_alloc(kind, value), value)

    def create_tmem_alloc(self, kind, value=None):
        return self._fresh(super().create_tmem_alloc(kind, value), value)

    def _fresh(self, memory, value):
        if value is None:
            memory.data.view(np.uint8).fill(0xFF)
        return memory

    def create_local_load(self, kind, tile):
        return _laid_out(super().create_local_load(kind, tile).data, tile.dtype, kind.gluon_layout)

    def create_tmem_load(self, kind, room):
        return _laid_out(super().create_tmem_load(kind, room).data, room.dtype, kind.gluon_layout)

    def create_mbarrier_arrive(self, barrier, *rest):
        super().create_mbarrier_arrive(barrier, *rest)
        if not self.in_producer:
            self._change_sides()

    def create_mbarrier_wait(self, barrier, phase, wanted, *_):
        self._let_consumers_reach(barrier, phase)
        if number(wanted) and not self._has_fired(barrier, phase):
            raise RuntimeError("this wait would never end")


def _reduce(function, x, axis):
    layout = x.type.layout if isinstance(x.type.layout, gl.AutoLayout) else gl.SliceLayout(axis, x.type.layout)
    total = function(x.handle.data, axis)
    assert x.dtype in (gl.float32, gl.float64)
    if not total.ndim:
        return gl.tensor(TensorHandle(total.reshape(1), x.dtype), x.dtype)
    return gl.tensor(_laid_out(total, x.dtype, layout), gl.distributed_type(x.dtype, list(total.shape), layout))


def _running_sum(x):
    return gl.tensor(_laid_out(np.cumsum(x.handle.data), x.dtype, x.type.layout), x.type)


def _as_gluon(name, *args):
    """For the Triton helpers that Gluon kernels call."""
    return getattr(gl, name)(*args)


def _slice(tile, start, length):
    """It is not marked as a builtin, so tilelens passes it over."""
    return tilelens.gluon_semantic.memdesc_slice(tile, int(start), int(length), 0)


@contextmanager
def simulated_launches(simulator):
    """Gluon kernels that are launched meanwhile run in `simulator`, and Triton kernels in the emulator."""

    def run(kernel, *args, grid, warmup, **options):
        interpreted = tilelens.GluonInterpretedFunction(kernel.fn, kernel.arg_names)
        interpreted.constexprs = {parameter.name for parameter in kernel.params if parameter.is_constexpr}
        interpreted.fn = lambda **arguments: simulator.program(kernel, arguments)
        named = {name: value for name, value in options.items() if name in kernel.arg_names}
        interpreted._call_args = lambda given, _: kernel.signature.bind(*given, **named).arguments
        with ExitStack() as stack, np.errstate(all="ignore"):
            for owner, name, value in (
                (tilelens, "gluon_builder", simulator),
                (tilelens, "gluon_semantic", tilelens.GluonSemantic(simulator)),
                (tilelens, "_descriptor_from_host", Descriptor),
                (JITFunction, "__call__", lambda helper, *args, **kwargs: helper.fn(*args, **kwargs)),
                (gl, "static_range", range),
                (gl, "warp_specialize", simulator.warp_specialize),
                (gl, "sum", partial(_reduce, np.sum)),
                (gl, "max", partial(_reduce, np.fmax.reduce)),
                (levels.narrowed, "fn", lambda x: x.to(gl.bfloat16)),
                (prepare.halved, "fn", lambda x: x.to(gl.float16)),
                (prepare.running_sum, "fn", _running_sum),
                (tl, "range", lambda stop, **hints: range(stop)),
                (tl, "condition", lambda condition, **hints: condition),
                *((tl, name, partial(_as_gluon, name)) for name in ("load", "minimum", "maximum", "where")),
                (gl.shared_memory_descriptor, "slice", _slice),
            ):
                stack.enter_context(patch.object(owner, name, value))
            interpreted.run(*args, grid=grid)

    with emulated_launches(), patch.object(GluonJITFunction, "run", run):
        yield
