"""Chooses and fills the next prompt. Each stands alone, so its size does not grow with the rounds."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module, metadata

from kgen_guard.core.feedback import feedback
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.gates import GATES
from kgen_guard.loop.records import Feedback, Round, best_of
from kgen_guard.ops.base import Op
from kgen_guard.prompts import Prompts


def next_prompt(
    prompts: Prompts, op: Op, settings: Settings, rounds: Sequence[Round], told: Feedback = "strict"
) -> str:
    """Unless the feedback is strict, no variable depends on the gates, so no template can reveal their verdict."""
    number = len(rounds) + 1
    rounds = () if told == "none" else rounds
    best = best_of(rounds) if told == "strict" else None
    last = next((round for round in rounds[::-1] if round.report), None)
    return prompts.render(
        "speed" if best else "repair" if last else "write",
        op=op.name,
        statement=op.statement(),
        entry=op.entry,
        gates=[gate for gate in GATES if gate.id not in settings.waive],
        allow=settings.allow,
        target=settings.target,
        hardware=settings.hardware,
        emulated=settings.emulated,
        triton_version=_version("triton"),
        torch_version=_version("torch"),
        round=number,
        source=last and last.source,
        timing=last.timing if last and best else None,
        feedback=last and _why_rejected(last, rounds, told),
        lost=rounds[-1].outcome if rounds and rounds[-1] is not last else None,
        best_source=best and best.source,
        best_timing=best and best.timing,
    )


def _why_rejected(last: Round, rounds: Sequence[Round], told: Feedback) -> str | None:
    *earlier, report = (round.report for round in rounds if round.report)
    if told == "strict":
        return feedback(report, last.source, earlier) if last.outcome == "fail" else None
    return f"The kernel fails the allclose test at the op's own shape: {one_line(report.loose.message or '', 600)}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # PyTorch's nightly builds ship Triton under another name.
        return str(import_module(package).__version__)
