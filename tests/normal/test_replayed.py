"""Replayed steps of the normal families: every covariance type, priors, gaps and floors."""

import numpy as np
import pytest

from fasthmm._fit.em import EM, Run, em_step
from tests.normal.helpers import FAMILIES, START, TRANSMAT, drawn_case
from tests.test_replay import assert_replays_are_steps, task


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("size", "share"), [(1, 0.1), (4, 0), (4, 0.2)])
def test_every_setting(name, size, share):
    family, X = drawn_case(name, size, share)
    assert_replays_are_steps(*task(family, X, [120, 180], START, TRANSMAT), n_steps=4)


@pytest.mark.parametrize("name", [name for name in FAMILIES if "prior" not in name])
@pytest.mark.parametrize("floor", ["given", "collinear"])
def test_covariances_on_their_floor(name, floor):
    family, X = drawn_case(name, 3, 0)
    if floor == "given":
        family = family.replace(min_covar=1.5)
    else:
        X[:, 2] = X[:, 0]
    model, source = task(family, X, None, START, TRANSMAT)
    free = set(model.values())
    run, history = Run(model, em := EM(model, source, free), accelerated=False), []
    run.advance(4)
    assert em.steps.recorded
    for _ in range(4):
        objective, model = em_step(model, source, free)
        history.append(objective)
    # A matrix that is flat but for its floor magnifies rounding by 1e8.
    np.testing.assert_allclose(run.history, history, rtol=1e-11 if floor == "given" else 1e-7)
