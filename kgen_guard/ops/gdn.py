"""The backward pass of Gated DeltaNet (Yang, Kautz and Hatamizadeh, arXiv 2412.06464)."""

import torch
from torch import Tensor

from kgen_guard.ops import gdn_math
from kgen_guard.ops.base import Adjoint, Axis, Batch, Case, Outputs
from kgen_guard.ops.schema import Operand, SchemaOp, Variant
from kgen_guard.records import Probe

_MATHEMATICS = """\
For each sequence and head, the forward pass carries a state S of shape [K, V]. It starts from
`initial_state`, or from zero. For t = 1..T:

    S = exp(g_t) * S
    S = S + beta_t * outer(k_t, v_t - S^T k_t)
    o_t = S^T (scale * q_t)

`scale` defaults to K ** -0.5. Return the gradients of sum(o * do) + sum(S_T * dht) with respect to q, k,
v, g, beta and initial_state. Without `dht` the second term is absent. Half-precision kernels may round
intermediates for tensor cores. fp32 inputs need fp32 accuracy, not TF32."""


def _unit_rows(x: Tensor) -> Tensor:
    return torch.nn.functional.normalize(x, dim=-1)


def _log_decay(x: Tensor) -> Tensor:
    return (-0.05 * x.abs()).clamp(min=-20)


def _weighted_outputs(case: Case) -> Tensor:
    inputs = dict(case.inputs)
    do, dht = inputs.pop("do"), inputs.pop("dht", 0)
    o, state = gdn_math.forward(**inputs)
    total: Tensor = (o * do).sum() + (state * dht).sum()
    return total


def _cancelled_terms(case: Case, outputs: Outputs) -> dict[str, float]:
    """A chunked kernel finds dg as a running sum of q.dq - k.dk, which nearly cancel under strong decay."""
    terms = (case.inputs["q"] * outputs["dq"]).sum(dim=-1)
    return {"dg": float(terms.nan_to_num(0, 0, 0).square().mean().sqrt())}


def _key_coherence(case: Case) -> float:
    """A chunked kernel inverts I + tril(beta k k^T). Keys that point the same way make that ill-conditioned.

    The measure is the largest eigenvalue of beta k k^T over the first chunk. It is below 4 for random keys.
    """
    keys = (case.inputs["k"] * case.inputs["beta"].sqrt()[..., None])[:, :64].transpose(1, 2)
    return max(1.0, float(torch.linalg.matrix_norm(keys.nan_to_num(0, 0, 0), ord=2).max()) ** 2 - 3)


gdn_backward = SchemaOp(
    name="gdn_backward",
    summary="The backward pass of Gated DeltaNet.",
    signature="gdn_backward(q, k, v, g, beta, do, scale=None, initial_state=None, dht=None)"
    " -> (dq, dk, dv, dg, dbeta, dh0)",
    mathematics=_MATHEMATICS,
    function=gdn_math.backward,
    axes={
        "B": Axis(own=2, base=2, ragged=3, long=5, limit=2**17),
        "T": Axis(own=256, base=128, ragged=81, long=1031, limit=2**20, reduced=True),
        "H": Axis(own=2, base=2, ragged=2, long=7, limit=256),
        "K": Axis(own=128, base=32, ragged=27, long=128, limit=128, reduced=True),
        "V": Axis(own=128, base=32, ragged=19, long=128, limit=128, reduced=True),
    },
    inputs={
        "q": Operand("B T H K", domain=_unit_rows, note="L2-normalised along K."),
        "k": Operand("B T H K", domain=_unit_rows, note="L2-normalised along K."),
        "v": Operand("B T H V"),
        "g": Operand("B T H", "fp32", _log_decay, note="The log of the decay, from -20 to 0."),
        "beta": Operand("B T H", domain=torch.sigmoid, note="From 0 to 1."),
        "do": Operand("B T H V"),
        "initial_state": Operand("B H K V", "fp32", optional=True, note="Optional."),
        "dht": Operand("B H K V", "fp32", optional=True, note="Optional, with or without initial_state."),
    },
    outputs={
        "dq": Operand("B T H K"),
        "dk": Operand("B T H K"),
        "dv": Operand("B T H V"),
        "dg": Operand("B T H", "fp32"),
        "dbeta": Operand("B T H"),
        "dh0": Operand("B H K V", "fp32", note="None without initial_state."),
    },
    contained_by="B H",
    timed_at={"B": 8, "T": 2048, "H": 16, "K": 128, "V": 128},
    usual=({"K": 64, "V": 64}, {"K": 16, "V": 16}),
    own_pattern="signed",
    calls={
        "with both states": Variant(("initial_state", "dht")),
        "with initial_state alone": Variant(("initial_state",)),
        "with dht alone": Variant(("dht",)),
        "with scale=0.37": Variant(scalars={"scale": 0.37}),
    },
    base_variant="with both states",
    # In fp32, a chunk's summed log-decay can reach the hundreds before it is differenced and exponentiated.
    roundoff={"fp32": 2.0**-18, "fp16": 2.0**-11, "bf16": 2.0**-8},
    floors=_cancelled_terms,
    amplifies=_key_coherence,
    batch=Batch("B", ("q", "k", "v", "g", "beta", "do", "initial_state", "dht")),
    adjoint=Adjoint(
        _weighted_outputs,
        {"dq": "q", "dk": "k", "dv": "v", "dg": "g", "dbeta": "beta", "dh0": "initial_state"},
        upstream=("do", "dht"),
    ),
    vast=(
        Probe(sizes={"B": 3, "T": 5, "H": 2, "K": 32, "V": 32}, dtype="bf16", repeats=11_000),
        Probe(sizes={"B": 3, "T": 128, "H": 2, "K": 32, "V": 128}, dtype="bf16", repeats=21_900),
        Probe(sizes={"B": 3, "T": 128, "H": 2, "K": 128, "V": 32}, dtype="bf16", repeats=21_900),
    ),
)
