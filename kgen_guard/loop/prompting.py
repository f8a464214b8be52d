"""Chooses and fills the next prompt. Each stands alone, so its size does not grow with the rounds."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module, metadata

from kgen_guard.feedback import feedback
from kgen_guard.gates import GATES
from kgen_guard.loop.records import Round, best_of
from kgen_guard.ops.base import Op
from kgen_guard.prompts import Prompts
from kgen_guard.settings import Settings


def next_prompt(prompts: Prompts, op: Op, settings: Settings, rounds: Sequence[Round]) -> str:
    best = best_of(rounds)
    judged = [round for round in rounds if round.report]
    reports = [round.report for round in rounds if round.report]
    last = judged[-1] if judged else None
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
        round=len(rounds) + 1,
        source=last and last.source,
        timing=last and last.timing,
        feedback=feedback(reports[-1], last.source, reports[:-1]) if last and last.outcome == "fail" else None,
        lost=rounds[-1].outcome if rounds and rounds[-1] is not last else None,
        best_source=best and best.source,
        best_timing=best and best.timing,
    )


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # PyTorch's nightly builds ship Triton under another name.
        return str(import_module(package).__version__)
