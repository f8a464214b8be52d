"""Any function from prompt to reply can be the loop's model.

The one here needs no key: it sends a kernel that forgets to subtract the row's maximum, and adds that
line once the verifier has rejected it. Replace its body with a call to your own model or agent.
"""

import kgen_guard

KERNEL = """
import torch
import triton
import triton.language as tl


@triton.jit
def rows(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * n
    columns = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + start + columns, columns < n, other=-float("inf")).to(tl.float32)
    {shift}
    e = tl.exp(x)
    tl.store(y_ptr + start + columns, e / tl.sum(e, 0), columns < n)


def softmax(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    n = x.shape[-1]
    rows[(x.numel() // n,)](x, y, n, BLOCK=triton.next_power_of_2(n))
    return y
"""


def model(prompt: str) -> str:
    return KERNEL.format(shift="x -= tl.max(x, 0)" if "Why it was rejected" in prompt else "")


if __name__ == "__main__":
    result = kgen_guard.repair_loop("softmax", model, rounds=3)
    for round in result.rounds:
        failed = [gate.id for gate in round.report.gates if gate.status == "fail"] if round.report else []
        print(f"round {round.number}: {round.outcome}", *failed)
    print(f"{result.verdict}; the prompts, kernels and reports are in {result.folder}")
    raise SystemExit(0 if result.passed else 1)
