"""`kgen-guard selfcheck`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from kgen_guard.cli import options
from kgen_guard.cli.console import Console, progress_bar
from kgen_guard.core.errors import UsageError
from kgen_guard.core.text import printable
from kgen_guard.evals.selfcheck.records import Outcome, Selfcheck
from kgen_guard.pool.placement import open_scheduler

_ONLY = "Only kernels with this in their name, such as `softmax`, `control:` or `fault:`."
_NATIVE = "Check the native backward instead: compile it and, on Hopper or Blackwell, run the gates and the benchmark."
_TARGET = "With --native: only compile, for sm_90, sm_100 or sm_103. Needs no GPU."
_OP = "With --native: a recurrence's backward op, or all. Repeat it for several. Default: gdn_backward."
_OUT = "With --native: write the report here, and again after each part."


def selfcheck(
    quick: Annotated[bool, typer.Option("--quick", help="A part of the zoo, in about a minute.")] = False,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Run each control on this many seeds.")] = 1,
    only: Annotated[str | None, typer.Option(metavar="TEXT", help=_ONLY)] = None,
    jobs: Annotated[int | None, typer.Option(help="Kernels at a time. Default: the cores, up to 8 a GPU.")] = None,
    native: Annotated[bool, typer.Option("--native", help=_NATIVE)] = False,
    target: Annotated[str | None, typer.Option(metavar="sm_NN", help=_TARGET)] = None,
    op: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_OP)] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help=_OUT, readable=False)] = None,
    no_bench: Annotated[bool, typer.Option("--no-bench", help="With --native: skip the benchmark.")] = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="With --native: add compute-sanitizer.")] = False,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Run the zoo of correct kernels and planted faults, and show how the gates are calibrated on this machine.

    Exit status: 1 if a control fails or a fault escapes its gate, else 3 if any has no verdict, else 0.
    With --native: 1 if a kernel or a gate fails, else 3 if a part did not finish, else 0.
    """
    for_zoo = {"--quick": quick, "--seeds": seeds != 1, "--only": only is not None, "--jobs": jobs is not None}
    for_native = {"--target": target, "--op": op, "--out": out, "--no-bench": no_bench, "--sanitize": sanitize}
    for name, given in (for_zoo if native else for_native).items():
        if given:
            raise UsageError(f"{name} {'does not go with' if native else 'needs'} --native")
    if native:
        from kgen_guard.cli.native_view import show
        from kgen_guard.evals.native.run import check, plan

        chosen = plan(op or [], target, device=device, seed=seed, sanitize=sanitize, bench=not no_bench)
        record = check(chosen, out, lambda text: typer.echo(text, err=True))
        (options.print_json if as_json else show)(record)
        raise typer.Exit(options.EXIT_STATUS[record.verdict])
    log = Console(stderr=True, soft_wrap=True)
    with open_scheduler({"device": device, "seed": seed}, jobs) as scheduler, progress_bar(log) as bar:
        from kgen_guard.evals.selfcheck import run

        task = bar.add_task("", total=None)

        def finished(outcome: Outcome, total: int) -> None:
            log.print(_line(outcome))
            bar.update(task, total=total, advance=1)

        result = run.selfcheck(scheduler, finished, quick=quick, seeds=seeds, only=only)
    if as_json:
        options.print_json(result)
    else:
        _print_summary(Console(), result)
    surprises = {outcome.verdict for outcome in result.outcomes if not outcome.as_expected}
    raise typer.Exit(1 if surprises - {"inconclusive"} else 3 if surprises else 0)


def _line(outcome: Outcome) -> Text:
    name = f"{'fault' if outcome.meant_for else 'control':8}{outcome.name}"
    if outcome.as_expected:
        return Text.assemble(("ok     ", "green"), name, (f"  {outcome.meant_for or f'seed {outcome.seed}'}", "dim"))
    got = f"{outcome.verdict} {' '.join(outcome.failed_gates)}".strip()
    wanted = f"fail {outcome.meant_for}" if outcome.meant_for else "pass"
    detail = f", seed {outcome.seed}: {got}, not {wanted}\n   {printable(outcome.first_fault)}"
    return Text.assemble(("WRONG  ", "bold red"), name, detail.rstrip())


def _print_summary(console: Console, result: Selfcheck) -> None:
    counts = Table.grid(padding=(0, 2))
    for label, count, total in (
        (f"controls passed, on {result.seeds} seed{'s' * (result.seeds > 1)}", result.controls_passed, result.controls),
        ("faults caught by the loose check", result.caught_by_loose, result.faults),
        ("faults caught by the strict check", result.caught_by_strict, result.faults),
        ("  by the gate meant for them", result.caught_by_their_gate, result.faults),
        ("  with the cause or place named first", result.causes_named, result.faults),
    ):
        counts.add_row(label, f"{count} of {total}")
    headers = "gate", "worst control", "score", "threshold", "smallest error caught"
    calibration = Table(*headers, box=None, pad_edge=False)
    for row in result.calibration:
        score = "" if row.worst_score is None else f"{row.worst_score:.2f}"
        caught = f"{row.smallest_caught:.1e} in {row.dtype}" if row.smallest_caught else "none"
        calibration.add_row(row.gate, row.worst_control, score, f"{row.threshold:g}", caught * bool(row.injected_into))
    notes = ["Scores are errors over budget."]
    if ops := sorted({op for row in result.calibration for op in row.injected_into}):
        notes.append(f"Relative errors were injected, in powers of two, into the outputs of {', '.join(ops)}.")
    if result.need_a_gpu:
        notes.append(f"{len(result.need_a_gpu)} more faults show only on a GPU, and were not run.")
    console.print("", counts, "", calibration, Text(f"\n{' '.join(notes)}\n", "dim"), sep="\n")
    verdict = ("selfcheck passed", "green") if result.passed else ("selfcheck FAILED", "bold red")
    console.print(Text.assemble(verdict, (f" ({result.hardware}, {result.seconds:.0f} s)", "dim")))
