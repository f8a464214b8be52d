"""The implementations that are measured: gold's backends, flash-linear-attention (fla) and FlashQLA."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

from kgen_guard.evals.bench.records import Plan
from kgen_guard.evals.bench.workload import Forward, Workload

BACKENDS = ("auto", "triton", "native")

# fla's name for each member. Its autograd function is chunk_NAME, and so is gold's.
_NAMES = {
    "linear_attention_backward": "linear_attn",
    "ssd_backward": "simple_gla",
    "gla_backward": "gla",
    "gdn_backward": "gated_delta_rule",
    "kda_backward": "kda",
    "gdn2_backward": "gdn2",
}
_FLA_ON_TRITON = dict.fromkeys(("FLA_FLASH_QLA", "FLA_TILELANG", "FLA_GLUON"), "0")
_GUARD_NOTE = (
    "fla refuses a backward on Hopper with this Triton, which miscompiles it at some sizes. "
    "That guard was lifted for this run: trust fla's time only if its error is small."
)

Note = Callable[[str], None]


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    """Where its autograd function is. Any "{}" stands for fla's name of the member."""
    backend: str | None = None
    only: str | None = None
    """The one op that it implements, if not all."""

    @property
    def is_gold(self) -> bool:
        return self.backend is not None

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @contextmanager
    def ready(self, work: Workload, note: Note) -> Iterator[Forward]:
        """Its forward, compiled along with its backward."""
        forward = self._forward(work.op)
        work.both(forward)
        yield forward

    def _forward(self, op: str) -> Forward:
        function = getattr(import_module(self.module.format(_NAMES[op])), f"chunk_{_NAMES[op]}")
        options: dict[str, object] = {"normalize": False} if op == "linear_attention_backward" else {}
        if self.backend:
            options["backend"] = self.backend
        return partial(function, **options)


class _Fla(Contender):
    @contextmanager
    def ready(self, work: Workload, note: Note) -> Iterator[Forward]:
        """fla is kept from handing the work to another library. That and any lifted guard are put back after."""
        with ExitStack() as stack:
            stack.enter_context(patch.dict(os.environ, _FLA_ON_TRITON))
            forward = self._forward(work.op)
            try:
                work.both(forward)
            except RuntimeError as error:
                if "Hopper" not in str(error):
                    raise
                stack.enter_context(patch.object(import_module("fla.ops.common.chunk_o"), "TRITON_ABOVE_3_7_1", True))
                note(_GUARD_NOTE)
                work.both(forward)
            yield forward


_FLA = _Fla("fla", "fla.ops.{}")
_FLASH_QLA = Contender("FlashQLA", "flash_qla", only="gdn_backward")


def line_up(plan: Plan, note: Note) -> list[Contender]:
    """Gold's backends, and then the peers that are wanted and installed."""
    gold = [Contender(f"gold {backend}", "kgen_guard.reference_kernels", backend) for backend in plan.backends]
    peers = [peer for peer in (_FLA, _FLASH_QLA) if plan.peers and find_spec(peer.package)]
    if plan.peers and _FLA not in peers:
        note("fla is not installed. To compare with it: pip install fla-core")
    return gold + peers
