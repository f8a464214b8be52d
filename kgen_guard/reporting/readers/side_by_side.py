"""Put several runs into one study, as the models of a comparison."""

import re
from collections import Counter
from collections.abc import Sequence

from kgen_guard.core.errors import UsageError
from kgen_guard.core.settings import Conditions
from kgen_guard.core.text import natural_order, one_line
from kgen_guard.reporting.readers.builder import tally
from kgen_guard.reporting.records import Attempt, Study, Tally

_COMPARED = {
    "hardware": "hardware", "target": "target", "tolerance": "the loose tolerance", "waive": "waivers",
    "allow": "allowances", "extra_gates": "extra gates", "fuzz": "fuzz probes", "sanitize": "the sanitizer",
    "min_own_share": "the least own share", "seed": "the seed",
}  # fmt: skip


def side_by_side(runs: Sequence[Study]) -> Study:
    """Return a study with a model for each audit, each model of a comparison, and each model that ran loops."""
    if len({run.conditions.checks for run in runs}) > 1:
        each = ", ".join(f"{run.run} is {run.conditions.checks}" for run in runs)
        raise UsageError(f"runs with different --checks cannot be compared: {one_line(each, 600)}")
    names = _numbered([_name_of(run) for run in runs])
    models = _models(runs, names)
    attempts = [attempt for group in models.values() for attempt in group]
    differences = {term: field for field, term in _COMPARED.items() if len(_values(runs, field)) > 1}
    notices = [f"The runs differ in {term}: {_by_run(runs, names, field)}." for term, field in differences.items()]
    if any(_tasks(group) != _tasks(attempts) for group in models.values()):
        notices.append("The models' kernels are not for the same tasks. Each rate is over that model's own kernels.")
    common = [notice for notice in runs[0].notices if all(notice in run.notices for run in runs)]
    notices += [f"All runs: {notice}" for notice in common]
    for name, run in zip(names, runs, strict=True):
        notices += [f"{name}: {notice}" for notice in run.notices if notice not in common]
    environments = [each for run in runs for each in run.environments]
    return Study(
        kind="runs",
        run=", ".join(names),
        tasks=sorted(_tasks(attempts), key=natural_order),
        conditions=_conditions(runs),
        differences=list(differences),
        environments=[each for at, each in enumerate(environments) if each not in environments[:at]],
        finished=all(run.finished for run in runs),
        notices=notices,
        gates={gate: title for run in runs for gate, title in run.gates.items()},
        tallies=[_tally_of(label, group, runs[0].strict) for label, group in models.items()],
        attempts=sorted(attempts, key=lambda attempt: natural_order(attempt.name)),
    )


def _name_of(run: Study) -> str:
    """Return the folder's name or, where an audit chose that itself, the name of the audited set."""
    return run.tasks[0] if run.kind == "audit" and re.fullmatch(r"audit-.*-[0-9a-f]{8}", run.run) else run.run


def _numbered(names: Sequence[str]) -> list[str]:
    """Make names distinct, by numbering their repeats."""
    taken: dict[str, None] = {}
    for given in names:
        name, number = given, 1
        while name in taken:
            number += 1
            name = f"{given} #{number}"
        taken[name] = None
    return list(taken)


def _models(runs: Sequence[Study], names: Sequence[str]) -> dict[str, list[Attempt]]:
    """Group the attempts by model. Only loops are pooled, since each is a single attempt."""
    groups: dict[tuple[str, str | None], list[Attempt]] = {}
    for name, run in zip(names, runs, strict=True):
        for each in run.tallies:
            key = (name if run.kind == "audit" else each.label, None if run.kind == "loop" else name)
            groups.setdefault(key, []).extend(run.attempts_of(each))
    uses = Counter(label for label, _ in groups)
    labels = _numbered([f"{label} in {name}" if uses[label] > 1 and name else label for label, name in groups])
    return {
        label: [
            attempt.model_copy(update={"model": label, "name": name})
            for attempt, name in zip(group, _numbered([attempt.name for attempt in group]), strict=True)
        ]
        for label, group in zip(labels, groups.values(), strict=True)
    }


def _tally_of(label: str, attempts: Sequence[Attempt], strict: bool) -> Tally:
    outcomes = Counter[str](attempt.outcome for attempt in attempts)
    final = [attempt.entries[attempt.deciding] for attempt in attempts if attempt.outcome in ("pass", "fail")]
    scripted = any(attempt.scripted for attempt in attempts)
    counted = tally(label, final, strict=strict, independent=True, scripted=scripted, no_kernel=outcomes["no_kernel"])
    return counted.model_copy(update={"outcomes": dict(outcomes)})


def _tasks(attempts: Sequence[Attempt]) -> set[str]:
    return {entry.op for attempt in attempts for entry in attempt.entries if entry.op}


def _values(runs: Sequence[Study], field: str) -> list[object]:
    return list(dict.fromkeys(getattr(run.conditions, field) for run in runs))


def _by_run(runs: Sequence[Study], names: Sequence[str], field: str) -> str:
    def shown(value: object) -> str:
        return (" and ".join(value) or "none") if isinstance(value, tuple) else str(value)

    return ", ".join(f"{shown(getattr(r.conditions, field))} in {name}" for name, r in zip(names, runs, strict=True))


def _conditions(runs: Sequence[Study]) -> Conditions:
    """Return the first run's conditions, with the hardware, waivers and allowances of all."""
    changes: dict[str, object] = {
        field: tuple(sorted({word for run in runs for word in getattr(run.conditions, field)}))
        for field in ("waive", "allow", "extra_gates")
    }
    changes["hardware"] = " and ".join(map(str, _values(runs, "hardware")))
    if len(_values(runs, "target")) > 1:
        changes["target"] = None
    return runs[0].conditions.model_copy(update=changes)
