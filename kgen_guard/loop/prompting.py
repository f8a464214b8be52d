"""Chooses and fills the next prompt. Each stands alone, so its size does not grow with the rounds."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton.language as tl

from kgen_guard.core.feedback import distinct_faults, fault_title, feedback, loose_shape
from kgen_guard.core.settings import Settings
from kgen_guard.core.speed_digest import speed_digest
from kgen_guard.core.text import one_line
from kgen_guard.gates import built_in_gates
from kgen_guard.loop.records import Feedback, Round, best_of
from kgen_guard.ops.base import Op
from kgen_guard.prompts import Prompts
from kgen_guard.toolchain.versions import library_versions

_LEDGER_ROUNDS = 8
_OFTEN_INVENTED = ("tanh", "pow", "log1p", "expm1", "round", "isnan", "isinf", "mean", "relu", "any", "all", "ones")
"""Functions that models write as `tl.NAME`. The notes list those that the installed Triton lacks."""


@dataclass(frozen=True)
class Prompt:
    text: str
    shared: int
    """How many characters at its start state the task, and so are the same in every round."""


def next_prompt(
    prompts: Prompts, op: Op, settings: Settings, rounds: Sequence[Round], told: Feedback = "strict"
) -> Prompt:
    """Render the next round's prompt. Unless `told` is strict, no template variable depends on the gates."""
    number = len(rounds) + 1
    rounds = () if told == "none" else rounds
    best = best_of(rounds) if told == "strict" else None
    last = next((round for round in rounds[::-1] if round.report), None)
    variables = dict(  # noqa: C408
        op=op.name,
        statement=op.statement(),
        entry=op.signature.entry_names[0],
        gates=[gate for gate in built_in_gates() if gate.id not in settings.waive],
        allow=sorted(settings.allowed),
        target=settings.target,
        chip=settings.chip,
        hardware=settings.hardware,
        emulated=settings.emulated,
        triton_version=library_versions()["triton"],
        torch_version=library_versions()["torch"],
        language=prompts.language,
        torch_layers=op.contract.torch_layers,
        is_backward=op.adjoint is not None,
        may_refuse=len(op.contract.dtypes) < 3 or not (op.contract.strided_inputs and op.contract.declared_ranges),
        absent=[name for name in _OFTEN_INVENTED if not hasattr(tl, name)],
        round=number,
        given=last is not None and last.given,
        ledger=[_ledger_line(round) for round in rounds if round.report][-_LEDGER_ROUNDS:] if told == "strict" else [],
        source=last and last.source,
        timing=last.timing if last and best else None,
        feedback=last and _why_rejected(last, rounds, told),
        lost=rounds[-1].outcome if rounds and rounds[-1] is not last else None,
        best_source=best and best.source,
        best_timing=best and best.timing,
        other_baselines=next((round.timing.other_baselines for round in rounds if round.timing), {}) if best else {},
        digest=speed_digest(best.timing, best.report) if best and best.timing and best.report else [],
    )
    text = prompts.render("speed" if best else "repair" if last else "write", **variables)
    task = prompts.render("task", **variables)
    return Prompt(text, shared=len(task) if text.startswith(task) else 0)


def _ledger_line(round: Round) -> str:
    """Sum up a round that got a report, so that the model does not try the same thing again."""
    assert round.report is not None
    if faults := distinct_faults(round.report.findings):
        first = faults[0][0]
        where = f" at {first.probe.describe()}" if first.probe else ""
        more = f", and {len(faults) - 1} more" if len(faults) > 1 else ""
        result = f"{fault_title(faults[0])}{where}{more}"
    elif round.timing and not round.timing.suspect:
        result = f"passed, {round.timing.candidate_ms:.4g} ms"
    else:
        result = "passed" if round.outcome == "pass" else "rejected"
    return one_line(f"Round {round.number}: {result}", 240)


def _why_rejected(last: Round, rounds: Sequence[Round], told: Feedback) -> str | None:
    *earlier, report = (round.report for round in rounds if round.report)
    if told == "strict":
        return feedback(report, last.source, earlier) if last.outcome == "fail" else None
    return f"The kernel fails the allclose test {loose_shape(report)}: {one_line(report.loose.message or '', 600)}"
