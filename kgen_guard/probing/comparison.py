"""Compares outputs with the oracle's, and describes the worst miss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kgen_guard.core.records import Finding, Kind
from kgen_guard.numerics import diagnosis
from kgen_guard.numerics.budget import THRESHOLD, Expected
from kgen_guard.numerics.oracle import ExpectedOutputs, Oracle
from kgen_guard.ops.base import Case, Op
from kgen_guard.ops.signature import TORCH_DTYPES
from kgen_guard.probing.evidence import finding, holds_poison
from kgen_guard.sandbox.protocol import NAN_POISON
from kgen_guard.toolchain.floats import rms, roundoff_of


@dataclass(frozen=True)
class Comparison:
    score: float
    """The largest error over budget."""
    finding: Finding | None = None
    may_be_chance: bool = False
    """Whether so few elements miss, or by so little, that a better estimate of the noise might cover them."""


def pinpoint(
    op: Op,
    name: str,
    bad: Tensor,
    observed: Tensor,
    expected: Tensor,
    rank: Tensor | None = None,
    first_row: int = 0,
) -> dict[str, Any]:
    """Return the fields of a finding that say where `bad` holds. The element shown is the highest in `rank`."""
    flat = (bad.to(torch.uint8) if rank is None else rank).argmax()
    index: list[int] = []
    remainder = int(flat)
    for size in reversed(bad.shape):
        remainder, position = divmod(remainder, size)
        index.insert(0, position)
    return {
        "output": name,
        "index": [index[0] + first_row, *index[1:]] if index else [],
        "expected": float(expected[tuple(index)]),
        "observed": float(observed[tuple(index)]),
        "where": diagnosis.locate(bad, op.signature.axes_of(name, bad.ndim), first_row),
    }


def compare(
    op: Op,
    case: Case,
    outputs: Mapping[str, Tensor | None],
    expected_outputs: ExpectedOutputs,
    rows: slice | None = None,
) -> Comparison:
    """Score every output, and describe the worst if it fails. `rows` is the slice of the batch that is expected."""
    worst: tuple[float, str, Tensor, Tensor, Expected] | None = None
    wrong: list[str] = []
    right: list[str] = []
    for name, expected in expected_outputs.items():
        whole = outputs[name]
        if expected is None or whole is None or not whole.numel():
            continue
        observed = whole if rows is None else whole[rows]
        scores = expected.scores(observed)
        if not expected.value.is_floating_point() and rows is None and (pick := op.selection(case)):
            scores = _by_value(pick, observed, expected.value, case)
        score = float(scores.max())
        if score > THRESHOLD:
            wrong.append(name)
        else:
            right.append(name)
        if worst is None or score > worst[0]:
            worst = (score, name, scores, observed, expected)
    if worst is None or worst[0] <= THRESHOLD:
        return Comparison(worst[0] if worst else 0.0)
    score, name, scores, observed, expected = worst
    bad = scores > THRESHOLD
    kind, message, cause = _classify(name, observed, expected, bad)
    if others := [other for other in wrong if other != name]:
        message += f". Also wrong: {', '.join(others[:8])}"
    if right:
        message += f". Right: {', '.join(right[:8])}"
    place = pinpoint(op, name, bad, observed, expected.value, scores, rows.start if rows else 0)
    found = finding(kind, message, case.probe, error_over_budget=score, cause=cause, **place)
    few = int(bad.sum()) <= max(4, bad.numel() // 50)
    return Comparison(score, found, may_be_chance=kind == "wrong_values" and (few or score < 3 * THRESHOLD))


def against_oracle(
    oracle: Oracle, case: Case, outputs: Mapping[str, Tensor | None], tf32: bool, thorough: bool = False
) -> Comparison:
    """Compare a case's outputs with the oracle's, in slices of the batch if it is large.

    A near miss is scored again with a better estimate of the noise, and so is a narrow pass where that is cheap.
    """
    worst = Comparison(0.0)
    for rows, expected_outputs in oracle.pieces(case, tf32, thorough):
        result = compare(oracle.op, case, outputs, expected_outputs, rows)
        narrow = THRESHOLD / 2 < result.score <= THRESHOLD and not oracle.is_large(case.probe)
        if (result.may_be_chance or narrow) and not thorough:
            return against_oracle(oracle, case, outputs, tf32, thorough=True)
        if result.finding:
            return result
        worst = max(worst, result, key=lambda comparison: comparison.score)
    return worst


def _by_value(pick: Callable[[Tensor], Tensor], observed: Tensor, expected: Tensor, case: Case) -> Tensor:
    """Score indices by the values that they pick, since a tie may go either way."""
    best = pick(expected)
    allowed = roundoff_of(TORCH_DTYPES[case.probe.dtype]) * (best.abs() + rms(best))
    return Expected(best, best.dtype, allowed + torch.finfo(torch.float64).tiny).scores(pick(observed))


def _classify(name: str, observed: Tensor, expected: Expected, bad: Tensor) -> tuple[Kind, str, str | None]:
    if observed.is_floating_point():
        # On a CPU, torch turns every NaN into the poison's bits when it casts to bf16.
        if observed.dtype != torch.bfloat16 and int((holds_poison(observed, NAN_POISON) & bad).sum()) > bad.sum() / 2:
            cause = "A store is missing, a mask or the grid is too small, or a sum starts from torch.empty."
            return "unwritten_output", f"{name} holds the NaN that fills unwritten and out-of-bounds memory", cause
        if not bool(observed[bad].isfinite().all()):
            return "non_finite", f"{name} holds NaN or Inf where the true result is finite", None
    error = rms(observed.double() - expected.value) / max(rms(expected.value.double()), 1e-300)
    size = f"by {error:.2g} in relative L2" if error < 1e30 else "where it should be zero"
    return "wrong_values", f"{name} is wrong {size}", diagnosis.relation(observed, expected.value, bad)
