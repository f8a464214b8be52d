"""Runs cuDNN's Hopper kernels for GDN and KDA through the gates, within the range that they document.

    python benchmarks/cudnn_gates.py [OP ...]

That range is bf16, head size 128, at most 65,535 sequences times heads, and for KDA a log-decay above -5. Smaller heads
are padded with zeros, which changes no result. No probe has 2^31 elements, since those have too many sequences.
"""

import sys
from dataclasses import replace

import kgen_guard
from kgen_guard.core.contract import Contract
from kgen_guard.ops.loaders import resolve_op

FUNCTIONS = {"gdn_backward": "gated_delta_net", "kda_backward": "kimi_delta_attention"}

WRAPPER = """
import torch
from cudnn.linear_attention import FUNCTION
from torch.nn.functional import pad

def widened(x):
    return pad(x, (0, 128 - x.shape[-1]))

@torch.enable_grad()
def OP(q, k, v, g, beta, do, scale=None, initial_state=None, dht=None):
    (B, T, H, K), V = q.shape, v.shape[-1]
    if q.dtype != torch.bfloat16 or max(K, V) > 128:
        raise ValueError("outside cuDNN's range")
    start = g.new_zeros(B, H, K, V) if initial_state is None else initial_state
    q, k, v, g, beta, start = leaves = [x.detach().requires_grad_() for x in (q, k, v, g, beta, start)]
    tokens = widened(q), widened(k), widened(v), widened(g) if g.ndim == 4 else g, beta.float()
    o, final = FUNCTION(
        *(x.flatten(0, 1).contiguous() for x in tokens),
        T * torch.arange(B + 1, dtype=torch.int32, device=q.device),
        scale=K**-0.5 if scale is None else scale,
        initial_state=widened(widened(start).mT).contiguous(),
        output_final_state=True,
    )
    outputs = o.view(B, T, H, 128)[..., :V], final.mT[..., :K, :V]
    *gradients, dh0 = torch.autograd.grad(outputs, leaves, (do, torch.zeros_like(start) if dht is None else dht))
    return *(dx.contiguous() for dx in gradients), None if initial_state is None else dh0.contiguous()
"""


def in_range(name: str):
    """Return the op, narrowed to cuDNN's range."""
    op = resolve_op(name)
    inputs = dict(op.inputs)
    if name == "kda_backward":
        inputs["g"] = replace(inputs["g"], domain=lambda x: op.inputs["g"].domain(x).clamp(min=-4.99))
    narrowed = replace(op, inputs=inputs, axes=op.axes | {"B": replace(op.axes["B"], limit=255)}, int64_offset=())
    narrowed.contract = Contract(("bf16",))
    return narrowed


if __name__ == "__main__":
    for name in sys.argv[1:] or FUNCTIONS:
        source = WRAPPER.replace("FUNCTION", FUNCTIONS[name]).replace("OP", name)
        report = kgen_guard.verify(source, in_range(name), waive=["integrity"])
        print(name, report.verdict, report.reason or "")
        for gate in report.gates:
            print(f"  {gate.id} {gate.status}, {gate.probes} probes, worst score {gate.worst_score}")
        print(report.feedback(), flush=True)
