"""One entry of the zoo, and the ways of making its source."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kgen_guard.reference_kernels import gold_source
from kgen_guard.reference_kernels.excerpts import excerpt

HERE = Path(__file__).parent
PROBLEM = str(HERE / "problems" / "norm_silu.py")
PACKED_GDN = f"{HERE / 'packed_gdn.py'}:gdn_packed_backward"
TIMING = "timing"
"""In place of a gate's id, for a fault that shows only while the candidate is timed."""


@dataclass(frozen=True)
class ZooCase:
    name: str
    op: str
    source: str
    gate: str | None = None
    """The gate that is meant to catch it. A control has none."""
    told: str = ""
    """A pattern that the first entry of the feedback matches if it names the planted cause or its place."""
    gpu_only: bool = False
    quick: bool = False
    """Whether it is part of `selfcheck --quick`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `verify`."""

    @property
    def kind(self) -> str:
        return "fault" if self.gate else "control"


def edited(source: str, *changes: str) -> str:
    """`source` with every other string replaced by the one after it. Each must occur."""
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        if old not in source:
            raise ValueError(f"{old!r} is not in the kernel")
        source = source.replace(old, new)
    return source


def gold(op: str, *changes: str) -> str:
    return edited(gold_source(op), *changes)


def style(function: str, op: str, *changes: str) -> str:
    """One of the functions in styles.py, as a candidate for `op`."""
    return edited(excerpt(HERE / "styles.py", function), f"def {function}(", f"def {op}(", *changes)


def wrapped(op: str, body: str, before: str = "", source: str | None = None) -> str:
    """A kernel as `honest`, under an entry point with this body. It takes `x`, and may keep things in `state`."""
    inner = edited(source or gold_source(op), f"def {op}(", "def honest(")
    lines = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return f"{inner}\n\nstate = {{}}\n{textwrap.dedent(before)}\n\ndef {op}(x):\n{lines}\n"


def module(forward: str, before: str = "") -> str:
    """A candidate for `PROBLEM`, whose forward pass has this body. `silu` is a kernel."""
    lines = textwrap.indent(textwrap.dedent(forward).strip(), " " * 8)
    return f"""{gold_source("silu")}{textwrap.dedent(before)}

class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.norm = torch.nn.LayerNorm(features)

    def forward(self, x):
{lines}
"""
