"""The oracle's results are kept for the next candidate, within a limit on their real size."""

import torch

from kgen_guard.core.records import Probe
from kgen_guard.numerics import oracle
from kgen_guard.numerics.budget import Expected
from kgen_guard.numerics.result_cache import ResultCache
from kgen_guard.ops.loaders import resolve_op


def test_the_result_that_was_used_longest_ago_goes_first():
    cache, computed = ResultCache(5 * 2**20), []

    def get(key):
        def compute():
            computed.append(key)
            return {"y": Expected(torch.zeros(2**18), torch.float32, torch.zeros(2**18)), "none": None}

        return cache.get(key, compute)

    first = get("a")
    assert [get(key) is first for key in "bacab"] == [False, True, False, True, False]
    assert computed == ["a", "b", "c", "b"]


def test_one_candidates_own_probes_push_out_none_that_all_share(monkeypatch):
    monkeypatch.setattr(oracle, "_CACHE", ResultCache(2**16))
    op = resolve_op("relu")
    first, shared = oracle.Oracle(op, "cpu"), Probe(sizes={"M": 8, "N": 8})
    case = first.case(shared)
    first.probes_are_shared = False
    for seed in range(1, 100):
        first.case(shared.but(seed=seed))
    assert first.case(shared) is case and oracle.Oracle(op, "cpu").case(shared) is case
