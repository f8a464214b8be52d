"""The twelve gates, with the ids of arXiv 2608.12700 and 2604.22032, and the integrity check beside them."""

from collections.abc import Sequence

from kgen_guard.core.errors import UsageError
from kgen_guard.core.text import one_line
from kgen_guard.gates.base import Gate
from kgen_guard.gates.cmp01_values import Values
from kgen_guard.gates.cmp02_gradients import Gradients
from kgen_guard.gates.cmp03_shapes import Shapes
from kgen_guard.gates.exc01_non_finite import NonFinite
from kgen_guard.gates.exc02_subnormals import Subnormals
from kgen_guard.gates.integrity import Integrity
from kgen_guard.gates.ord01_reduction_order import ReductionOrder
from kgen_guard.gates.ord02_determinism import Determinism
from kgen_guard.gates.ord03_cancellation import Cancellation
from kgen_guard.gates.prc01_dtypes import Dtypes
from kgen_guard.gates.prc02_accumulator import Accumulator
from kgen_guard.gates.res01_memory import Memory
from kgen_guard.gates.res02_resources import Resources

GATES: tuple[Gate, ...] = (
    Values(), Gradients(), Shapes(), ReductionOrder(), Determinism(), Cancellation(),
    Dtypes(), Accumulator(), NonFinite(), Subnormals(), Memory(), Resources(),
)  # fmt: skip
INTEGRITY_CHECK: Gate = Integrity()


def by_id(gate_id: str, extra: Sequence[Gate] = ()) -> Gate:
    known = (*GATES, INTEGRITY_CHECK, *extra)
    for gate in known:
        if gate.id.lower() == gate_id.lower():
            return gate
    raise UsageError(f"unknown gate '{one_line(gate_id, 60)}'; choose from {', '.join(gate.id for gate in known)}")


# Gates that reuse the base probe's compiled code come before those that need more of it.
CHEAPEST_FIRST = tuple(map(by_id, (
    "integrity", "CMP-01", "ORD-02", "ORD-03", "EXC-01", "RES-01", "CMP-02",
    "CMP-03", "PRC-01", "EXC-02", "ORD-01", "PRC-02", "RES-02",
)))  # fmt: skip
