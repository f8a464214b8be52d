"""Scripted models: bundled replies that stand in for a language model. They never read the prompt."""

from kgen_guard.core.errors import UsageError
from kgen_guard.core.extract import fenced
from kgen_guard.providers.base import Model, Reply, Request, digest
from kgen_guard.providers.fixed_fingerprints import FIXED_FINGERPRINTS
from kgen_guard.providers.recorded import RecordedModel
from kgen_guard.reference_kernels.scripted import script

PROFILES = {
    "careful": ("right", "right", "right", "slipped right"),
    "hasty": ("slipped right", "slipped slipped right", "broken slipped right", "slipped"),
    "erratic": ("right", "broken right", "prose broken slipped", "prose"),
}
"""For each of four samples, the reply of each round. The samples cycle, and the last reply repeats.

`slipped` passes the loose check and fails the gates, `broken` fails both, and `prose` holds no code. These words
enter the fingerprint, and so the names of stored runs: do not reword them.
"""


def scripted_model(op_name: str) -> RecordedModel:
    """Return the model `scripted`, which gives a buggy kernel and then a correct one."""
    if (sources := script(op_name)) is None:
        raise UsageError(f"no scripted model knows {op_name}: set OPENAI_API_KEY or ANTHROPIC_API_KEY, or pass --model")
    model = RecordedModel("scripted", [_reply(source) for source in sources], scripted=True)
    if op_name in FIXED_FINGERPRINTS:
        model.fingerprint = FIXED_FINGERPRINTS[op_name][model.name]
    return model


class ProfileModel(Model):
    """The model `scripted:PROFILE`, whose pass rates are known in advance. It is for trying `compare`."""

    scripted = True

    def __init__(self, profile: str, op_name: str) -> None:
        if profile not in PROFILES:
            raise UsageError(f"unknown model: the scripted ones are {', '.join(f'scripted:{p}' for p in PROFILES)}")
        if (sources := script(op_name)) is None:
            raise UsageError(f"scripted:{profile} has no script for {op_name}: name another op, or pass --model")
        buggy, right = sources[0], sources[-1]
        broken = right.replace("import triton\n", "")
        self._sources = {"right": right, "slipped": buggy, "broken": broken, "prose": None}
        self._samples = [sample.split() for sample in PROFILES[profile]]
        self.name = f"scripted:{profile}"
        self.fingerprint = digest(buggy, right, *PROFILES[profile])
        if op_name in FIXED_FINGERPRINTS:
            self.fingerprint = FIXED_FINGERPRINTS[op_name][self.name]

    def answer(self, request: Request) -> Reply:
        rounds = self._samples[(request.sample - 1) % len(self._samples)]
        return _reply(self._sources[rounds[min(request.round, len(rounds)) - 1]])


def _reply(source: str | None) -> Reply:
    code = "" if source is None else f"\n{fenced(source, 'python')}\n"
    return Reply(text=f"This reply is scripted: no language model wrote it.\n{code}")
