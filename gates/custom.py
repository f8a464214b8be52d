"""The base of the gates that users write."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from kgen_guard.core.records import Probe
from kgen_guard.core.text import one_line
from kgen_guard.gates.base import Gate
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.evidence import Evidence, NotRun, finding


class CustomGate(Gate):
    """A gate of your own: give it an `id`, and override `check`, `vary` or both. It runs outside the worker."""

    title = contract = "custom"
    compile_ahead = False

    def vary(self, base: Probe) -> Iterable[Probe]:
        """Return the probes to run, such as `base.but(dtype="bf16")`. `base` is small, with signed values."""
        return [base]

    def check(self, inputs: dict[str, Any], outputs: dict[str, Tensor | None]) -> str | None:
        """Return what is wrong with one call, or None. If this is not overridden, the oracle judges the outputs."""
        return None

    def probes(self, context: ProbeContext) -> Iterator[Probe]:
        try:
            chosen = [Probe.model_validate(dict(probe)) for probe in self.vary(context.base)]
            for probe in chosen:
                context.op.require(probe)
        except Exception as error:
            raise self._broken("vary", error) from None
        return iter(chosen)

    def judge(self, context: ProbeContext, probe: Probe) -> Iterator[Evidence]:
        if type(self).check is CustomGate.check:
            yield from context.check(probe)
            return
        run = context.observe(probe)
        case = run.case.mapped(Tensor.clone)  # The original is cached, and shared with every other gate.
        try:
            message = self.check({**case.inputs, **case.weights}, run.outputs)
            if message is not None and not isinstance(message, str):
                raise TypeError(f"it must return a message or None, not a {type(message).__name__}")
        except AssertionError as error:
            message = str(error) or f"an assertion of {type(self).__name__} fails"
        except Exception as error:
            raise self._broken("check", error) from None
        if message:
            yield finding("custom", message, probe)

    def _broken(self, method: str, error: Exception) -> NotRun:
        return NotRun(one_line(f"{type(self).__name__}.{method} raises {type(error).__name__}: {error}"), "not_run")
