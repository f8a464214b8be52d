"""`kgen-guard selfcheck`: its counts, and the smallest errors that the gates catch."""

import json

import pytest

from kgen_guard.evals.selfcheck.calibration import smallest_caught
from kgen_guard.verifier.options import resolve


@pytest.mark.slow
def test_injected_errors_are_caught_near_the_dtypes_precision():
    caught = smallest_caught("rmsnorm", resolve(device="cpu"))
    assert 2**-23 < caught["CMP-01"] <= 2**-17
    assert 2**-10 < caught["PRC-01"] <= 2**-6


@pytest.mark.slow
def test_selfcheck_counts_what_it_runs(cli):
    result = cli("selfcheck", "--only", "leaky", "--seeds", 2, "--device", "cpu", "--jobs", 1, "--json")
    summary = json.loads(result.stdout)
    assert (result.returncode, summary["schema_version"], summary["passed"]) == (0, 1, True)
    counts = "controls", "controls_passed", "faults", "caught_by_loose", "caught_by_their_gate", "causes_named"
    assert [summary[name] for name in counts] == [1, 1, 1, 0, 1, 1]
    assert [outcome["seed"] for outcome in summary["outcomes"]] == [0, 1, 0]


def test_selfcheck_refuses_a_name_that_matches_nothing(cli):
    result = cli("selfcheck", "--only", "zebra", "--device", "cpu")
    assert (result.returncode, "no kernel of the zoo" in result.stderr) == (2, True)
