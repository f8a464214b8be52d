"""The ops that a model or a client may ask for. It names one of these, and so can never name a file."""

from collections.abc import Sequence

from kgen_guard.core.errors import UsageError
from kgen_guard.core.text import one_line
from kgen_guard.ops.builtin import BUILT_IN
from kgen_guard.ops.loaders import OpRef


class OpAllowlist:
    def __init__(self, ops: Sequence[object]) -> None:
        """Allow `ops`, or the built-in ones if it is empty."""
        self._ops: dict[str, OpRef] = {}
        for op in map(OpRef.of, ops or list(BUILT_IN)):
            if self._ops.setdefault(op.name, op) != op:
                raise UsageError(f"two of the ops are named {one_line(op.name, 60)}; give their files different names")
        self.names = list(self._ops)

    def pick(self, name: str) -> OpRef:
        if name not in self._ops:
            raise UsageError(f"unknown op '{one_line(name, 60)}'; choose from {one_line(', '.join(self.names), 1000)}")
        return self._ops[name]
