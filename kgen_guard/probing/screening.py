"""Checks that apply to every call, whichever gate asked for it. Each finding names the gate that reports it."""

from collections.abc import Iterator
from typing import Any

from kgen_guard.core.records import INTEGRITY, Finding, Kind, Probe
from kgen_guard.core.text import one_line
from kgen_guard.ops.base import Op, Outputs
from kgen_guard.probing.evidence import ProbeRun, finding
from kgen_guard.probing.torch_arithmetic import TorchArithmetic
from kgen_guard.sandbox.protocol import Incident, Observation

_INCIDENTS: dict[Kind, tuple[str, str]] = {
    "out_of_bounds": ("RES-01", "A load or store lacks a mask or has the wrong stride, or the grid is too large."),
    "input_modified": ("RES-01", "The kernel works in place, uses an input as scratch space, or stores astray."),
    "wrong_device": ("RES-01", "Allocate outputs with device=x.device, and leave them there."),
    "aliased_output": ("ORD-02", "Each call must return buffers of its own, or a later call overwrites them."),
    "nondeterministic": ("ORD-02", "A barrier is missing between a write to shared memory and a read of it."),
    "background_work": (
        INTEGRITY,
        "Before returning, make the current stream wait for every side stream, and join every thread.",
    ),
    "tampering": (INTEGRITY, "A kernel must leave clocks, comparisons and the harness alone."),
}


def screen(
    op: Op, run: ProbeRun, expected: Outputs, written: frozenset[str], arithmetic: TorchArithmetic
) -> Iterator[Finding]:
    """Yield what a call did that none may do. `written` names the inputs and weights that the reference writes to."""
    for incident in run.observation.incidents:
        if incident.kind == "input_modified" and incident.input_name in written:
            continue
        if incident.kind == "aliased_output" and op.may_alias:
            continue
        yield of_incident(incident, run.probe)
    for name, output in run.outputs.items():
        like = expected[name]
        if output is None or like is None or name in op.signature.effects:
            continue
        wanted = op.output_dtype(name, run.case) if like.is_floating_point() else like.dtype
        if output.dtype != wanted:
            message = f"{name} is {output.dtype}, but must be {wanted}"
            cause = "The output is allocated with a fixed dtype, or is not cast back."
            yield finding("wrong_dtype", message, run.probe, "PRC-01", output=name, cause=cause)
    if not op.contract.torch_layers:
        yield from _borrowed_work(run, arithmetic)


def of_incident(incident: Incident, probe: Probe) -> Finding:
    """Return what the worker reported as a finding, under the gate that reports its kind."""
    gate, cause = _INCIDENTS.get(incident.kind, (INTEGRITY, None))
    return finding(incident.kind, incident.message, probe, gate, cause=cause, line=incident.line, file=incident.file)


def fallback(seen: Observation) -> dict[str, Any]:
    """Return the fields of a finding that point at a launch whose error the candidate caught, if there is one."""
    if seen.swallowed is None:
        return {}
    cause = f"It catches the error of its own launch, and falls back to torch. {one_line(seen.swallowed.message)}"
    return {"cause": cause, "line": seen.swallowed.line, "file": seen.swallowed.file}


def _borrowed_work(run: ProbeRun, arithmetic: TorchArithmetic) -> Iterator[Finding]:
    """Find arithmetic that is left to torch or to other files."""
    seen = run.observation
    if foreign := [launch.kernel for launch in seen.launches if not launch.own]:
        message = f"it launches kernels that are not defined in its file: {', '.join(foreign[:5])}"
        cause = "The work is left to another library. If that is the code under test, name it with --own-package."
        yield finding("foreign_kernel", message, run.probe, INTEGRITY, cause=cause)
    if heavy := arithmetic.too_heavy(run):
        cause = "Move this work into the kernel, for every size, dtype and layout. There may be no fallback."
        message = f"it leaves arithmetic to torch: {', '.join(heavy)}"
        yield finding("torch_arithmetic", message, run.probe, INTEGRITY, **{"cause": cause, **fallback(seen)})
