"""Records what each simulated program does to shared memory, tensor memory and mbarriers, in order."""

import sys
from pathlib import Path

import numpy as np
from triton.experimental.gluon import language as gl

from support.gluon_hazards import Event, Region
from support.gluon_simulator import Simulator, number, tilelens


def _address(array):
    return array.__array_interface__["data"][0]


def _share(layout, memory):
    """What decides which warp touches an element, unless that is unknown or several warps hold one element."""
    if isinstance(layout, gl.DistributedLinearLayout):
        known = all(any(basis) for basis in layout.warp_bases)
    elif known := isinstance(layout, gl.NVMMADistributedLayout):
        known = (np.multiply(layout.warps_per_cta, (16, 8)) <= memory.data.shape).all()
    return (repr(layout), _address(memory.data), memory.data.shape, memory.data.strides) if known else None


class Recorder(Simulator):
    """`traces` has the events of each program that has run, and `kernels` its kernel's name."""

    def __init__(self):
        super().__init__()
        self.traces, self.kernels = [], []

    def program(self, kernel, arguments):
        self.traces.append([])
        self.kernels.append(kernel.fn.__name__)
        self._bodies, self._allocations, self._regions = {kernel.fn.__code__}, [], {}
        super().program(kernel, arguments)

    def warp_specialize(self, partitions, **options):
        self._bodies |= {function.fn.__code__ for function, _ in partitions}
        super().warp_specialize(partitions, **options)

    def _note(self, kind, reads=(), writes=(), signal=None, count=0, share=None):
        frame = sys._getframe()
        while frame.f_code not in self._bodies:
            frame = frame.f_back
        reads, writes = tuple(map(self._region, reads)), tuple(map(self._region, writes))
        location = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        signal = None if signal is None else self._region(getattr(signal, "handle", signal))
        self.traces[-1].append(Event(kind, reads, writes, signal, count, share, location, self.in_producer))

    def _region(self, memory):
        view = memory.data
        key = (_address(view), view.shape, view.strides)
        if key not in self._regions:
            (at,) = (at for at, (_, whole) in enumerate(self._allocations) if np.may_share_memory(view, whole))
            space, whole = self._allocations[at]
            cells, offset = np.zeros(whole.nbytes, bool), _address(view) - _address(whole)
            np.ndarray(view.shape, bool, cells, offset, view.strides).fill(True)
            bits = int.from_bytes(np.packbits(cells[:: whole.itemsize]).tobytes(), "little")
            self._regions[key] = Region(space, at, bits)
        return self._regions[key]

    def _fresh(self, memory, value):
        self._allocations.append(
            ("shared" if isinstance(memory, tilelens.SharedMemoryHandle) else "tensor", memory.data)
        )
        if value is not None:
            self._store(memory, value)
        return super()._fresh(memory, value)

    def _store(self, memory, value):
        self._note("store", writes=[memory], share=_share(value.attr.get("gluon.layout"), memory))

    def create_local_store(self, tile, value):
        self._store(tile, value)
        super().create_local_store(tile, value)

    def create_tmem_store(self, room, value, wanted):
        if number(wanted):
            self._store(room, value)
        super().create_tmem_store(room, value, wanted)

    def create_local_load(self, kind, tile):
        self._note("load", [tile], share=_share(kind.gluon_layout, tile))
        return super().create_local_load(kind, tile)

    def create_tmem_load(self, kind, room):
        self._note("load", [room], share=_share(kind.gluon_layout, room))
        return super().create_tmem_load(kind, room)

    def create_tcgen05_mma(self, a, b, room, adds, wanted, signals, signals_wanted, *rest):
        if number(wanted):
            self._note("tcgen05", [a, b], [room], count=number(adds))
            for signal, signal_wanted in zip(signals, signals_wanted, strict=True):
                if number(signal_wanted):
                    self._note("commit", signal=signal)
        super().create_tcgen05_mma(a, b, room, adds, wanted, signals, signals_wanted, *rest)

    def create_tcgen05_commit(self, signal, wanted, *rest):
        if number(wanted):
            self._note("commit", signal=signal)
        super().create_tcgen05_commit(signal, wanted, *rest)

    def create_warpgroup_mma(self, a, b, *rest):
        """Each result is new registers. Gluon's types let nothing but another product or a wait take them."""
        total = super().create_warpgroup_mma(a, b, *rest)
        self._allocations.append(("registers", total.data))
        self._note("wgmma", [x for x in (a, b) if isinstance(x, tilelens.SharedMemoryHandle)], [total])
        assert rest[-1], "only asynchronous products are modelled"
        return total

    def create_warpgroup_mma_wait(self, totals, pending):
        self._note("wgmma_wait", count=number(pending))
        self._note("load", totals)
        return super().create_warpgroup_mma_wait(totals, pending)

    def create_async_tma_copy_global_to_local(self, source, at, signal, tile, wanted, *rest):
        if number(wanted):
            self._note("copy_in", writes=[tile], signal=signal, count=source.block_type.nbytes)
        super().create_async_tma_copy_global_to_local(source, at, signal, tile, wanted, *rest)

    def create_async_tma_copy_local_to_global(self, target, at, tile):
        self._note("copy_out", [tile])
        super().create_async_tma_copy_local_to_global(target, at, tile)

    def create_async_tma_store_wait(self, pending, *_):
        self._note("store_wait", count=number(pending))

    def create_mbarrier_init(self, signal, arrivals):
        self._note("init", signal=signal, count=number(arrivals))
        super().create_mbarrier_init(signal, arrivals)

    def create_mbarrier_expect(self, signal, size):
        self._note("expect", signal=signal, count=number(size))
        super().create_mbarrier_expect(signal, size)

    def create_mbarrier_arrive(self, signal, *rest):
        self._note("arrive", signal=signal)
        super().create_mbarrier_arrive(signal, *rest)

    def create_mbarrier_wait(self, signal, phase, wanted, *_):
        """Whether it ends is left to the checker."""
        self._let_consumers_reach(signal, phase)
        if number(wanted):
            self._note("signal_wait", signal=signal, count=number(phase))

    def create_fence_async_shared(self, *_):
        self._note("fence")

    def create_barrier(self):
        self._note("barrier")

    def _unmodelled(self, *_):
        raise NotImplementedError("the trace has no event for this operation, so its hazards would go unseen")

    create_tmem_copy = create_tcgen05_mma_scaled = create_async_shared_store = _unmodelled
    create_async_copy_global_to_local = create_async_tma_reduce = _unmodelled
    create_async_tma_gather = create_async_tma_scatter = create_local_gather = create_local_scatter = _unmodelled
