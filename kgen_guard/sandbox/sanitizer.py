"""Runs one call of a candidate under NVIDIA's compute-sanitizer, in a process of its own."""

import ast
import os
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from kgen_guard.core.errors import VerifierError
from kgen_guard.core.parsing import parse_or_none
from kgen_guard.core.text import one_line
from kgen_guard.sandbox import isolation
from kgen_guard.sandbox.limits import MAX_OUTPUT_BYTES
from kgen_guard.sandbox.processes import kill_tree, remove_folder
from kgen_guard.sandbox.protocol import Incident, Invocation, Load, Run, RunOptions
from kgen_guard.sandbox.staging import stage

TOOLS = ("memcheck", "racecheck")
REQUESTS_FILE = "requests.pt"
_PREFIX = "========="
FINISHED = "kgen-guard: the call has ended"
_FAULT = re.compile(r"Invalid __\w+__ \w+ of size \d+ bytes|Error: Race reported between \w+ access")
_KERNEL = re.compile(r"\bat (.+?)\+0x[0-9a-f]+(?: in (\S+):(\d+))?")


class Sanitized(NamedTuple):
    incidents: list[Incident]
    unjudged: set[str]
    """The warp-specialised Triton kernels in which racecheck reports a race.

    It does so in correct ones too. Their warps hand over by a barrier and then one thread's arrival at an mbarrier,
    and the tool orders only that thread's accesses.
    """


def program() -> str | None:
    homes = filter(None, (os.environ.get("CUDA_HOME"), "/usr/local/cuda"))
    return shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path=os.pathsep.join(f"{home}/bin" for home in homes)
    )


def run(tool: str, source: str, load: Load, call: Invocation, seconds: float) -> Sanitized:
    """Run one call under `tool`, and return what it finds. Raise VerifierError if it cannot finish."""
    scratch = Path(tempfile.mkdtemp(prefix="kgen-guard-")).resolve()
    try:
        requests = stage(source, load, scratch), Run(call, RunOptions(poison=None, bare=True))
        torch.save(requests, scratch / REQUESTS_FILE)
        log = _output_of(tool, scratch, seconds)
    finally:
        remove_folder(scratch)
    found = parse(log, source, {name: text for tree in load.trees for name, text in tree.files.items()})
    if not found.incidents and (FINISHED not in log or "SUMMARY" not in log or "not supported" in log):
        raise VerifierError(f"compute-sanitizer's {tool} did not finish: {one_line(log[-300:])}")
    return found


def _output_of(tool: str, scratch: Path, seconds: float) -> str:
    # Without torch's pool each tensor is an allocation of its own, whose ends the tool knows.
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program() or "", "--tool", tool]
    command += ["--print-limit", "20", "--show-backtrace", "no", "--report-api-errors", "no"]
    with tempfile.TemporaryFile() as log:
        process = isolation.start(
            "kgen_guard.worker.single_call", scratch=scratch, tool=command, stdout=log, stderr=log
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
        finally:
            kill_tree(process)
        log.seek(0)
        return log.read(MAX_OUTPUT_BYTES).decode(errors="replace")


def parse(log: str, source: str, files: Mapping[str, str]) -> Sanitized:
    """Return one incident for each kind of fault and place in the tool's output. `files` are the candidate's others."""
    ours = "\n".join(line.removeprefix(_PREFIX).strip() for line in log.splitlines() if line.startswith(_PREFIX))
    found, seen = Sanitized([], set()), set()
    for block in ours.split("\n\n"):
        fault, place = _FAULT.search(block), _KERNEL.search(block)
        if fault is None or place is None or (fault.group(), place.group(1, 3)) in seen:
            continue
        seen.add((fault.group(), place.group(1, 3)))
        kernel, path = place.group(1), f"/{place.group(2)}"  # The tool may give a file's whole path, or only its name.
        named = [name for name in files if path.endswith(f"/{name}") or f"/{name}".endswith(path)]
        file = named[0] if len(named) == 1 else None
        line = int(place.group(3)) if file or path.endswith("/candidate.py") else None
        if "Race" not in fault.group():
            message = f"compute-sanitizer finds an {fault.group().lower().replace('__', '')} in {kernel}"
            found.incidents.append(Incident(kind="out_of_bounds", message=message, line=line, file=file))
        elif path.endswith(".py") and _specialises_warps(kernel, [source, *files.values()]):
            found.unjudged.add(kernel)
        else:
            message = f"compute-sanitizer finds a race on shared memory in {kernel}"
            found.incidents.append(Incident(kind="nondeterministic", message=message, line=line, file=file))
    return found


def _specialises_warps(kernel: str, sources: Iterable[str]) -> bool:
    """Return whether a Triton kernel, or a function that it names, uses `warp_specialize` as a call or a keyword."""
    names: dict[str, set[str | None]] = defaultdict(set)
    for tree in filter(None, map(parse_or_none, sources)):
        for function in ast.walk(tree):
            if isinstance(function, ast.FunctionDef):
                names[function.name].update(map(_name_of, ast.walk(function)))
    reached, pending = set(), [kernel]
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += filter(None, names[name])
    return "warp_specialize" in reached


def _name_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.arg if isinstance(node, ast.keyword) else None
