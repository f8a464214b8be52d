"""What a benchmark is asked for, and what it finds."""

from __future__ import annotations

from kgen_guard.core.records import Record

Shape = tuple[int, int, int]


class Plan(Record):
    ops: list[str]
    shapes: list[Shape]
    """B, T and H."""
    backends: list[str]
    head_size: int
    dtype: str
    decay: float
    """The log-decay is minus this times the size of a standard normal draw, and no less than -20."""
    peers: bool
    only_peers: tuple[str, ...] = ()
    packed: bool = False
    """Whether a shape's B times T tokens are packed into one row, as sequences of uneven lengths."""
    group: int = 1
    """Value heads for each query and key head. H counts the value heads."""


class Passes(Record):
    """A figure for the backward alone, and for the forward and backward together.

    The plain ones include any wait for Python to launch the next kernel. The `gpu_` ones do not.
    """

    backward: float
    gpu_backward: float
    both: float
    gpu_both: float


class Measurement(Record):
    op: str
    shape: Shape
    contender: str
    ms: Passes
    """Medians."""
    floor_ms: float
    """For the backward to read each input and write each gradient once."""
    peak_bytes: int
    """Allocated by the forward and backward together, beyond the inputs."""
    errors: dict[str, float]
    """The relative L2 distance from the float64 oracle, of the output and of each gradient."""


class Speedup(Record):
    """The peer's time over gold's: the geometric mean over `shapes`."""

    op: str
    shapes: list[Shape]
    gold: str
    peer: str
    ratio: Passes


class Benchmark(Record):
    schema_version: int = 1
    device: str
    versions: dict[str, str]
    plan: Plan
    copy_bytes_per_second: float
    measurements: list[Measurement]
    speedups: list[Speedup]
    """At each shape."""
    mean_speedups: list[Speedup]
    """Over the shapes at which both ran."""
    complete: bool
    """Whether gold ran for every op, shape and backend."""
    notes: list[str]
