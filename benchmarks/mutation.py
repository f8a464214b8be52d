"""How many mutants of the zoo's controls the loose check and the gates reject.

    python benchmarks/mutation.py RESULTS.jsonl [DEVICE]

Results are appended, and a rerun verifies only the mutants that are not yet rejected on any device, nor have
passed on this one. mutation_survivors.json says of each survivor whether it is equivalent, and why.
"""

import json
import random
import sys
from collections import Counter
from pathlib import Path

from mutants import Mutant, mutants

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.records import Report
from kgen_guard.ops.builtin import RECURRENCES
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool.placement import open_scheduler
from kgen_guard.reference_kernels.zoo import CONTROLS
from kgen_guard.verifier.evaluate import Task

FOR_EACH_CONTROL = 20
READINGS = Path(__file__).with_name("mutation_survivors.json")
NEVER_RUNS = ("load_error", "compile_error")
# The gold recurrences are one source. GDN stands for those whose decay is per head, and KDA for the rest.
REPEATS = {f"gold {op}" for op in RECURRENCES} - {"gold gdn_backward", "gold kda_backward"}


def sample() -> dict[str, tuple[str, Mutant]]:
    """A seeded sample for each control. A change to code that two controls of an op share is taken once."""
    chosen, seen = {}, set()
    for control in (control for control in CONTROLS if control.name not in REPEATS):
        fresh = [m for m in mutants(control.source) if (m.function, m.before, m.after) not in seen]
        for mutant in random.Random(control.name).sample(fresh, min(len(fresh), FOR_EACH_CONTROL)):
            seen.add((mutant.function, mutant.before, mutant.after))
            chosen[mutant.id] = (control.op, mutant)
    return chosen


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run(chosen: dict[str, tuple[str, Mutant]], path: Path, device: str) -> None:
    options = {"device": device, "fail_fast": True, "explain": False}
    with open_scheduler(options) as scheduler, path.open("a") as file:
        hardware = scheduler.settings.hardware
        rows = read(path)
        done = {r["id"] for r in rows if r["verdict"] == "fail" or (r["verdict"], r["hardware"]) == ("pass", hardware)}
        tasks = (
            (key, Task(Candidate(mutant.source), OpRef.of(op), scheduler.settings))
            for key, (op, mutant) in chosen.items()
            if key not in done
        )
        for key, report in scheduler.results(tasks):
            row = {"id": key, "hardware": hardware, "verdict": "inconclusive", "loose": True}
            if isinstance(report, Report):
                first = next(iter(report.findings), None)
                row |= {"verdict": report.verdict, "loose": report.loose.passed, "reason": report.reason}
                row |= {"gate": first.gate, "kind": first.kind} if first else {}
            print(json.dumps(row), file=file, flush=True)


def summarise(chosen: dict[str, tuple[str, Mutant]], rows: list[dict]) -> None:
    readings = json.loads(READINGS.read_text())["survivors"] if READINGS.exists() else {}
    rows = [row for row in rows if row["id"] in chosen]
    rejected = {row["id"]: row for row in reversed(rows) if row["verdict"] == "fail"}
    for key in (key for key in chosen if key not in rejected and key not in readings):
        op, mutant = chosen[key]
        verdicts = {row["hardware"]: row["verdict"] for row in rows if row["id"] == key}
        print(f"unread: {key} {Path(op).name} {mutant.function} {verdicts}\n  - {mutant.before}\n  + {mutant.after}")
    equivalent = {key for key in chosen if key not in rejected and readings.get(key, {}).get("equivalent")}
    never_ran = {key for key, row in rejected.items() if row["kind"] in NEVER_RUNS and not row["loose"]}
    real = set(chosen) - equivalent - never_ran
    print(f"{len(chosen)} mutants: {dict(Counter(mutant.kind for _, mutant in chosen.values()))}")
    print(f"{len(never_ran)} do not compile, {len(equivalent)} are equivalent, and {len(real)} are neither. Of those:")
    loose = real & {row["id"] for row in rows if not row["loose"]}
    for check, caught in (("the gates", real & set(rejected)), ("the loose check", loose)):
        print(f"  rejected by {check}: {len(caught)} ({len(caught) / len(real):.1%})")
    print(f"  first rejected on: {dict(Counter(rejected[key]['hardware'] for key in real & set(rejected)))}")


if __name__ == "__main__":
    population, results = sample(), Path(sys.argv[1])
    run(population, results, sys.argv[2] if sys.argv[2:] else "auto")
    summarise(population, read(results))
