"""Says where a timed kernel's time goes, and what most likely limits it."""

from kgen_guard.core.records import KernelTime, Report, Timing
from kgen_guard.core.text import one_line

_RESOURCES = "RES-02"
_MOST_NOTES = 4
_MOSTLY_IDLE = 0.5
"""The share of a call below which a GPU counts as waiting for the host."""
_MUCH_IN_TORCH = 0.25
_LOW_OCCUPANCY = 0.25
_LOW_OCCUPANCY_WITH_PRODUCTS = 0.12
"""Kernels on the tensor cores run well with few warps, which each hold large tiles."""
_NEAR_MATRIX_FLOOR = 1.7
"""cuBLAS reaches about two thirds of the tensor cores' peak rate."""
_NEAR_FLOOR = 1.35
"""A plain copy reaches about three quarters or more of the memory's peak rate, from which the floor is computed."""


def speed_digest(timing: Timing, report: Report) -> list[str]:
    """Return the digest's lines. There are none for a time that is not to be believed."""
    if timing.suspect:
        return []
    lines = []
    if timing.floor_ms:
        ratio = timing.candidate_ms / timing.floor_ms
        lines.append(
            f"Memory floor: {timing.floor_ms:.3g} ms, to move the inputs and outputs once. "
            f"The call takes {ratio:.3g} times as long."
        )
    if timing.matrix_floor_ms:
        ratio = timing.candidate_ms / timing.matrix_floor_ms
        lines.append(
            f"Tensor-core floor: {timing.matrix_floor_ms:.3g} ms, for the reference's matrix products. "
            f"The call takes {ratio:.3g} times as long."
        )
    if profile := timing.profile:
        own = f"{profile.own_us / 1000:.3g} ms in {profile.own_kernels} of its own"
        others = profile.all_kernels - profile.own_kernels
        torch = f", and {(profile.all_us - profile.own_us) / 1000:.3g} ms in {others} of torch's" if others else ""
        lines.append(f"Kernels: {own}{torch}, in a call of {timing.candidate_ms:.3g} ms.")
        lines += map(_kernel_line, profile.slowest)
    notes = [note for gate in report.gates if gate.id == _RESOURCES for note in gate.notes]
    lines += [f"Resources: {one_line(note)}." for note in notes[:_MOST_NOTES]]
    if limit := _likely_limit(timing):
        lines.append(f"Likely limit: {limit}")
    if timing.disturbed:
        lines.append("The reading was disturbed, so take times that are within 10% of each other as equal.")
    return lines


def _kernel_line(kernel: KernelTime) -> str:
    name = one_line(kernel.name) if kernel.own else f"{one_line(kernel.name)} (torch's)"
    launches = f" in {kernel.launches} launches" if kernel.launches > 1 else ""
    needs = f"{kernel.blocks:,} blocks, {kernel.registers} registers, {kernel.shared_bytes / 1024:.3g} KiB shared"
    return f"  {name}: {kernel.us / 1000:.3g} ms{launches}; {needs}, occupancy {kernel.occupancy:.0%}."


def _likely_limit(timing: Timing) -> str | None:
    if profile := timing.profile:
        if profile.all_us < _MOSTLY_IDLE * 1000 * timing.candidate_ms:
            return "the host. The GPU is idle for most of the call: launch fewer kernels, and never wait for one."
        if profile.all_us - profile.own_us > _MUCH_IN_TORCH * profile.all_us:
            return "torch's kernels. Fuse their work, such as copies, casts and fills, into your own."
    if timing.candidate_ms <= _NEAR_FLOOR * (timing.floor_ms or 0):
        return "the memory's bandwidth. Little is left to gain."
    if timing.candidate_ms <= _NEAR_MATRIX_FLOOR * (timing.matrix_floor_ms or 0):
        return "the tensor cores. Little is left to gain, except from fewer products."
    low = _LOW_OCCUPANCY_WITH_PRODUCTS if timing.matrix_floor_ms else _LOW_OCCUPANCY
    if profile and profile.slowest and profile.slowest[0].occupancy < low:
        return (
            f"too few threads at once in {one_line(profile.slowest[0].name)}. "
            "Split its work over more blocks, or give each block more warps or fewer resources."
        )
    if not (timing.floor_ms or timing.matrix_floor_ms):
        return None
    return (
        "not the peak rate of the memory or the tensor cores. "
        "Look at other arithmetic, repeated or scattered loads, and tile sizes."
    )
