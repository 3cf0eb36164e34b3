"""`Autoregressive`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

import fasthmm
from fasthmm.emissions import Autoregressive
from fasthmm.emissions._autoregression.least_squares import LagRegression
from fasthmm.emissions._normal.moments import Moments
from tests import oracles
from tests.normal.helpers import (
    KINDS,
    START,
    TRANSMAT,
    assert_rising,
    assert_stationary_point,
    marginal,
    preset,
    random_covars,
    stepped,
    with_gaps,
)


def random_family(order=2, size=2, kind="full"):
    rng = np.random.default_rng(order + size)
    coefficients = rng.normal(size=(2, order, size, size)) / (2.5 * order * size**0.5)
    covars = random_covars(rng, kind, (2,), size)
    return Autoregressive(order, rng.normal(size=(2, size)), coefficients, covars, kind)


def predicted(family, k, earlier):
    lags = zip(family.coefficients[k], earlier[::-1], strict=False)
    return family.intercepts[k] + sum(matrix @ row for matrix, row in lags)


def plain_densities(family, X):
    """Of the rows after the lags of one sequence."""
    table = np.zeros((len(X), 2))
    for t, k in np.ndindex(table.shape):
        if t >= family.order and not np.isnan(X[t - family.order : t]).any():
            table[t, k] = marginal(X[t], predicted(family, k, X[:t]), family.covars[k])
    return table[family.order :]


@pytest.mark.parametrize("share", [0, 0.06])
@pytest.mark.parametrize(("order", "size"), [(1, 1), (3, 1), (2, 3), (1, 5)])
def test_inference_matches_the_textbook(order, size, share):
    family, lengths = random_family(order, size), [order + 1, 60, 7, 90]
    X = with_gaps(preset(family).sample(sum(lengths), 0)[0], np.random.default_rng(0), share)
    scores, posteriors = (
        preset(family).score_sequences(X, lengths),
        preset(family).predict_proba(X, lengths),
    )
    for score, rows in zip(scores, oracles.sequence_slices(len(X), lengths), strict=True):
        expected = oracles.textbook(START, TRANSMAT, plain_densities(family, X[rows]))
        assert_allclose(score, expected.log_likelihood[0], atol=1e-10)
        assert_allclose(posteriors[rows][order:], expected.posteriors, atol=1e-10)


@pytest.mark.parametrize(("order", "size"), [(1, 1), (2, 3)])
@pytest.mark.parametrize("length", [6, 30_000])
def test_a_step_is_weighted_least_squares(order, size, length):
    family, lengths = random_family(order, size), [length] * (60_000 // length)
    X = preset(family).sample(60_000, 0)[0]
    rows = np.flatnonzero(np.arange(60_000) % length >= order)
    weights, new = (
        preset(family).predict_proba(X, lengths)[rows],
        stepped(preset(family), X, 1, lengths).emission_,
    )
    design = np.hstack([np.ones((len(rows), 1))] + [X[rows - 1 - lag] for lag in range(order)])
    for k in range(2):
        root = weights[:, [k]] ** 0.5
        solution = np.linalg.lstsq(design * root, X[rows] * root)[0]
        residuals = (X[rows] - design @ solution) * root
        assert_allclose(new.intercepts[k], solution[0], atol=1e-10)
        assert_allclose(np.hstack(new.coefficients[k]), solution[1:].T, atol=1e-10)
        assert_allclose(new.covars[k], residuals.T @ residuals / weights[:, k].sum(), atol=1e-10)


def test_statsmodels_agrees_and_finds_nothing_better():
    x = preset(random_family(2, 1)).sample(1000, 0)[0][:, 0]
    model = fasthmm.HMM(2, Autoregressive(2), stationary=True, random_state=0, tol=1e-9).fit(x)
    oracle = MarkovRegression(
        x[2:], 2, exog=np.column_stack([x[1:-1], x[:-2]]), switching_variance=True
    )
    family = model.emission_
    numbers = [
        model.transmat_[:, 0],
        family.intercepts,
        family.coefficients[:, :, 0, 0].T,
        family.covars,
    ]
    numbers = np.concatenate([each.ravel() for each in numbers])
    assert_allclose(model.score(x), oracle.loglike(numbers), rtol=1e-12)
    assert_allclose(
        model.predict_proba(x)[2:],
        oracle.smooth(numbers).smoothed_marginal_probabilities,
        atol=1e-10,
    )
    assert oracle.fit(numbers, em_iter=0, cov_type="none").llf < model.score(x) + 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_em_with_gaps_climbs_to_a_maximum(kind):
    family = random_family(kind=kind)
    X = with_gaps(preset(family).sample(500, 0)[0], np.random.default_rng(0), 0.06)
    model = preset(family, tol=1e-10).fit(X, [200, 300])
    assert_rising(model)
    assert_stationary_point(model, X, [200, 300])


def test_units_do_not_matter():
    family, scale, shift = random_family(), np.array([1e-6, 1.0]), np.array([0, 1e9])
    X, coefficients = preset(family).sample(800, 0)[0], family.coefficients * scale[:, None] / scale
    intercepts = family.intercepts * scale + shift - coefficients.sum(axis=1) @ shift
    moved = Autoregressive(2, intercepts, coefficients, family.covars * np.outer(scale, scale))
    plain, other = (
        stepped(preset(family), X, 10).emission_,
        stepped(preset(moved), X * scale + shift, 10).emission_,
    )
    assert_allclose(other.coefficients / scale[:, None] * scale, plain.coefficients, atol=1e-5)
    assert_allclose(other.covars / np.outer(scale, scale), plain.covars, atol=1e-5)


def test_noise_is_found_under_a_trend_that_dwarfs_it():
    steps = 1000 + 0.01 * np.random.default_rng(0).normal(size=50_000)
    family = fasthmm.HMM(1, Autoregressive()).fit(steps.cumsum()).emission_
    assert_allclose(family.covars.item(), steps.var(), rtol=1e-3)


def test_collinear_lags_predict_as_one_of_them_does():
    x = preset(random_family(1, 1)).sample(500, 0)[0]
    alone, twice = (fasthmm.HMM(1, Autoregressive()).fit(X).emission_ for X in (x, x * [1, 1e6]))
    assert_allclose(twice.given([[2, 2e6]]).means, alone.given([[2]]).means * [1, 1e6], rtol=1e-6)


def test_sums_under_different_slopes_add_up():
    rng = np.random.default_rng(0)
    rows, slopes = rng.normal(size=(60, 3)), rng.normal(size=(2, 1, 1, 2))

    def regression(rows, slopes):
        stacked = np.hstack([rows[:, :2], rows[:, 2:] - rows[:, :2] @ slopes[0].T])
        return LagRegression(slopes, Moments.of_rows(stacked[None], np.ones((len(rows), 1))))

    total = regression(rows[:25], slopes[0])
    total += regression(rows[25:], slopes[1])
    free = np.linalg.lstsq(np.hstack([rows[:, :2], np.ones((60, 1))]), rows[:, 2])[0]
    assert_allclose(total.best_slopes(slopes[0], None).ravel(), free[:2])
    held = np.linalg.lstsq(rows[:, :2], rows[:, 2] - 0.5)[0]
    assert_allclose(total.best_slopes(slopes[0], np.array([[0.5]])).ravel(), held)


def test_the_search_tells_states_apart_by_their_dynamics_alone():
    family = Autoregressive(
        1, np.zeros((2, 1)), np.reshape([0.7, -0.7], (2, 1, 1, 1)), np.ones((2, 1, 1))
    )
    X = preset(family, transmat=0.96 * np.eye(2) + 0.02).sample(3000, 0)[0]
    model = fasthmm.HMM(2, Autoregressive(), random_state=0, n_init=1).fit(X)
    assert_allclose(np.sort(model.emission_.coefficients.ravel()), [-0.7, 0.7], atol=0.06)


def test_given_simulate_and_row_cdf_follow_the_recursion():
    family, rng = random_family(), np.random.default_rng(0)
    history, states = rng.normal(size=(2, 2)), rng.integers(0, 2, (400, 6))
    assert_allclose(family.given(history).means, [predicted(family, k, history) for k in (0, 1)])
    quiet = family.replace(covars=family.covars * 1e-40).simulate(states, history, rng)
    rows = list(history)
    for k in states[7]:
        rows.append(predicted(family, k, rows))
    assert_allclose(quiet[7], rows[2:])

    paths = np.concatenate(
        [np.tile(history, (400, 1, 1)), family.simulate(states, history, rng)], 1
    )
    shares = family.row_cdf(family.read(paths, None, None), None).reshape(400, 8, 2, 2)
    assert_array_equal(np.isnan(shares).any(axis=(0, 2, 3)), np.arange(8) < 2)
    own = np.take_along_axis(shares[:, 2:], states[:, :, None, None], 2).reshape(-1, 2)
    assert stats.kstest(own, "uniform").pvalue.min() > 1e-3


def test_mean_is_the_point_of_rest():
    family = random_family()
    for k, mean in enumerate(family.mean()):
        assert_allclose(predicted(family, k, [mean, mean]), mean)
    assert preset(family).sample(0)[0].shape == (0, 2)


def test_bad_input():
    family, X = random_family(), np.ones((5, 2))
    for changes, message in (
        ({"order": 0}, "order must be a whole number from 1"),
        ({"order": 3}, "coefficients_ must have shape"),
        ({"intercepts": np.ones((2, 3))}, "intercepts_ must have shape"),
        ({"covars": np.ones((2, 2, 2))}, "positive definite"),
    ):
        with pytest.raises(ValueError, match=message):
            preset(family.replace(**changes)).score(X)
    with pytest.raises(ValueError, match="sequence 1 has 2 rows"):
        preset(family).score(X, [3, 2])
    with pytest.raises(ValueError, match=r"history\[1, 0\] is nan"):
        family.given([[0, 0], [np.nan, 0]])
