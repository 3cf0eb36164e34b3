"""The Q function of each normal family: its gradient, its maximum and its bound."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.normal.helpers import FAMILIES, START, TRANSMAT, drawn_case
from tests.test_replay import task

CASES = pytest.mark.parametrize(("size", "share"), [(1, 0.1), (3, 0), (3, 0.2)])


def prepared(name, size, share):
    family, X = drawn_case(name, size, share)
    model, source = task(family, X, [100, 200], START, TRANSMAT)

    def score(family):
        return source.expect(model._replace(emission=family)).log_likelihood

    return model.emission, source.expect(model).emission, score


def directions(family, rng):
    for name, _, domain, _ in family.parameters():
        change = rng.normal(size=family.values()[name].shape)
        if domain == "covariance":
            change += change.swapaxes(-1, -2)
        if domain == "simplex":
            change -= change.mean(axis=-1, keepdims=True)
        yield name, change


def moved(family, name, change):
    return family.with_values({name: family.values()[name] + change})


def assert_gradient(function, family, gradient):
    assert gradient.keys() == family.values().keys()
    for name, change in directions(family, np.random.default_rng(0)):
        up, down = (function(moved(family, name, step * change)) for step in (1e-6, -1e-6))
        assert gradient[name].shape == change.shape
        found = (gradient[name] * change).sum()
        assert_allclose(found, (up - down) / 2e-6, rtol=1e-6, atol=1e-5, err_msg=name)


@CASES
@pytest.mark.parametrize("name", [name for name in FAMILIES if "prior" not in name])
def test_fishers_identity_and_the_bound(name, size, share):
    family, sums, score = prepared(name, size, share)
    value, gradient = family.q_function(sums)
    assert_gradient(score, family, gradient)
    for parameter, change in directions(family, np.random.default_rng(1)):
        other = moved(family, parameter, 0.03 * change)
        assert score(other) - score(family) >= other.q_function(sums)[0] - value


@CASES
@pytest.mark.parametrize("name", FAMILIES)
def test_the_gradient_at_other_parameters(name, size, share):
    family, sums, _ = prepared(name, size, share)
    other = drawn_case(name, size, share, seed=1)[0].values()
    other = family.with_values({n: 1.5 * v if n == "dofs" else v for n, v in other.items()})
    assert_gradient(lambda each: each.q_function(sums)[0], other, other.q_function(sums)[1])


@CASES
@pytest.mark.parametrize("name", [name for name in FAMILIES if "student" not in name])
def test_the_m_step_reaches_the_maximum(name, size, share):
    family, sums, _ = prepared(name, size, share)
    value, gradient = family.m_step(sums, set(family.values())).q_function(sums)
    assert value > family.q_function(sums)[0]
    for parameter, change in directions(family, np.random.default_rng(0)):
        assert abs((gradient[parameter] * change).sum()) < 1e-9, parameter


@CASES
@pytest.mark.parametrize("name", ["student-diag", "student-full"])
def test_a_step_of_a_t_gains_what_its_q_function_promises(name, size, share):
    family, sums, score = prepared(name, size, share)
    moments = sums["moments"]
    dispersions = (moments.scatter / sums["counts"][:, :, None]).reshape(family.dispersions.shape)
    value, gradient = family.replace(locations=moments.mean, dispersions=dispersions).q_function(
        sums
    )
    assert_allclose(gradient["locations"], 0, atol=1e-9)
    assert_allclose(gradient["dispersions"], 0, atol=1e-9)
    gain = score(family.m_step(sums, set(family.values()))) - score(family)
    assert gain >= value - family.q_function(sums)[0] > 0
