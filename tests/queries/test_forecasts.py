"""forecast and pseudo_residuals."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp, ndtri_exp

import fasthmm
from fasthmm._inference import filtering
from tests.queries.cases import (
    CASES,
    MIXING,
    NUMERIC,
    START,
    column,
    distribution,
    gaussian,
    log_emission,
    long_case,
    poisson,
)

EARTHQUAKES = Path(__file__).parents[3] / "shared/data/earthquakes.csv"


@pytest.mark.parametrize("name", CASES)
def test_a_forecast_is_the_posterior_of_missing_rows(name, parts):
    model, X, lengths = case = CASES[name]
    extended = np.vstack([case.sequences()[-1], np.full((2, X.shape[1]), np.nan)])
    states = case.enumerate(extended).posteriors[-2:]
    found = model.forecast(X, lengths, steps=2)
    assert_allclose(found.states, states, atol=1e-10)
    if name not in NUMERIC:
        assert_allclose(found.probabilities, states @ model.emissionprob_)
        assert found.quantiles is None
        return
    assert found.probabilities is None
    assert_allclose(found.mean, states @ distribution(model).mean(), atol=1e-9)

    def levels_at(values):
        return np.einsum("nk,nqkd->nqd", states, distribution(model).cdf(values[:, :, None]))

    levels = np.broadcast_to(column(0.05, 0.5, 0.95), found.quantiles.shape)
    if name == "counts":
        assert_array_equal(found.quantiles, found.quantiles.round())
        assert (levels_at(found.quantiles - 1) < levels).all()
        assert (levels_at(found.quantiles) >= levels).all()
    else:
        assert_allclose(levels_at(found.quantiles), levels)


@pytest.mark.parametrize("unit", [1e-100, 1.0, 1e100])
def test_quantiles_in_any_unit(unit):
    model, levels = gaussian([1], np.ones((1, 1)), [-3 * unit], unit**2), [1e-9, 0.3, 0.999]
    found = model.forecast([[0.0]], steps=50, quantiles=levels).quantiles
    assert_allclose(found[:, :, 0], np.tile(stats.norm.ppf(levels) - 3, (50, 1)) * unit)


def test_the_end_of_a_long_sequence():
    for name in ("onward", "plane"):
        model, X, _ = case = long_case(name)
        expected = case.textbook().filtered[-1] @ model.transmat_
        assert_allclose(model.forecast(X, steps=1).states[0], expected, atol=1e-10)


def test_labels_have_probabilities_and_no_mean():
    model = fasthmm.CategoricalHMM(1).fit(list("abbb"))
    found = model.forecast(list("ab"), steps=1)
    assert found.mean is None
    assert_allclose(found.probabilities, [[0.25, 0.75]])
    with pytest.raises(ValueError, match="no distribution function"):
        model.pseudo_residuals(list("ab"))


@pytest.mark.skipif(not EARTHQUAKES.exists(), reason="../shared/data is absent")
def test_published_earthquake_forecasts():
    X = np.loadtxt(EARTHQUAKES, delimiter=",", skiprows=1)[:, -1:]
    model = fasthmm.PoissonHMM(3, stationary=True, random_state=0, tol=1e-9, n_iter=2000).fit(X)
    states = model.forecast(X, steps=10).states[:, model.lambdas_[:, 0].argsort()]
    assert_allclose(states[[0, 9]], [[0.951, 0.028, 0.021], [0.674, 0.220, 0.107]], atol=6e-4)


def normal_scores(model, X, log_weights):
    """From whichever tail is smaller, in logs."""
    family, values = distribution(model), X[:, None]
    below, above = family.logcdf(values), family.logsf(values)
    if hasattr(model, "lambdas_"):
        below = np.logaddexp(below, family.logcdf(values - 1)) - np.log(2)
        above = np.logaddexp(above, family.logsf(values - 1)) - np.log(2)
    log_weights = log_weights - logsumexp(log_weights, axis=1, keepdims=True)
    below, above = (logsumexp(log_weights[:, :, None] + tail, axis=1) for tail in (below, above))
    return np.where(below < above, ndtri_exp(below), -ndtri_exp(above))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", NUMERIC)
@pytest.mark.parametrize("kind", ["forecast", "ordinary"])
def test_residuals_against_all_paths(name, kind, parts):
    model, X, lengths = case = CASES[name]
    log_weights = []
    for sequence in case.sequences():
        for t in range(len(sequence)):
            others = sequence[: t + 1 if kind == "forecast" else None].copy()
            others[t] = np.nan
            every = case.enumerate(others)
            states = range(model.n_components)
            log_weights.append([logsumexp(every.log_probs[every.paths[:, t] == k]) for k in states])
    found = model.pseudo_residuals(X, lengths, kind=kind)
    assert_array_equal(np.isnan(found), np.isnan(X))
    assert_allclose(found, normal_scores(model, X, np.array(log_weights)), rtol=1e-9, atol=1e-9)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", ["onward", "plane"])
def test_residuals_of_long_input(name, monkeypatch):
    monkeypatch.setattr(filtering, "CHUNK_ENTRIES", 7000)
    model, X, _ = case = long_case(name)
    reference = case.textbook()
    earlier = reference.log_alpha - log_emission(model, X)
    for kind, log_weights in [("forecast", earlier), ("ordinary", earlier + reference.log_beta)]:
        expected = normal_scores(model, X, log_weights)
        assert_allclose(model.pseudo_residuals(X, kind=kind), expected, atol=1e-8)


def test_forecast_residuals_of_the_true_model_are_white_noise():
    model = gaussian(START, MIXING, [0, 3, 9], [[1], [4], [0.2]])
    residuals = model.pseudo_residuals(model.sample(20_000, random_state=0)[0])[:, 0]
    assert stats.kstest(residuals, "norm").pvalue > 0.01
    assert abs(np.corrcoef(residuals[1:], residuals[:-1])[0, 1]) < 0.025


def test_far_tails():
    values = column(-1e100, -50, -7, 7, 50, 1e100)
    assert_allclose(gaussian([1], np.ones((1, 1)), [0]).pseudo_residuals(values), values)
    counts = poisson([1], np.ones((1, 1)), [5000]).pseudo_residuals(column(0, 10**6))
    assert np.isfinite(counts).all() and counts[0] < -8 and counts[1] > 8
