"""Compile the native kernels, with the Triton ones that they fall back on, for a chip that need not be present."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partialmethod
from itertools import product
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from triton.runtime.jit import JITFunction

from kgen_guard.core.chips import Chip
from kgen_guard.core.text import one_line
from kgen_guard.evals.native.records import Kernel
from kgen_guard.reference_kernels import native
from kgen_guard.reference_kernels.native.launch import NativeKernels
from kgen_guard.reference_kernels.recurrence import passes, tuning
from kgen_guard.reference_kernels.recurrence.tiles import CHUNK
from kgen_guard.reference_kernels.variants import MEMBERS, variants_of
from kgen_guard.toolchain.compilation import Specialisation, compile_pool
from kgen_guard.worker.backends import resources

_CHUNKS = 2
_SEGMENTS = {"": _CHUNKS, ", segmented": 1}
_HEADS = {"": 2, ", many heads": 80}
"""The scans take wider tiles once narrow ones would outnumber the multiprocessors."""


def compile_all(chip: Chip, ops: Sequence[str]) -> tuple[list[Kernel], list[Kernel]]:
    """Return the matrix kernels and the helpers: every native one, and the Triton ones that `ops` also launch."""
    with compile_pool() as pool:
        found = list(pool.map(lambda job: compile_one(*job), _launches(chip, ops)))
    found.sort(key=lambda one: (one[0].language, one[0].name))
    return [one for one, multiplies in found if multiplies], [one for one, multiplies in found if not multiplies]


def _launches(chip: Chip, ops: Sequence[str]) -> list[tuple[Specialisation, str]]:
    """Return each distinct launch with a label, by calling every variant with launches recorded and not run."""
    launches: dict[str, tuple[Specialisation, str]] = {}

    def record(kernel: Any, op: str, label: str, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if op in ops or kernel.fn.__module__.startswith(f"{native.__name__}."):
            launch = Specialisation.bind(kernel, chip, args, kwargs).without_tensors()
            launches.setdefault(launch.key, (launch, label))

    capacity = _capacity_of(chip)
    for op in MEMBERS:
        for variant, (many, heads) in product(variants_of(op), _HEADS.items()):
            inputs = variant.draw(1, (_CHUNKS - 1) * CHUNK.value + 1, heads)
            for segmented, every in _SEGMENTS.items():
                label = f"{op.removesuffix('_backward')}, {variant.width}, {variant.dtype}{segmented}{many}"
                kernels = NativeKernels(chip.tmem_columns > 0, every)
                with (
                    patch.object(JITFunction, "run", partialmethod(record, op, label)),
                    patch.object(tuning, "capacity", return_value=capacity),
                ):
                    passes.backward(*inputs, native=kernels)
                    if variant.dtype == "bfloat16":
                        passes.forward(*inputs[:6], *inputs[7:9], None, True, kernels)
                    # Segments do not alter these two. In fp16 they work in fp32, partly with older instructions.
                    if op in ops and not segmented and variant.dtype == "bfloat16":
                        passes.forward(*inputs[:6], *inputs[7:9], None, True)
                        passes.backward(*inputs)
    return list(launches.values())


def _capacity_of(chip: Chip) -> object:
    """Return what the launch options would read from a real device of this kind."""
    major, minor = divmod(chip.capability, 10)
    properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=chip.multiprocessors)
    with patch.object(torch.cuda, "get_device_properties", return_value=properties):
        return tuning.capacity.__wrapped__(torch.device("cuda"))


def compile_one(launch: Specialisation, variant: str) -> tuple[Kernel, bool]:
    """Return the kernel's record, and whether it multiplies matrices, by its source and not by its PTX."""
    chip, is_gluon = launch.chip, launch.kernel.is_gluon()
    kernel = Kernel(name=launch.kernel.fn.__name__, variant=variant, language="gluon" if is_gluon else "triton")
    try:
        compiled = launch.compile()
    except Exception as error:
        cause = one_line(f"{type(error).__name__}: {error}", 600)
        return kernel.model_copy(update={"problem": f"does not compile for {chip.name}: {cause}"}), True
    usage, multiplies = resources.of_compiled(compiled), is_gluon or "tt.dot " in compiled.asm["ttir"]
    counts = {
        "tcgen05_mma": len(re.findall(r"\btcgen05\.mma\b", compiled.asm["ptx"])),
        "wgmma": len(re.findall(r"\bwgmma\.mma_async\b", compiled.asm["ptx"])),
    }
    wanted = "tcgen05_mma" if chip.tmem_columns else "wgmma"
    problem = usage.misfit(chip)
    if not problem and multiplies and not counts[wanted]:
        problem = f"has no {wanted} instruction"
    needs = usage.model_dump(include={"tmem_columns", "shared_bytes", "registers", "spill_bytes"})
    facts = {**counts, **needs, "cubin_bytes": len(compiled.asm["cubin"]), "problem": problem}
    return kernel.model_copy(update=facts), multiplies
