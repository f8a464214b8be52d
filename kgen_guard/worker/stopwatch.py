"""The worker that times a candidate. The judge asks for each trial, and chooses its values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kgen_guard.sandbox.protocol import Call, Observation, rolled
from kgen_guard.worker import outputs
from kgen_guard.worker.host import Host, invoke

_WARM_UP_CALLS = 3
_FLUSH_BYTES = 256 * 2**20


class Stopwatch(Host):
    @torch.no_grad()
    def call(self, call: Call) -> Observation:
        if call.inputs:
            self._inputs = {
                name: x.to(self._device, copy=True) if isinstance(x, Tensor) else x for name, x in call.inputs.items()
            }
        if call.action == "warm":
            self._flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=self._device)
            with self._as_candidate():
                self._function = self._candidate.callable_for(call)
            for _ in range(_WARM_UP_CALLS):
                self._stage({})
                self._measure(call)
        elif call.action == "stage":
            self._stage(call.shifts)
        elif call.action == "time":
            return Observation(milliseconds=self._measure(call), incidents=self._patch_guard.restore())
        elif incident := outputs.malformed(self._results):
            return Observation(incidents=[incident])
        else:
            return Observation(outputs=[self._export(y, call) for y in self._results])
        return Observation()

    def _stage(self, shifts: Mapping[str, int]) -> None:
        self._results: list[Any] = []
        self._staged: dict[str, Any] = {}
        self._staged = rolled(self._inputs, shifts)
        torch.cuda.synchronize(self._device)

    def _measure(self, call: Call) -> float:
        """Milliseconds from a cold L2 cache until every stream of the device is idle again.

        The outputs are copied at once, so that work which a thread does after that earns nothing.
        """
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream, synchronize = torch.cuda.current_stream(self._device), torch.cuda.synchronize
        with self._as_candidate():
            end.record(stream)  # An event is created on first use, which takes time.
            self._flush.zero_()
            start.record(stream)
            result = invoke(self._function, call, self._staged)
            synchronize()
            end.record(stream)
            self._results = [y.clone() if type(y) is Tensor else y for y in outputs.flatten(result)]
        self._patch_guard.restore()
        return float(start.elapsed_time(end))
