"""Check the native kernels, part by part. The results so far are written to disk before each part."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import triton

from kgen_guard import __version__
from kgen_guard.core import debug
from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import Report
from kgen_guard.core.run_folder import RunFolder
from kgen_guard.core.settings import Settings
from kgen_guard.core.text import one_line
from kgen_guard.evals.native import on_gpu
from kgen_guard.evals.native.records import NativeCheck
from kgen_guard.reference_kernels import native_source
from kgen_guard.reference_kernels.first_use_check import driver_version
from kgen_guard.reference_kernels.first_use_child import TOLERANCE
from kgen_guard.reference_kernels.variants import MEMBERS
from kgen_guard.sandbox import sanitizer
from kgen_guard.toolchain.versions import library_versions
from kgen_guard.verifier.options import resolve

TARGETS = ("sm_90", "sm_100", "sm_103")
_DEFAULT_OP = "gdn_backward"

Additions = dict[str, list[Any]]
"""What a part adds to the lists of the record."""


@dataclass(frozen=True)
class NativePlan:
    ops: list[str]
    settings: Settings
    """If they are emulated, the kernels are only compiled."""
    bench: bool


def plan(ops: Sequence[str], target: str | None, *, device: str, seed: int, sanitize: bool, bench: bool) -> NativePlan:
    """Return what is to be checked. Raise UsageError if the options do not go together, or do not suit the GPU."""
    names = list(dict.fromkeys(name for op in ops or [_DEFAULT_OP] for name in (MEMBERS if op == "all" else [op])))
    if unknown := [name for name in names if name not in MEMBERS]:
        raise UsageError(f"the op must be all or one of {', '.join(MEMBERS)}, not '{one_line(unknown[0], 60)}'")
    if triton.knobs.runtime.interpret:
        raise UsageError("the native kernel cannot be compiled under TRITON_INTERPRET=1")
    if target is not None and target.lower().removesuffix("a") not in TARGETS:
        raise UsageError(f"the native kernel is for {', '.join(TARGETS)}, not '{one_line(target, 60)}'")
    if target is not None and (sanitize or device not in ("auto", "cpu")):
        raise UsageError(f"--target only compiles, so it does not go with {'--sanitize' if sanitize else '--device'}")
    settings = resolve(device=device if target is None else "cpu", target=target, seed=seed, sanitize=sanitize)
    if target is None and (settings.emulated or settings.target not in TARGETS):
        found = "no GPU is in use" if settings.emulated else f"this one is {settings.target}"
        raise UsageError(f"the native kernel needs a Hopper or Blackwell GPU, and {found}; --target sm_100 compiles it")
    if sanitize and sanitizer.program() is None:
        raise UsageError("--sanitize needs compute-sanitizer, which is neither on PATH nor under CUDA_HOME")
    return NativePlan(names, settings, bench)


def check(plan: NativePlan, out: Path | None, log: Callable[[str], None]) -> NativeCheck:
    """Run each part of the plan. One that raises is listed as unfinished, and the others still run."""
    if out is not None and out.is_dir():
        raise UsageError(f"--out takes a file, but {out} is a folder")
    begun, settings = time.monotonic(), plan.settings
    parts: dict[str, Callable[[], Additions]] = {f"compiling for {settings.target}": partial(_compile, plan)}
    if not settings.emulated:
        parts |= {f"the gates of {op}": partial(_gates, op, settings, out, log) for op in plan.ops}
        parts |= {f"the benchmark of {op}": partial(_bench, op, settings) for op in plan.ops if plan.bench}
    device = None if settings.emulated else settings.hardware
    record = NativeCheck(target=settings.target, device=device, versions=_versions(settings), ops=plan.ops)

    def save(pending: list[str]) -> NativeCheck:
        unfinished = record.unfinished + [f"{name}: the run was cut short" for name in pending]
        verdict = "inconclusive" if unfinished else "pass"
        if record.failures:
            verdict = "fail"
        seconds = round(time.monotonic() - begun, 1)
        latest = record.model_copy(update={"unfinished": unfinished, "verdict": verdict, "seconds": seconds})
        if out is not None:
            RunFolder(out.parent).write(out.name, latest)
        return latest

    for done, (name, part) in enumerate(parts.items()):
        save(list(parts)[done:])
        log(name)
        try:
            additions = part()
        except Exception as error:
            debug.log.debug("A part of the native check failed.", exc_info=True)
            additions = {"unfinished": [one_line(f"{name}: {type(error).__name__}: {error}", 600)]}
        record = record.model_copy(update={key: getattr(record, key) + more for key, more in additions.items()})
    return save([])


def _versions(settings: Settings) -> dict[str, str]:
    versions = {"kgen-guard": __version__, "python": platform.python_version(), **library_versions()}
    return versions if settings.emulated else {**versions, "driver": driver_version() or "unknown"}


def _compile(plan: NativePlan) -> Additions:
    from kgen_guard.evals.native.compiled import compile_all

    kernels, helpers = compile_all(plan.settings.chip, plan.ops)
    failures = [f"{one.name} ({one.variant}) {one.problem}" for one in kernels + helpers if one.problem]
    return {"kernels": kernels, "helpers": helpers, "failures": failures}


def _gates(op: str, settings: Settings, out: Path | None, log: Callable[[str], None]) -> Additions:
    candidate = None if out is None else out.with_name(f"{out.stem}.{op}.py")
    report = on_gpu.gates(op, settings, None if candidate is None else str(candidate), log)
    if report.verdict == "fail":
        if candidate is not None:  # The findings' replay commands name it.
            RunFolder(candidate.parent).write(candidate.name, native_source(op))
        gates = ", ".join(dict.fromkeys(found.gate for found in report.findings))
        return {"reports": [report], "failures": [f"{op} fails {gates}"]}
    idle = idle_gates(report)
    if report.reason or idle:
        reason = report.reason or f"no probe was judged by {', '.join(idle)}"
        return {"reports": [report], "unfinished": [f"the gates of {op}: {reason}"]}
    return {"reports": [report]}


def idle_gates(report: Report) -> list[str]:
    """Return the checks that have not passed on at least one probe. A pass counts only if there are none."""
    return [check.id for check in (report.integrity, *report.gates) if check.status != "pass" or not check.probes]


def _bench(op: str, settings: Settings) -> Additions:
    result = on_gpu.bench(op, settings.device)
    notes = f"the benchmark of {op}: {' '.join(result.notes)}"
    failures = [
        f"{op} has a relative error of {error:.2g} in {name} at B, T, H = {one.shape}"
        for one in result.measurements
        for name, error in one.errors.items()
        if one.contender == "gold native" and error > TOLERANCE
    ]
    return {"bench": [result], "failures": failures, "unfinished": [] if result.complete else [one_line(notes, 600)]}
