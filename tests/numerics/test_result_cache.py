"""The oracle's results are kept for the next candidate, within a limit on their real size."""

import torch

from kgen_guard.numerics.budget import Expected
from kgen_guard.numerics.result_cache import ResultCache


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
