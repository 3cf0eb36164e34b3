"""All queries on every family, with and without covariates."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import softmax

import fasthmm
from fasthmm import emissions as e
from fasthmm.base import BaseHMM
from tests import oracles
from tests.queries.cases import Case, column, gaussian

START, TRANSMAT = [0.8, 0.2], np.array([[0.8, 0.2], [0.4, 0.6]])
COEFS = np.array([[[0, 0], [-1, 1.5]], [[0.3, -1], [0, 0]]])
SLOPES = np.array([[0.5, -0.3], [0.9, 0.0]])
LAGGED = e.Autoregressive(2, column(0, 1), SLOPES[:, :, None, None], column(1, 0.25), "diag")
ANGLES = e.VonMises(column(3.0, -2.6), column(6, 2))
FAMILIES = {
    "categorical": e.Categorical([[0.7, 0.3, 0], [0.1, 0.4, 0.5]]),
    "full": e.Gaussian([[0, 0], [1, 2]], [[[1, 0.5], [0.5, 2]], np.eye(2)], "full"),
    "mixture": e.GaussianMixture([[0.5, 0.5]] * 2, [[[0], [4]], [[1], [2]]], np.ones((2, 2, 1))),
    "student": e.StudentT(column(0, 3), column(1, 2), [5, 9]),
    "lognormal": e.LogNormal(column(0, 1), column(0.2, 0.1)),
    "gamma": e.Gamma(column(1, 5), column(1, 2), column(0.2, 0.01)),
    "angles": ANGLES,
    "negative binomial": e.NegativeBinomial(column(2, 20), column(0.5, 0.1)),
    "bernoulli": e.Bernoulli([[0.1, 0.8], [0.7, 0.9]]),
    "multinomial": e.Multinomial([[0.2, 0.8], [0.6, 0.4]], 9),
    "autoregressive": LAGGED,
    "independent": e.Independent({1: e.Poisson(column(1, 6)), 2: ANGLES, 0: LAGGED}),
}


def hmm(family, covariates=False):
    model = fasthmm.HMM(2, family)
    model.startprob_, model.transmat_ = START, TRANSMAT
    if covariates:
        model.transition_coefs_ = COEFS
    return model


def draw(name, varying, n_rows):
    model = hmm(FAMILIES[name], varying)
    covariates = np.random.default_rng(0).normal(size=(n_rows, 1)) if varying else None
    return model, model.sample(n_rows, 0, covariates=covariates)[0].astype(float), covariates


every_model = pytest.mark.parametrize(
    ("name", "varying"),
    [(name, False) for name in FAMILIES] + [("full", True), ("independent", True)],
)


@every_model
@pytest.mark.parametrize("size", [None, 1, 4])
def test_streams(name, varying, size):
    model, X, covariates = draw(name, varying, 12)
    X[6], stream, found = np.nan, model.stream(lag=2), []
    for t in range(0, len(X), size or 1):
        rows = slice(t, t + size) if size else t
        found.append(stream.update(X[rows], None if covariates is None else covariates[rows]))
        stream = pickle.loads(pickle.dumps(stream)) if t == 4 else stream
    log_likelihood, posteriors = model.score_samples(X, covariates=covariates)
    assert_allclose(np.vstack(found), model.filter(X, covariates=covariates), atol=1e-12)
    assert_allclose(stream.log_likelihood, log_likelihood, rtol=1e-12)
    assert_allclose(stream.recent, posteriors[-3:], atol=1e-12)


def arrays_in(value):
    if isinstance(value, e.Emission):
        value = tuple(value.values().values())
    if isinstance(value, tuple):
        return [array for each in value for array in arrays_in(each)]
    return [value] if isinstance(value, np.ndarray) else []


@pytest.mark.parametrize("name", [*FAMILIES, "diag"])
def test_no_result_shares_memory_with_a_parameter(name):
    family = FAMILIES.get(name, e.Gaussian(column(0, 1), column(1, 2))).checked(2)
    model = hmm(family)
    model.startprob_ = np.array(START)
    X, stream = model.sample(4, 0)[0].astype(float), model.stream(lag=1)
    results = [model.forecast(X, steps=1), model.get_stationary_distribution(), family.given(X[2:])]
    results += [stream.probabilities, stream.update(X), stream.update(X[0]), stream.recent]
    for method in ("mean", "variances", "shapes", "sizes"):
        results.append(getattr(family, method, tuple)())
    parameters = (model.startprob_, model.transmat_, family, *stream._model.values().values())
    for result in arrays_in(tuple(results)):
        assert not any(np.shares_memory(result, each) for each in arrays_in(parameters))


@every_model
def test_all_paths_add_up(name, varying, parts):
    model, X, covariates = draw(name, varying, 9)
    arguments = {"X": X, "lengths": [4, 5], "covariates": covariates}
    log_likelihood, posteriors = model.score_samples(**arguments)
    log_probs, paths = model.decode_nbest(**arguments, n=1000)
    assert_allclose(np.logaddexp.reduce(log_probs), log_likelihood, rtol=1e-12)
    assert_array_equal(paths[0], model.predict(**arguments))
    modelled = np.r_[0:4, 0:5] >= FAMILIES[name].n_lags
    assert_allclose((softmax(log_probs) @ paths)[modelled], posteriors[modelled, 1], atol=1e-12)
    drawn = model.sample_posterior(**arguments, n_paths=10_000, random_state=0)
    assert_allclose(drawn.mean(axis=0), posteriors[:, 1], atol=0.02)


@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize(
    "name", ["full", "mixture", "student", "lognormal", "angles", "autoregressive"]
)
def test_residuals_of_the_true_model_are_normal(name, varying):
    model, X, covariates = draw(name, varying, 40_000)
    n_lags = FAMILIES[name].n_lags
    X = X % (2 * np.pi) if name == "angles" else X
    for kind in ["forecast"] if n_lags else ["forecast", "ordinary"]:
        residuals = model.pseudo_residuals(X, kind=kind, covariates=covariates)
        assert np.isnan(residuals[:n_lags]).all()
        assert stats.kstest(residuals[n_lags:], "norm").pvalue.min() > 0.002


@pytest.mark.parametrize(
    "name", [name for name in FAMILIES if name not in ("categorical", "angles")]
)
def test_a_forecast_describes_continuations(name):
    model, X, _ = draw(name, False, 10)
    found, family = model.forecast(X, steps=1, quantiles=[0.3, 0.9]), model._model().emission
    family = family.given(X[-2:]) if family.n_lags else family
    rng = np.random.default_rng(0)
    rows = family.sample(rng.choice(2, 40_000, p=found.states[0]), rng)[:, :2]
    assert (abs(rows.mean(axis=0) - found.mean[0, :2]) < 4 * rows.std(axis=0) / 200).all()
    for level, quantile in zip([0.3, 0.9], found.quantiles[0, :, :2], strict=True):
        assert ((rows < quantile).mean(axis=0) < level + 0.01).all()
        assert ((rows <= quantile).mean(axis=0) > level - 0.01).all()
        assert_array_equal(quantile % 1 == 0, (rows % 1 == 0).all(axis=0))


@pytest.mark.parametrize("sign", [1, -1])
def test_angles_are_forecast_around_their_mean_direction(sign):
    family = e.VonMises(sign * ANGLES.means, ANGLES.concentrations)
    found, rng = hmm(family).forecast([[3.0]], steps=1), np.random.default_rng(0)
    angles = family.sample(rng.choice(2, 400_000, p=found.states[0]), rng)
    centre = found.mean.item()
    assert abs(np.angle(np.exp(1j * (angles - centre)).mean())) < 0.005
    around = centre + np.angle(np.exp(1j * (angles - centre)))
    assert_allclose(found.quantiles.ravel(), np.quantile(around, [0.05, 0.5, 0.95]), atol=0.015)


def test_future_covariates(parts):
    model, X, covariates = draw("full", True, 7)
    X[4:] = np.nan
    found = model.forecast(
        X[:4], steps=3, covariates=covariates[:4], future_covariates=covariates[4:]
    )
    assert_allclose(found.states, model.predict_proba(X, covariates=covariates)[4:])
    with pytest.raises(ValueError, match=r"future_covariates.* required"):
        model.forecast(X[:4], steps=3, covariates=covariates[:4])
    stream = model.stream()
    stream.update(X[0], covariates[0])
    with pytest.raises(ValueError, match="covariates are required"):
        stream.update(X[1])


def test_ordinary_residuals_with_covariates(parts):
    model, X, covariates = draw("lognormal", True, 7)
    found = model.pseudo_residuals(X, kind="ordinary", covariates=covariates)
    shares = stats.norm([0, 1], np.sqrt([0.2, 0.1])).cdf(np.log(X))
    for t in range(len(X)):
        others = np.where(np.arange(len(X))[:, None] == t, np.nan, X)
        weights = model.predict_proba(others, covariates=covariates)[t]
        assert_allclose(found[t], stats.norm.ppf(weights @ shares[t]))


def test_an_autoregression_against_all_future_paths():
    model, X, _ = draw("autoregressive", False, 8)
    found = model.forecast(X, steps=3, n_simulations=200_000, random_state=0)
    future = oracles.enumerate_paths(found.states[0], TRANSMAT, np.zeros((3, 2)))
    means, loadings = [X[-2, 0], X[-1, 0]], [np.zeros(3)] * 2  # Of the three noises.
    for step, states in enumerate(future.paths.T):
        (first, second), noise = SLOPES[states].T, np.eye(3)[step] * (1 - states[:, None] / 2)
        means.append(states + first * means[-1] + second * means[-2])
        loadings.append(first[:, None] * loadings[-1] + second[:, None] * loadings[-2] + noise)
        weights, exact = np.exp(future.log_probs), step == 0
        by_path = stats.norm(means[-1], np.linalg.norm(loadings[-1], axis=1))
        levels = by_path.cdf(found.quantiles[step]) @ weights
        assert_allclose(levels, [0.05, 0.5, 0.95], atol=1e-12 if exact else 0.004)
        assert_allclose(found.mean[step], weights @ means[-1], atol=1e-12 if exact else 0.012)
    assert model.forecast(X, steps=2, quantiles=None).quantiles is None
    X[-1] = np.nan
    assert np.isnan(model.forecast(X, steps=2).mean).all()
    with pytest.raises(ValueError, match="only kind='forecast'"):
        model.pseudo_residuals(X, kind="ordinary")


def test_far_tails_of_the_normal_families():
    lagged = e.Autoregressive(1, column(0, 0), np.full((2, 1, 1, 1), 0.5), column(1, 1), "diag")
    assert_allclose(hmm(lagged).pseudo_residuals(column(2, 61, 0)), column(np.nan, 60, -30.5))
    logs = e.LogNormal(column(0, 0), column(1, 1))
    assert_allclose(hmm(logs).pseudo_residuals(np.exp(column(60, -9))), column(60, -9))


def test_residuals_at_jumps():
    mass = e.Gamma(column(1, 1), column(1, 1), column(0.2, 0.2))
    assert_allclose(hmm(mass).pseudo_residuals([[0.0]]), stats.norm.ppf(0.1))
    X = np.array([[1, 2], [7, 3], [0, 3]])
    laws = stats.binom(X.sum(axis=1, keepdims=True), [0.3, 0.7])
    expected = stats.norm.ppf(laws.cdf(X) - laws.pmf(X) / 2)
    assert_allclose(hmm(e.Multinomial([[0.3, 0.7]] * 2)).pseudo_residuals(X), expected)


def test_named_columns_of_mixed_kinds():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=50), "word": rng.choice(["no", "yes"], 50)})
    frame["n"] = rng.poisson(4, 50)
    family = e.Independent({"n": e.Poisson(), "word": e.Categorical(), "x": e.Gaussian()})
    model = fasthmm.HMM(2, family, n_init=1, random_state=0).fit(frame)
    found = model.forecast(frame, steps=2)
    assert_allclose(found.probabilities, found.states @ model.emission_["word"].emissionprob)
    for numbers in (found.mean, found.quantiles[0], model.pseudo_residuals(frame)):
        assert_array_equal(np.isnan(numbers), [[False, True, False]] * len(numbers))
    assert (found.quantiles[..., 2] % 1 == 0).all() and (found.quantiles[..., 0] % 1).all()
    for rows in ([row for _, row in frame.iterrows()], frame.itertuples(index=False)):
        stream = model.stream()
        assert_allclose([stream.update(row) for row in rows], model.filter(frame), atol=1e-12)


class Hooked(BaseHMM):
    def _compute_log_likelihood(self, X):
        return stats.norm(self.centres_).logpdf(X)


def test_hooks_give_all_that_needs_only_densities():
    model, X = Hooked(2), column(0.3, 2, 1, -1)
    model.startprob_, model.transmat_, model.centres_ = START, TRANSMAT, np.array([0.0, 2.0])
    twin = Case(gaussian(START, TRANSMAT, [0, 2]), X)
    assert_allclose(model.decode_nbest(X, n=3)[0], np.sort(twin.enumerate().log_probs)[:-4:-1])
    found = model.forecast(X, steps=2)
    assert_allclose(found.states, twin.model.forecast(X, steps=2).states)
    assert found.mean is found.quantiles is found.probabilities is None
    with pytest.raises(ValueError, match="quantiles cannot be given: hooks"):
        model.forecast(X, steps=1, quantiles=[0.9])
    with pytest.raises(ValueError, match="distribution function"):
        model.pseudo_residuals(X)
    stream = model.stream()
    model.centres_ += 5
    assert_allclose([stream.update(row) for row in X], twin.model.filter(X))


def test_a_stream_refuses_a_hook_that_looks_back():
    class Differencing(Hooked):
        def _compute_log_likelihood(self, X):
            return super()._compute_log_likelihood(np.diff(X, axis=0, prepend=0))

    model = Differencing(2)
    model.startprob_, model.transmat_, model.centres_ = START, TRANSMAT, np.array([0.0, 2.0])
    with pytest.raises(ValueError, match="depends on earlier rows"):
        model.stream().update(0.3)
