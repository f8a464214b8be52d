"""The options that several commands share."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import BaseModel

from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import Verdict
from kgen_guard.core.settings import resolve

EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}

OpName = Annotated[
    str | None, typer.Option("--op", metavar="NAME", help="A built-in op (`ops` lists them), or FILE.py:NAME.")
]
Problem = Annotated[Path | None, typer.Option(metavar="FILE.py", help="A KernelBench problem.", readable=False)]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda[:N]", help="`cpu` emulates a GPU.")]
Seed = Annotated[int, typer.Option(help="Seeds every probe.")]
Target = Annotated[str | None, typer.Option(metavar="sm_NN", help="The chip to fit. Default: the GPU's own, or sm_90.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]

_Names = list[str] | None
_VERIFYING: dict[str, Any] = {
    "checks": Annotated[str, typer.Option(metavar="strict|loose", help="The twelve gates, or only allclose.")],
    "device": Device,
    "seed": Seed,
    "waive": Annotated[_Names, typer.Option(metavar="GATE", help="Leave a gate out. May be repeated.")],
    "allow": Annotated[_Names, typer.Option(metavar="tf32", help="Accept TF32 products of fp32 inputs.")],
    "target": Target,
    "timeout": Annotated[
        float | None, typer.Option(help="Seconds for one call of the kernel. Default: 60 emulated, 120 on a GPU.")
    ],
    "fail_fast": Annotated[bool, typer.Option("--fail-fast", help="Stop at the first failure.")],
    "tolerance": Annotated[float, typer.Option(help="The loose check's atol and rtol.")],
    "fuzz": Annotated[int, typer.Option(metavar="N", help="Random probes drawn from the op's schema.")],
    "explain": Annotated[bool, typer.Option(help="Shrink the first fault, and test hypotheses about its cause.")],
    "sanitize": Annotated[bool, typer.Option("--sanitize", help="On a GPU, also run under compute-sanitizer.")],
    "extra_gate": Annotated[_Names, typer.Option(metavar="FILE.py:CLASS", help="A gate of your own. May be repeated.")],
}
_KEYWORDS = {"extra_gate": "extra_gates"}


def verifying(*, without: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the options of `verify`. They reach its `**settings` as keywords for `settings.resolve`."""
    defaults = inspect.signature(resolve).parameters
    shared = {name: _KEYWORDS.get(name, name) for name in _VERIFYING if name not in without}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            chosen = {keyword: value for name, keyword in shared.items() if (value := given.pop(name)) is not None}
            command(**given, **chosen)

        *parameters, _ = inspect.signature(command, eval_str=True).parameters.values()
        for name, keyword in shared.items():
            default = None if defaults[keyword].default == () else defaults[keyword].default
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=default, annotation=_VERIFYING[name]))
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def choose_op(op: str | None, problem: Path | None) -> str | Path:
    if problem is not None and op is None:
        return problem
    if op is not None and problem is None:
        return op
    raise UsageError("give either --op NAME or --problem FILE.py")


def print_json(record: BaseModel) -> None:
    """In ASCII, so that a terminal acts on none of it."""
    typer.echo(json.dumps(json.loads(record.model_dump_json()), indent=2))
