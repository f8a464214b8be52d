"""Compares outputs with the oracle's, and describes the worst miss."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kgen_guard.core.records import Finding, Kind
from kgen_guard.numerics import diagnosis
from kgen_guard.numerics.budget import THRESHOLD, Expected
from kgen_guard.numerics.derivation import ExpectedOutputs
from kgen_guard.numerics.oracle import Oracle
from kgen_guard.ops.base import Case, Op
from kgen_guard.ops.selections import Selection
from kgen_guard.ops.signature import TORCH_DTYPES
from kgen_guard.probing.evidence import finding, holds_poison
from kgen_guard.sandbox.protocol import NAN_POISON
from kgen_guard.toolchain.floats import is_fp8, rms, roundoff_of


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
    tolerance: float = 0.0,
    rows: slice | None = None,
) -> Comparison:
    """Score every output, and describe the worst if it fails. `rows` is the slice of the batch that is expected.

    A miss that is within `tolerance` of each output's scale is graded as a matter of precision.
    """
    worst: tuple[tuple[bool, float], str, Tensor, Tensor, Expected] | None = None
    wrong: list[str] = []
    right: list[str] = []
    for name, expected in expected_outputs.items():
        whole = outputs[name]
        if expected is None or whole is None or not whole.numel():
            continue
        observed = whole if rows is None else whole[rows]
        scores = expected.scores(observed)
        if not expected.value.is_floating_point() and (selection := op.selection(case)):
            scores = _by_value(selection, observed, expected.value, case)
        score = float(scores.max())
        if score > THRESHOLD:
            wrong.append(name)
        else:
            right.append(name)
        severity = (score > THRESHOLD and not _is_close(observed, expected, scores > THRESHOLD, tolerance), score)
        if worst is None or severity > worst[0]:
            worst = (severity, name, scores, observed, expected)
    if worst is None or not wrong:
        return Comparison(worst[0][1] if worst else 0.0)
    (is_severe, score), name, scores, observed, expected = worst
    bad = scores > THRESHOLD
    kind, message, cause = _classify(name, observed, expected, bad)
    if others := [other for other in wrong if other != name]:
        message += f". Also wrong: {', '.join(others[:8])}"
    if right:
        message += f". Right: {', '.join(right[:8])}"
    place = pinpoint(op, name, bad, observed, expected.value, scores, rows.start if rows else 0)
    beyond = [] if is_severe else ["precision"]
    found = finding(kind, message, case.probe, error_over_budget=score, cause=cause, beyond=beyond, **place)
    few = int(bad.sum()) <= max(4, bad.numel() // 50)
    return Comparison(score, found, may_be_chance=kind == "wrong_values" and (few or score < 3 * THRESHOLD))


def against_oracle(
    oracle: Oracle,
    case: Case,
    outputs: Mapping[str, Tensor | None],
    tf32: bool,
    tolerance: float,
    thorough: bool = False,
) -> Comparison:
    """Compare a case's outputs with the oracle's, in slices of the batch if it is large.

    A near miss is scored again with a better estimate of the noise, and so is a narrow pass where that is cheap.
    """
    if oracle.op.checker is not None:
        fault = oracle.op.checker(case, dict(outputs))
        return Comparison(0.0) if fault is None else Comparison(math.inf, finding("wrong_values", fault, case.probe))
    worst = Comparison(0.0)
    for rows, part, expected_outputs in oracle.pieces(case, tf32, thorough):
        result = compare(oracle.op, part, outputs, expected_outputs, tolerance, rows)
        narrow = THRESHOLD / 2 < result.score <= THRESHOLD and not oracle.is_large(case.probe)
        if (result.may_be_chance or narrow) and not thorough:
            return against_oracle(oracle, case, outputs, tf32, tolerance, thorough=True)
        if result.finding and not result.finding.beyond:
            return result
        worst = max(worst, result, key=lambda comparison: comparison.score)
    return worst


def _is_close(observed: Tensor, expected: Expected, bad: Tensor, tolerance: float) -> bool:
    """Return whether the bad elements are within `tolerance` of their own size plus the output's."""
    if not expected.value.is_floating_point() or is_fp8(expected.dtype):
        return False
    want = expected.value[bad]
    error = (observed.to(want.device, torch.float64)[bad] - want).abs_()
    return bool((error.isfinite() & (error <= tolerance * (want.abs_() + rms(expected.value)))).all())


def _by_value(selection: Selection, observed: Tensor, expected: Tensor, case: Case) -> Tensor:
    """Score indices by the values that they pick, since rounding may decide between values that are nearly equal.

    Values that the probe's dtype holds exactly leave nothing to rounding. A tie is then free only if torch says so.
    """
    dtype, best = TORCH_DTYPES[case.probe.dtype], selection.pick(expected)
    is_exact = bool((selection.source.to(dtype) == selection.source).all())
    if is_exact and selection.promises_first:
        return torch.where(observed == expected, 0.0, math.inf)
    allowed = 0 * best if is_exact else roundoff_of(dtype) * (best.abs() + rms(best))
    return Expected(best, best.dtype, allowed + torch.finfo(torch.float64).tiny).scores(selection.pick(observed))


def _classify(name: str, observed: Tensor, expected: Expected, bad: Tensor) -> tuple[Kind, str, str | None]:
    if observed.is_floating_point():
        if bool(expected.value[bad].isneginf().all()):
            message = f"{name} is not -inf where the reference's is, as under a mask or for an empty sequence"
            return "wrong_values", message, None
        # On a CPU, torch turns every NaN into the poison's bits when it casts to bf16.
        if (
            observed.dtype in (torch.float32, torch.float16, torch.float64)
            and int((holds_poison(observed, NAN_POISON) & bad).sum()) > bad.sum() / 2
        ):
            cause = "A store is missing, a mask or the grid is too small, or a sum starts from torch.empty."
            return "unwritten_output", f"{name} holds the NaN that fills unwritten and out-of-bounds memory", cause
        if not bool(observed.double()[bad].isfinite().all()):
            return "non_finite", f"{name} holds NaN or Inf where the true result is finite", None
    if not expected.value.is_floating_point():
        return "wrong_values", f"{name} is wrong", None
    error = rms(observed.double() - expected.value) / max(rms(expected.value.double()), 1e-300)
    size = f"by {error:.2g} in relative L2" if error < 1e30 else "where it should be zero"
    return (
        "wrong_values",
        f"{name} is wrong {size}",
        diagnosis.relation(observed.double(), expected.value.double(), bad),
    )
