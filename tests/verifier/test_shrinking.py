import torch

from kgen_guard.gates import by_id
from kgen_guard.probing.evidence import finding
from kgen_guard.verifier.explain.explanation import attribute
from kgen_guard.verifier.explain.shrinking import Shrinker
from support.in_process import context_for

VALUES = by_id("CMP-01")


def first_64_only(x):
    return x[:, :64].float().sum(-1).to(x.dtype)


def shrinker_for(function, **changes):
    context = context_for("sum", function)
    (found,) = VALUES.run(context, context.base.but(**changes)).findings
    return Shrinker(context, VALUES, found), context


def test_the_smallest_failing_size_and_the_edge_before_it_are_found():
    shrinker, _ = shrinker_for(first_64_only, sizes={"M": 7, "N": 211})
    shrinker.smallest()
    assert shrinker.probe.sizes == {"M": 1, "N": 65}
    assert shrinker.edges == {"N": (64, 65)}
    assert shrinker.found.probe == shrinker.probe


def test_only_the_differences_that_the_failure_needs_are_kept():
    def wrong_in_bf16(x):
        return (x.float().sum(-1) * (2 if x.dtype == torch.bfloat16 else 1)).to(x.dtype)

    shrinker, context = shrinker_for(wrong_in_bf16, dtype="bf16", pattern="large", sizes={"M": 7, "N": 211})
    gate, _ = attribute(context, shrinker.found)
    shrinker.towards_base()
    assert (shrinker.probe, gate.id) == (context.base.but(dtype="bf16"), "PRC-01")


def test_a_smaller_probe_that_fails_in_another_way_is_not_adopted():
    def refuses_short_rows(x):
        if x.shape[1] < 100:
            raise ValueError("too short")
        return first_64_only(x)

    shrinker, _ = shrinker_for(refuses_short_rows)
    shrinker.smallest()
    assert (shrinker.probe.sizes["N"], shrinker.found.kind) == (100, "wrong_values")


def test_a_crash_is_not_provoked_again():
    context = context_for("sum", first_64_only)
    shrinker = Shrinker(context, VALUES, finding("crash", "it died", context.base.but(dtype="fp16")))
    shrinker.towards_base()
    shrinker.smallest()
    assert context.client.probes == []
