"""What compiled code needs of the chip, read from the real compiler's output."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import triton
from triton.runtime.errors import OutOfResources

from kgen_guard.core.chips import Chip
from kgen_guard.sandbox.protocol import Resources
from kgen_guard.toolchain.compilation import Specialisation, compile_pool, multiplies_as_tf32
from kgen_guard.worker.backends.base import Explain

_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")


def of_binary(path: Path) -> Iterator[Resources]:
    """Yield the resources of every kernel in a cubin or shared library."""
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(path)]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    for name, registers, stack, shared in _USAGE.findall(listing):
        yield Resources(kernel=name, registers=int(registers), spill_bytes=int(stack), shared_bytes=int(shared))


def of_compiled(compiled: Any) -> Resources:
    """Return the resources of a kernel that Triton has compiled."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        usage = next(of_binary(Path(cubin.name)))
    return usage.model_copy(
        update={
            "threads": compiled.metadata.num_warps * 32,
            "shared_bytes": compiled.metadata.shared,
            "tmem_columns": getattr(compiled.metadata, "tmem_size", 0) or 0,
            "tf32": multiplies_as_tf32(compiled),
        }
    )


def of_launches(
    launches: Sequence[Sequence[tuple[str, Specialisation]]], chip: Chip, explain: Explain
) -> tuple[list[Resources], dict[str, Exception]]:
    """Compile every config of every distinct launch. Also return the errors of launches with no config that fits."""
    errors: dict[str, Exception] = {}

    def measure(number: int, config: str, launch: Specialisation) -> Resources:
        identity = Resources(kernel=launch.kernel.fn.__name__, config=config, launch=number)
        try:
            compiled = launch.compile()
        except Exception as error:
            errors[launch.key] = error
            return identity.model_copy(update={"error": explain(error)})
        return of_compiled(compiled).model_copy(update=identity.model_dump(include={"kernel", "config", "launch"}))

    distinct = {tuple(launch.key for _, launch in configs): configs for configs in launches}
    jobs = [(number, *config) for number, configs in enumerate(distinct.values()) for config in configs]
    with compile_pool() as pool:
        found = list(pool.map(lambda job: measure(*job), jobs))
    fitting = {usage.launch for usage in found if not usage.misfit(chip)}
    return found, {
        launch.key: errors.get(launch.key) or OutOfResources(usage.shared_bytes, chip.shared_bytes, "shared memory")
        for (number, _, launch), usage in zip(jobs, found, strict=True)
        if number not in fitting
    }
