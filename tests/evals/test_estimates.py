"""pass@k and its intervals, against enumeration, SciPy and a published example."""

from itertools import combinations, product
from math import prod
from statistics import fmean

import pytest
from scipy import stats

from kgen_guard.evals.statistics import gap, pass_at_k, rate


def attempts(n, passed):
    return [True] * passed + [False] * (n - passed)


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for n in range(1, 9):
        for c, k in product(range(n + 1), range(1, n + 1)):
            assert pass_at_k(n, c, k) == pytest.approx(fmean(map(any, combinations(attempts(n, c), k))))
    assert pass_at_k(10_000, 13, 100) == pytest.approx(stats.hypergeom.sf(0, 10_000, 13, 100))


def test_pass_at_k_is_unbiased():
    n, k, p = 12, 5, 0.17
    assert sum(stats.binom.pmf(c, n, p) * pass_at_k(n, c, k) for c in range(n + 1)) == pytest.approx(1 - (1 - p) ** k)


@pytest.mark.parametrize("passes", [(0, 0, 0), (10, 10, 10), (1, 0, 0), (3, 9, 5)])
def test_the_interval_of_pass_at_1_is_wilsons(passes):
    found = rate([attempts(10, c) for c in passes])
    expected = stats.binomtest(sum(passes), 30).proportion_ci(method="wilson")
    assert (found.value, found.low, found.high) == pytest.approx((sum(passes) / 30, *expected))


def test_at_k_equal_to_n_each_task_is_one_trial():
    found = rate([attempts(5, c) for c in (0, 1, 5, 0, 2, 0, 0)], k=5)
    assert (found.low, found.high) == pytest.approx(tuple(stats.binomtest(3, 7).proportion_ci(method="wilson")))


def test_tasks_weigh_the_same_however_many_attempts_were_counted():
    assert rate([attempts(9, 9), attempts(1, 0)]).value == 0.5


@pytest.mark.parametrize("k", [1, 2, 4])
@pytest.mark.parametrize("chances", [(0.3, 0.3, 0.3), (0.02, 0.5, 0.9), (0.05, 0.1, 0.02)])
def test_the_interval_covers_the_true_rate(k, chances):
    """Exactly, over every possible result. No interval for a count keeps to 95% everywhere."""
    sizes = (8, 8, 5)
    truth = fmean(1 - (1 - p) ** k for p in chances)
    chance = [stats.binom.pmf(range(n + 1), n, p) for n, p in zip(sizes, chances, strict=True)]
    covered = 0
    for passes in product(*(range(n + 1) for n in sizes)):
        found = rate(list(map(attempts, sizes, passes)), k)
        covered += (found.low <= truth <= found.high) * prod(of[c] for of, c in zip(chance, passes, strict=True))
    assert covered > 0.92


def test_the_gap_has_the_published_bonett_price_interval():
    """The data of Cavo et al. 2012, and the result that R's contingencytables package gives for them."""
    pairs = [(True, True)] * 59 + [(True, False)] * 6 + [(False, True)] * 16 + [(False, False)] * 80
    found = gap([[a for a, _ in pairs]], [[b for _, b in pairs]])
    assert (found.value, found.low, found.high) == pytest.approx((-0.0621, -0.1195, -0.0032), abs=5e-5)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("cells", [(0.3, 0.4, 0.0, 0.3), (0.1, 0.1, 0.05, 0.75)])
def test_the_gaps_interval_covers_the_true_gap(k, cells):
    n, (both, loose, strict, _) = 12, cells
    truth = (1 - both - strict) ** k - (1 - both - loose) ** k
    tables = [(*three, n - sum(three)) for three in product(range(n + 1), repeat=3) if sum(three) <= n]
    covered = 0
    for (a, b, c, d), chance in zip(tables, stats.multinomial.pmf(tables, n, cells), strict=True):
        found = gap([attempts(n, a + b)], [attempts(a + b, a) + attempts(c + d, c)], k)
        covered += chance * (found.low <= truth <= found.high)
    assert covered > 0.92
