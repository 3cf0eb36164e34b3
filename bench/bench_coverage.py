"""Whether intervals cover the truth. It is slow, so only `make bench PART=coverage` runs it.

FASTHMM_COVERAGE_RUNS sets the number of simulated data sets for each family.
"""

import os

import numpy as np
import pytest

from tests.families import CASES

N_RUNS = int(os.environ.get("FASTHMM_COVERAGE_RUNS", "200"))


@pytest.mark.parametrize("name", CASES)
def test_coverage(record, name):
    """How often 95% intervals from the Hessian hold the truth, with 3 states and 3,000 rows"""
    truth, covered, n_problems = CASES[name].model(), [], 0
    values = {"transmat": truth.transmat_, **truth.emission.checked(3).values()}
    circular = {each.name for each in truth.emission.parameters() if each.domain == "angle"}
    for seed in range(N_RUNS):
        X = truth.sample(3000, seed)[0]
        # From the true values, so that the states keep their names.
        result = CASES[name].model(init_params="").fit(X).uncertainty(X)
        n_problems += bool(result.problems)
        intervals, hits = result.intervals(), []
        for parameter, value in values.items():
            lower, upper = intervals[parameter]
            if parameter in circular:
                value = lower + (value - lower) % (2 * np.pi)
            hits.append(np.where(lower == lower, (lower <= value) & (value <= upper), np.nan))
        covered.append(np.concatenate(hits, axis=None))
    shares = np.nanmean(covered, axis=0)
    row = {"case": name, "data sets": N_RUNS, "covered, %": round(100 * shares.mean(), 1)}
    row["worst parameter, %"] = round(100 * shares.min(), 1)
    row["without an interval, %"] = round(100 * np.isnan(covered).mean(), 2)
    record(row | {"warnings": n_problems})
    assert 0.93 <= shares.mean() <= 0.97
