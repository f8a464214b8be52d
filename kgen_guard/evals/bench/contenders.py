"""The implementations that are measured: gold's backends, flash-linear-attention (fla), FlashQLA and cuDNN."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import torch

from kgen_guard.evals.bench.records import Plan
from kgen_guard.evals.bench.workload import Forward, Workload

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
    """Only gold has one."""
    ops: tuple[str, ...] = tuple(_NAMES)

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @contextmanager
    def ready(self, work: Workload, note: Note) -> Iterator[Forward]:
        """Yield its forward, compiled along with its backward."""
        work.both(forward := self._forward(work))
        yield forward

    def _forward(self, work: Workload) -> Forward:
        function = getattr(import_module(self.module.format(_NAMES[work.op])), f"chunk_{_NAMES[work.op]}")
        options: dict[str, object] = {"normalize": False} if work.op == "linear_attention_backward" else {}
        return partial(function, **options, backend=self.backend) if self.backend else partial(function, **options)


class _Fla(Contender):
    @contextmanager
    def ready(self, work: Workload, note: Note) -> Iterator[Forward]:
        """Keep fla from handing the work to another library, and lift its guard if need be. Undo both after."""
        with ExitStack() as stack:
            stack.enter_context(patch.dict(os.environ, _FLA_ON_TRITON))
            forward = self._forward(work)
            try:
                work.both(forward)
            except RuntimeError as error:
                if "Hopper" not in str(error):
                    raise
                stack.enter_context(patch.object(import_module("fla.ops.common.chunk_o"), "TRITON_ABOVE_3_7_1", True))
                note(_GUARD_NOTE)
                work.both(forward)
            yield forward


class _Cudnn(Contender):
    def _forward(self, work: Workload) -> Forward:
        """Adapt to cuDNN, which takes packed sequences only, and beta in fp32."""
        name = "gated_delta_net" if work.op == "gdn_backward" else "kimi_delta_attention"
        function, (batch, length) = getattr(import_module(self.module), name), work.do.shape[:2]
        even = length * torch.arange(batch + 1, dtype=torch.int32, device=work.do.device)

        def forward(beta: torch.Tensor, cu_seqlens: torch.Tensor = even, **inputs: torch.Tensor) -> list[torch.Tensor]:
            tokens = [x.flatten(0, 1) for x in (*inputs.values(), beta.float())]
            return [function(*tokens, cu_seqlens)[0].view(work.do.shape)]

        return forward


PEERS = {
    "fla": _Fla("fla", "fla.ops.{}"),
    "flashqla": Contender("FlashQLA", "flash_qla", ops=("gdn_backward",)),
    "cudnn": _Cudnn("cuDNN", "cudnn.linear_attention", ops=("gdn_backward", "kda_backward")),
}


def contenders_of(plan: Plan, note: Note) -> list[Contender]:
    """Return gold's backends, and then the peers that are wanted and installed."""
    gold = [Contender(f"gold {backend}", "kgen_guard.reference_kernels", backend) for backend in plan.backends]
    wanted = [PEERS[name] for name in plan.only_peers or PEERS if plan.peers]
    for peer in wanted:
        if not find_spec(peer.package) and (plan.only_peers or peer.name == "fla"):
            note(f"{peer.name} is not installed. The peers are fla-core, flash-qla and nvidia-cudnn-frontend")
    return gold + [peer for peer in wanted if find_spec(peer.package)]
