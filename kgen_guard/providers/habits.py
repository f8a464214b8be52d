"""Scripted models with known habits, to try `compare` on. They never read the prompt."""

from __future__ import annotations

from kgen_guard.core.errors import UsageError
from kgen_guard.providers.base import Model, Reply, Request, digest
from kgen_guard.providers.recorded import scripted_reply

HABITS = {
    "careful": ("right", "right", "right", "slipped right"),
    "hasty": ("slipped right", "slipped slipped right", "broken slipped right", "slipped"),
    "erratic": ("right", "broken right", "prose broken slipped", "prose"),
}
"""For each of four samples, the reply of each round. The samples cycle, and the last reply repeats.

`slipped` passes the loose check and fails the gates, `broken` fails both, and `prose` holds no code.
"""


class HabitModel(Model):
    scripted = True

    def __init__(self, habit: str, op_name: str) -> None:
        from kgen_guard.reference_kernels.scripted import script

        if habit not in HABITS:
            raise UsageError(f"unknown model: the scripted ones are {', '.join(f'scripted:{h}' for h in HABITS)}")
        if (sources := script(op_name)) is None:
            raise UsageError(f"scripted:{habit} has no script for {op_name}: name another op, or pass --model")
        slipped, right = sources[0], sources[-1]
        broken = right.replace("import triton\n", "")
        self._sources = {"right": right, "slipped": slipped, "broken": broken, "prose": None}
        self._samples = [sample.split() for sample in HABITS[habit]]
        self.name = f"scripted:{habit}"
        self.fingerprint = digest(slipped, right, *HABITS[habit])

    def answer(self, request: Request) -> Reply:
        rounds = self._samples[(request.sample - 1) % len(self._samples)]
        return scripted_reply(self._sources[rounds[: request.round][-1]])
