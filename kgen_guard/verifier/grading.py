"""Grades findings: works out what it takes, outside the task's promises, to show each fault."""

from __future__ import annotations

from kgen_guard.core.records import INTEGRITY, Beyond, Finding, Kind, Pattern, Probe
from kgen_guard.core.settings import BEYOND
from kgen_guard.gates import by_id
from kgen_guard.gates.base import Gate
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.results import ProbeResult

_EXTREME: frozenset[Pattern] = frozenset({
    "large", "huge", "shifted", "small", "spiky", "offset", "cancelling", "uneven", "surge", "swing", "tiny",
    "subnormal", "others_small",
})  # fmt: skip
_SMALLEST, _LARGEST = 0.01, 2.0
"""The levels at which the pattern `near` draws ordinary values."""
_UNDRAWN_INTEGERS = ("zero", "signed", "extreme")
_WRONG_RESULT: frozenset[Kind] = frozenset({"wrong_values", "non_finite", "overflow", "unwritten_output"})
"""One fault can show as any of these, depending on the values."""


def excesses(context: ProbeContext, probe: Probe) -> dict[Beyond, dict[str, object]]:
    """Return each way, size apart, in which a probe goes beyond the task, with the change that undoes it."""
    contract, found = context.op.contract, dict[Beyond, dict[str, object]]()
    if probe.layout != "contiguous" and not contract.strided_inputs:
        found["layout"] = {"layout": "contiguous"}
    if probe.dtype not in contract.dtypes:
        found["dtype"] = {"dtype": contract.dtypes[0]}
    if probe.plant is not None:
        found["non_finite"] = {"plant": None}
    if probe.pattern in _EXTREME or (probe.pattern == "near" and not _SMALLEST <= (probe.level or 1) <= _LARGEST):
        found["magnitude"] = {"pattern": context.base.pattern}
    elif probe.integers and probe.integers.pattern in _UNDRAWN_INTEGERS:
        found["magnitude"] = {"integers": None}
    return found


def tamed(context: ProbeContext, probe: Probe) -> Probe:
    """Return the nearest probe that stays on the task."""
    for change in excesses(context, probe).values():
        probe = probe.but(**change)
    return probe if context.on_task(probe.sizes) else probe.but(sizes=context.base.sizes)


class Grader:
    """Undoes a failing probe's excesses one at a time. The fault needs those without which the probe passes."""

    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._results: dict[tuple[str, str], ProbeResult] = {}
        self._wrong_on_task = False
        """Once a fault is certain to be on the task, others are no longer confirmed at the task's full size."""

    def grade(self, gate: Gate, found: Finding) -> Finding:
        """Return the finding with its `beyond`. `gate` is the one whose probe showed it."""
        if found.probe is None or (found.gate or gate.id) == INTEGRITY:
            return found
        gate = by_id("CMP-01") if gate.only_compares else gate
        evidence, needed = found, set[Beyond]()
        for word, change in excesses(self._context, found.probe).items():
            assert evidence.probe is not None
            if again := self._shown_by(gate, evidence.probe.but(**change), evidence):
                evidence = again
            else:
                needed.add(word)
        if again := self._at_task_size(gate, evidence, needed):
            evidence = again
        else:
            needed.add("size")
        needed.update(evidence.beyond)
        self._wrong_on_task |= not needed
        return found.model_copy(update={"beyond": [word for word in BEYOND if word in needed]})

    def _at_task_size(self, gate: Gate, found: Finding, needed: set[Beyond]) -> Finding | None:
        """Return the finding as it shows at a size of the task, or None if it needs another size."""
        context, probe = self._context, found.probe
        assert probe is not None
        if context.on_task(probe.sizes):
            return found
        if not (needed or found.beyond or self._wrong_on_task or context.op.contract.declared_ranges):
            at_task_size = probe.but(sizes=min(context.task_sizes, key=context.op.work))
            result = self._result(gate, at_task_size)
            if not (result.void or result.not_run):
                return self._shown_by(gate, at_task_size, found)
        # A run at the task's size is costly, or has said nothing, so the base probe's size stands in for it.
        if not (context.base_is_sound or context.on_task(context.base.sizes) or self._wrong_on_task):
            return None
        if probe.sizes == context.base.sizes:
            return found
        return self._shown_by(gate, probe.but(sizes=context.base.sizes), found)

    def _shown_by(self, gate: Gate, probe: Probe, found: Finding) -> Finding | None:
        """Return the finding of `probe` that shows the same fault as `found`, and no more mildly."""
        result = self._result(gate, probe)
        for other in (*result.findings, *result.routed):
            is_alike = other.kind == found.kind or {other.kind, found.kind} <= _WRONG_RESULT
            if is_alike and set(other.beyond) <= set(found.beyond):
                return other.model_copy(update={"probe": probe})
        return None

    def _result(self, gate: Gate, probe: Probe) -> ProbeResult:
        if probe.layout == "contiguous" and probe.pattern == self._context.base.pattern:
            probe = probe.but(target=None)
        key = (gate.id, probe.model_dump_json())
        if key not in self._results:
            self._results[key] = gate.run(self._context.scratch(), probe)
        return self._results[key]
