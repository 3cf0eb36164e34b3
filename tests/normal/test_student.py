"""`StudentT` and `LogNormal`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fasthmm
from fasthmm.emissions import LogNormal, StudentT
from tests.normal.helpers import (
    assert_rising,
    assert_stationary_point,
    preset,
    random_covars,
    stepped,
    with_gaps,
)


def student(kind, dofs=(3.0, 6.0)):
    scales = random_covars(np.random.default_rng(0), kind, (2,), 2)
    return StudentT(np.array([[0.0, 0], [3, 2]]), scales, np.array(dofs), kind)


@pytest.mark.parametrize("share", [0, 0.2])
@pytest.mark.parametrize("kind", ["diag", "full"])
def test_em_climbs_to_a_maximum(kind, share):
    X = with_gaps(preset(student(kind)).sample(800, 0)[0], np.random.default_rng(0), share)
    model = preset(student(kind, (30, 1)), tol=1e-9).fit(X)
    assert_rising(model)
    assert_stationary_point(model, X)


@pytest.mark.parametrize("dofs", [0.8, 4, 15, 1e9])
def test_one_state_reaches_scipys_fit_in_few_steps(dofs):
    x = stats.t.rvs(dofs, 5, 2, size=5000, random_state=0)
    model = preset(StudentT([[4.0]], [[1.0]], [8.0]), [1.0], [[1.0]], n_iter=30).fit(x)
    assert model.monitor_.converged
    assert model.score(x) > stats.t.logpdf(x, *stats.t.fit(x)).sum() - 0.01


@pytest.mark.parametrize("kind", ["diag", "full"])
def test_units_do_not_matter(kind):
    family, scale, shift = student(kind), np.array([1e-6, 1.0]), np.array([0, 1e9])
    X, squares = (
        preset(family).sample(500, 0)[0],
        scale**2 if kind == "diag" else np.outer(scale, scale),
    )
    moved = family.replace(
        locations=family.locations * scale + shift, dispersions=family.dispersions * squares
    )
    plain, other = stepped(preset(family), X, 6), stepped(preset(moved), X * scale + shift, 6)
    assert_allclose(other.emission_.dofs, plain.emission_.dofs, rtol=1e-4)
    assert_allclose(other.emission_.dispersions / squares, plain.emission_.dispersions, rtol=1e-4)


@pytest.mark.parametrize("held", ["locations", "dispersions", "dofs"])
def test_a_held_parameter_stays_while_the_others_gain(held):
    X, model = preset(student("full")).sample(500, 0)[0], preset(student("full", (20, 2)))._model()
    observed = preset(student("full"))._observe(model, X, None)
    model = model._replace(emission=model.emission.prepare(2, observed.data))
    before, history = model.values()[held], []
    for _ in range(6):
        sums = observed.expect(model)
        history.append(sums.log_likelihood)
        model = model._replace(
            emission=model.emission.m_step(sums.emission, model.values().keys() - {held})
        )
    assert_array_equal(model.values()[held], before)
    assert np.diff(history).min() > -1e-9 and history[-1] > history[0] + 1


def test_the_search_finds_states_under_cauchy_tails():
    X, states = preset(student("diag", (1, 1))).sample(2000, 0)
    agreement = (fasthmm.HMM(2, StudentT(), random_state=0).fit(X).predict(X) == states).mean()
    assert max(agreement, 1 - agreement) > 0.85


def test_cdfs_and_means_match_scipy_and_samples():
    means, variances, values = (
        np.array([[0.0], [1]]),
        np.array([[0.25], [0.5]]),
        np.array([[-1], [0], [0.5], [4]]),
    )
    for family, reference in (
        (
            StudentT(means, variances, np.array([3.0, 9])),
            stats.t([[3], [9]], means, variances**0.5),
        ),
        (LogNormal(means, variances), stats.lognorm(variances**0.5, scale=np.exp(means))),
    ):
        assert_allclose(family.cdf(values), reference.cdf(values[:, None]))
        assert_allclose(family.mean(), reference.mean())
        X, states = preset(family).sample(5000, 0)
        assert stats.kstest(family.cdf(X)[np.arange(5000), states, 0], "uniform").pvalue > 1e-3


def test_lognormal_fits_the_logarithms():
    X = np.random.default_rng(0).integers(1, 200, (300, 2), np.uint8)
    family, logs = (
        fasthmm.HMM(1, LogNormal(covariance_type="full")).fit(X).emission_,
        np.log(X * 1.0),
    )
    assert_allclose(family.means[0], logs.mean(axis=0))
    assert_allclose(family.covars[0], np.cov(logs.T, ddof=0))


def test_bad_input():
    with pytest.raises(ValueError, match=r"positive numbers.*has 0.0 at row 1, column 1"):
        fasthmm.HMM(1, LogNormal()).fit([[1, np.nan], [2, 0]])
    for changes, message in (
        ({"dofs": [3, 0]}, r"dofs_\[1\] is 0"),
        ({"dofs": np.ones((2, 2))}, "dofs_ must have shape"),
        ({"dispersions": np.ones((2, 3))}, "dispersions_ must have shape"),
        ({"covariance_type": "tied"}, "must be 'diag' or 'full'"),
    ):
        with pytest.raises(ValueError, match=message):
            preset(student("diag").replace(**changes)).score([[0, 0]])
