"""The worst relative L2 error of the delta rules in bf16 as their keys grow parallel, beside the installed peers'.

    python benchmarks/crowded_keys.py [OP ...]

A head's keys share one direction, so that two of them have the given mean cosine. All else is as in `kgen-guard bench`.
"""

import sys
from dataclasses import replace

import torch

from kgen_guard.evals.bench.contenders import contenders_of
from kgen_guard.evals.bench.records import Plan
from kgen_guard.evals.bench.workload import Workload

SHAPE = (2, 512, 8)
COSINES = (0.0, 0.5, 0.8, 0.95, 1.0)


def crowded(work: Workload, cosine: float) -> Workload:
    k = work.inputs["k"].detach()
    mixed = cosine**0.5 * k[:, -1:].float() + (1 - cosine) ** 0.5 * k.float()
    keys = torch.nn.functional.normalize(mixed, dim=-1).to(k.dtype)
    return replace(work, inputs=work.inputs | {"k": keys.requires_grad_()})


if __name__ == "__main__":
    ops, backends = sys.argv[1:] or ["gdn_backward", "kda_backward", "gdn2_backward"], ["triton", "native"]
    plan = Plan(ops=ops, shapes=[SHAPE], backends=backends, head_size=128, dtype="bf16", decay=0.05, peers=True)
    print(f"{torch.cuda.get_device_name()}, mean cosines {COSINES}")
    for op in ops:
        plain = Workload.draw(op, SHAPE, plan, "cuda")
        works = [crowded(plain, cosine) for cosine in COSINES]
        for contender in (one for one in contenders_of(plan, print) if op in one.ops):
            with contender.ready(plain, print) as forward:
                worst = [max(work.errors(forward).items(), key=lambda item: item[1]) for work in works]
            print(f"{op:14}{contender.name:12}", *(f"{error:.1e} {name:6}" for name, error in worst), flush=True)
