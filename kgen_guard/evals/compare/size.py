"""How large a comparison would be, worked out without a request or a verification."""

from __future__ import annotations

from typing import Literal

from kgen_guard.core.records import Record
from kgen_guard.core.settings import Settings
from kgen_guard.evals.compare.experiment import Experiment
from kgen_guard.loop.prompting import next_prompt


class ArmSize(Record):
    label: str
    scripted: bool
    attempts: int
    """Also the fewest requests."""
    most_requests: int
    first_input_tokens: int
    """Of every attempt's first prompt, at four characters each. A repair prompt adds a kernel and its feedback."""
    most_output_tokens: int | None
    """None if replies have no limit."""
    first_input_cost: float | None
    most_output_cost: float | None


class Size(Record):
    schema_version: Literal[1] = 1
    tasks: list[str]
    left_out: dict[str, str]
    samples: int
    rounds: int
    entrants: list[ArmSize]


def size_of(experiment: Experiment, settings: Settings) -> Size:
    plan = experiment.plan()
    attempts = plan.samples * len(experiment.assignments)
    first = plan.samples * sum(
        len(next_prompt(experiment.prompts, each.op, settings, ())) // 4 for each in experiment.assignments
    )
    entrants = []
    for author in experiment.authors:
        for arm in author.entrants:
            requests = attempts * min(plan.rounds, arm.replies or plan.rounds)
            output = author.spec.reply_tokens and author.spec.reply_tokens * requests
            price = plan.prices.get(arm.label)
            entrants.append(ArmSize(
                label=arm.label,
                scripted=arm.scripted,
                attempts=attempts,
                most_requests=requests,
                first_input_tokens=first,
                most_output_tokens=output,
                first_input_cost=first * price.input / 1e6 if price else None,
                most_output_cost=output * price.output / 1e6 if price and output else None,
            ))  # fmt: skip
    tasks = [each.task.name for each in experiment.assignments]
    return Size(tasks=tasks, left_out=plan.left_out, samples=plan.samples, rounds=plan.rounds, entrants=entrants)
