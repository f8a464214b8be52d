"""The sentences that the page and the Markdown share. They are plain text, which each output escapes."""

from __future__ import annotations

from collections import Counter

from kgen_guard.evals.statistics import Estimate
from kgen_guard.reporting.records import Entry, Study

OUTCOMES = {
    "no_code": "no code",
    "no_kernel": "no kernel",
    "timed_out": "timed out",
    "provider_error": "provider failure",
}
_STOPS = {
    "round_limit": "at its round limit",
    "token_limit": "at its token limit",
    "time_limit": "at its time limit",
    "out_of_replies": "when the recorded replies ran out",
    "provider_error": "because the provider failed",
    "inconclusive": "because the verifier reached no verdict",
}
NOTHING = "\N{EN DASH}"


def outcome(name: str) -> str:
    return OUTCOMES.get(name, name)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percent(share: float) -> str:
    return f"{round(100 * share, 1) + 0.0:.1f}".replace("-", "\N{MINUS SIGN}")


def interval(estimate: Estimate) -> str:
    return f"[{percent(estimate.low)}, {percent(estimate.high)}]"


def estimated(estimate: Estimate | None) -> str:
    return NOTHING if estimate is None else f"{percent(estimate.value)} {interval(estimate)}"


def speed(entry: Entry) -> str:
    if entry.timing is None:
        return NOTHING
    return "suspect" if entry.speedup is None else f"{entry.speedup:.2f}\N{MULTIPLICATION SIGN}"


def title(study: Study) -> str:
    if study.kind == "loop":
        return f"Repair of {study.tasks[0]} by {_loop_model(study)}"
    if study.kind == "audit":
        return f"Audit of {count(len(study.attempts), 'kernel')} from {study.tasks[0]}"
    kinds = {score.model: score.scripted for score in study.scores}
    scripted, models = sum(kinds.values()), len(kinds)
    who = count(models, "scripted model" if scripted == models else "model")
    some = f" ({scripted} scripted)" if 0 < scripted < models else ""
    return f"Loose and strict checks of {who}{some} on {count(len(study.tasks), 'task')}"


def _loop_model(study: Study) -> str:
    label = study.tallies[0].label
    return "a scripted model" if label == "scripted" else label


def hardware(study: Study) -> str:
    name, target = study.conditions.hardware, study.conditions.target
    if name == "emulated":
        return f"{target or 'GPU'} emulated on a CPU"
    return f"{name}, target {target}" if target else name


def _any_scripted(study: Study) -> bool:
    return any(tally.scripted for tally in study.tallies)


def provenance(study: Study) -> str:
    """Ends each caption, so that it holds wherever it is pasted."""
    waived = f"Waived: {', '.join(study.conditions.waive)}." if study.conditions.waive else ""
    allowed = f"Allowed: {', '.join(study.conditions.allow)}." if study.conditions.allow else ""
    parts = [f"Hardware: {hardware(study)}.", waived, allowed, "" if study.finished else "Unfinished run."]
    return " ".join(filter(None, [*parts, "Scripted models are not language models." * _any_scripted(study)]))


def checks(study: Study) -> str:
    loose = f"Loose is allclose at the task's own shape, with tolerance {study.conditions.tolerance:g}"
    extra = len(study.conditions.extra_gates)
    gates = f"the twelve gates{f', {extra} more' if extra else ''} and the integrity check"
    return f"{loose}; strict is {gates}." if study.strict else f"{loose}."


def notices(study: Study) -> list[str]:
    loose = "" if study.strict else "Only the loose check ran, so a pass here says nothing about the gates."
    scripted = "Scripted models replay prepared kernels: their results describe no language model."
    return list(filter(None, [scripted * _any_scripted(study), loose, *study.notices]))


def lead(study: Study) -> str:
    """The result, in a sentence or three."""
    if study.kind == "loop":
        return _loop_lead(study)
    if len({tally.scripted for tally in study.tallies}) > 1:
        real = [tally for tally in study.tallies if not tally.scripted]
        opening = "Leaving the scripted models aside, the"
    else:
        real, opening = study.tallies, "The"
    judged, accepted = sum(tally.judged for tally in real), sum(tally.accepted for tally in real)
    rejected = sum(tally.loose_pass_strict_fail for tally in real)
    whose = "scripted " if any(tally.scripted for tally in real) else ""
    kernels = count(judged, f"final {whose}kernel" if study.plan else "judged kernel")
    text = f"{opening} loose check accepts {accepted:,} of {kernels}." if judged else f"{opening} run holds no verdict."
    if accepted and study.strict:
        text += f" The strict check rejects {rejected:,} of those ({percent(rejected / accepted)}%)."
    endings = sum((Counter(tally.outcomes) for tally in real), Counter[str]())
    nouns = {"provider_error": "provider failure", "inconclusive": "inconclusive run", "unusable": "unusable row"}
    apart = [count(number, nouns[name]) for name, number in sorted(endings.items()) if name in nouns]
    return f"{text} Counted apart: {', '.join(apart)}." if apart else text


def _loop_lead(study: Study) -> str:
    tally, attempt = study.tallies[0], next(iter(study.attempts), None)
    if attempt is not None and attempt.outcome == "pass":
        best = attempt.entries[attempt.deciding]
        text = f"The kernel of round {best.round} passed the {study.conditions.checks} check on two seeds."
    else:
        text = "No kernel passed." if study.finished else "No kernel has passed yet."
    if study.stop in _STOPS:
        text += f" The loop stopped {_STOPS[study.stop]}."
    if study.strict and tally.loose_pass_strict_fail:
        text += f" The loose check accepts {count(tally.loose_pass_strict_fail, 'kernel')} that the gates reject."
    return text


def method(study: Study) -> dict[str, str]:
    conditions, plan = study.conditions, study.plan
    versions = (", ".join(map(" ".join, each.versions.items())) for each in study.environments)
    facts = {
        "Checks": checks(study),
        "Hardware": hardware(study),
        "Tasks": ", ".join(study.tasks) if plan else "",
        "Left out": "; ".join(f"{name} ({why})" for name, why in plan.left_out.items()) if plan else "",
        "Attempts": f"{count(plan.samples, 'sample')} a task, up to {count(plan.rounds, 'round')} each" if plan else "",
        "Feedback": ", ".join(dict.fromkeys(score.feedback for score in study.scores)),
        "Seed": str(conditions.seed),
        "Fuzz probes": str(conditions.fuzz) if study.strict else "",
        "Waived": ", ".join(conditions.waive),
        "Allowed": ", ".join(conditions.allow),
        "Extra gates": ", ".join(conditions.extra_gates),
        "Sanitizer": "compute-sanitizer" if conditions.sanitize else "",
        "Versions": "; ".join(dict.fromkeys(filter(None, versions))),
    }
    return {term: text for term, text in facts.items() if text}
