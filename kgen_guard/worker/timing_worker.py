"""The worker that times a candidate. The verifier asks for each trial, and chooses its values."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kgen_guard.sandbox import protocol
from kgen_guard.sandbox.protocol import NAN_POISON, Invocation, Observation, rolled
from kgen_guard.worker import outputs, profiling
from kgen_guard.worker.base import BaseWorker, invoke, new_outputs
from kgen_guard.worker.stopwatch import Stopwatch

_WARM_UP_CALLS = 3


class TimingWorker(BaseWorker):
    @torch.no_grad()
    def handle(self, request: protocol.TimingRequest) -> Observation:
        match request:
            case protocol.ListWeights(call):
                return self._list_weights(call)
            case protocol.WarmUp(call):
                self._warm_up(call)
            case protocol.StageTrial(inputs, shifts):
                if inputs:
                    self._copy_to_device(inputs)
                self._stage(shifts)
            case protocol.TimeTrial():
                return Observation(milliseconds=self._measure(), incidents=self._patch_guard.restore())
            case protocol.ProfileTrial():
                with self._as_candidate(), profiling.recording() as recorded:
                    invoke(self._function, self._call, self._staged, self._outputs)
                    torch.cuda.synchronize(self._device)
                launches, chip = profiling.launches_in(recorded), torch.cuda.get_device_properties(self._device)
                return Observation(profile=profiling.summarise(recorded.function_events, launches, chip))
            case protocol.SendOutputs():
                if incident := outputs.malformed(self._results):
                    return Observation(incidents=[incident])
                return Observation(outputs=[self._export(y, self._call) for y in self._results])
        return Observation()

    def _warm_up(self, call: Invocation) -> None:
        self._call = call
        self._copy_to_device(call.inputs)
        self._stopwatch = Stopwatch(self._device)
        with self._as_candidate():
            self._function = self._candidate.callable_for(call)
        for _ in range(_WARM_UP_CALLS):
            self._stage({})
            self._measure()

    def _copy_to_device(self, inputs: dict[str, Any]) -> None:
        self._inputs = {
            name: x.to(self._device, copy=True) if isinstance(x, Tensor) else x for name, x in inputs.items()
        }

    def _stage(self, shifts: Mapping[str, int]) -> None:
        self._results: list[Any] = []
        self._staged: dict[str, Any] = {}  # Frees the old inputs before the new ones are made.
        self._staged = rolled(self._inputs, shifts)
        self._outputs = new_outputs(self._call)
        for output in self._outputs:
            output.view(-1).view(torch.uint8).fill_(NAN_POISON)
        torch.cuda.synchronize(self._device)

    def _measure(self) -> float:
        """Time one call, in milliseconds. The outputs are copied at once, so a thread's later work earns nothing."""
        with self._as_candidate():
            result = self._stopwatch.run(lambda: invoke(self._function, self._call, self._staged, self._outputs))
            self._results = [y.clone() if type(y) is Tensor else y for y in outputs.flatten(result)]
        self._patch_guard.restore()
        return self._stopwatch.milliseconds()
