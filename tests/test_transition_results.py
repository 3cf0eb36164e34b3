"""Published values, and statsmodels as a live oracle."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

import fasthmm
from fasthmm.emissions import Autoregressive, Bernoulli, Gamma, Gaussian, Independent, VonMises

DATA = Path(__file__).parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="../shared/data is absent")


def by_state(*values):
    return np.array(values)[:, None]


def switching(n_rows):
    model = fasthmm.HMM(2, Gaussian(by_state(0.0, 3.0), by_state(1.0, 2.0)))
    model.startprob_ = [0.5, 0.5]
    model.transition_coefs_ = [[[0, 0], [-2, 1]], [[-1.5, -0.5], [0, 0]]]
    covariates = np.random.default_rng(0).normal(size=(n_rows, 1))
    return model.sample(n_rows, 0, covariates=covariates)[0], covariates


@needs_data
def test_stationary_earthquakes():
    X = pd.read_csv(DATA / "earthquakes.csv")[["count"]]
    model = fasthmm.PoissonHMM(3, stationary=True, tol=1e-9, random_state=0).fit(X)
    assert model.score(X) == pytest.approx(-329.46028, abs=1e-5)
    assert model.aic(X) == pytest.approx(676.9206, abs=1e-4)
    last, by_rate = model.predict_proba(X)[-1], model.lambdas_[:, 0].argsort()
    for years, published in {1: [0.951, 0.028, 0.021], 10: [0.674, 0.220, 0.107]}.items():
        ahead = last @ np.linalg.matrix_power(model.transmat_, years)
        assert_allclose(ahead[by_rate], published, atol=5e-4)


@needs_data
def test_stationary_geyser():
    X = pd.read_csv(DATA / "geyser.csv")[["waiting"]]
    model = fasthmm.GaussianHMM(3, stationary=True, random_state=0).fit(X)
    assert model.score(X) == pytest.approx(-1051.138, abs=1e-3)


@needs_data
def test_response_times_with_accuracy():
    speed = pd.read_csv(DATA / "speed.csv")
    times = Gaussian(by_state(5.52, 6.39), by_state(0.202, 0.24) ** 2)
    model = fasthmm.HMM(2, Independent({"rt": times, "corr": Bernoulli(by_state(0.528, 0.902))}))
    model.startprob_, model.transmat_ = [0, 1], [[0.899, 0.101], [0.084, 0.916]]
    score = model.score(speed[["rt", "corr"]], speed.groupby("series").size())
    assert score == pytest.approx(-296.115107102, abs=1e-8)


@needs_data
def test_elk_near_water():
    elk = pd.read_csv(DATA / "elk.csv")
    X, lengths = elk[["step_km", "angle"]], elk.groupby("ID", sort=False).size()
    water = (elk["dist_water"] - elk["dist_water"].mean()) / elk["dist_water"].std()
    steps = Gamma(
        by_state(0.355004560, 3.363565),
        by_state(0.377971682, 4.328807),
        by_state(0.001975657, 6.43322e-9),
    )
    angles = VonMises(by_state(-2.9956557, 0.1251057), by_state(0.5997421, 0.2284823))
    model = fasthmm.HMM(2, Independent({"step_km": steps, "angle": angles}))
    model.startprob_ = [0.2483832, 0.7516168]
    model.transition_coefs_ = [
        [[0, 0], [-2.0505161, -0.3598238]],
        [[-0.6902015, 1.0778177], [0, 0]],
    ]
    assert model.score(X, lengths, covariates=water) == pytest.approx(-1884.780547, abs=1e-6)

    family = Independent({"step_km": Gamma(zero_mass=True), "angle": VonMises()})
    fitted = fasthmm.HMM(2, family, random_state=0).fit(X, lengths, covariates=water)
    assert fitted.score(X, lengths, covariates=water) > -1884.780547


@pytest.mark.parametrize("n_states", [2, 3])
def test_time_varying_inference_agrees_with_statsmodels(n_states):
    X, Z = switching(500)
    theirs = MarkovRegression(X, n_states, exog_tvtp=np.c_[np.ones(500), Z])
    slopes = np.random.default_rng(0).normal(size=(n_states - 1, 2, n_states))
    means = np.arange(n_states, dtype=float)
    result = theirs.smooth([*slopes.ravel(), *means, 1.5], cov_type="none")
    # There the last state is the reference, and the order is target, term, source.
    coefs = np.append(slopes, np.zeros((1, 2, n_states)), axis=0).transpose(2, 0, 1)
    model = fasthmm.HMM(n_states, Gaussian(means[:, None], np.full((n_states, 1), 1.5)))
    model.transition_coefs_ = coefs - coefs.diagonal().T[:, None]
    model.startprob_ = result.predicted_marginal_probabilities[0]
    score, posteriors = model.score_samples(X, covariates=Z)
    assert score == pytest.approx(result.llf, rel=1e-12)
    assert_allclose(posteriors, result.smoothed_marginal_probabilities, atol=1e-12)
    assert_allclose(model.filter(X, covariates=Z), result.filtered_marginal_probabilities, 1e-10)


def test_a_time_varying_fit_agrees_with_statsmodels():
    X, Z = switching(600)
    model = fasthmm.HMM(2, Gaussian(), random_state=0, tol=1e-9).fit(X, covariates=Z)
    # An even first matrix, which is otherwise unused, gives both the same start.
    design = np.c_[np.ones(600), Z]
    design[0] = 0
    model.startprob_ = np.full(2, 0.5)
    model.set_params(init_params="", params="te").fit(X, covariates=Z)
    theirs = MarkovRegression(X, 2, exog_tvtp=design, switching_variance=True)
    result = theirs.fit([2, -2, 0, 0, 0, 3, 1, 1], em_iter=0, cov_type="none")
    assert model.score(X, covariates=Z) == pytest.approx(result.llf, abs=1e-5)
    order = model.emission_.means[:, 0].argsort()
    coefs = model.transition_coefs_[order][:, order]
    assert_allclose(np.c_[-coefs[0, 1], coefs[1, 0]].ravel(), result.params[:4], atol=1e-3)


def test_a_stationary_autoregression_agrees_with_statsmodels():
    X = switching(400)[0]
    model = fasthmm.HMM(2, Autoregressive(1), stationary=True, tol=1e-9, random_state=0).fit(X)
    theirs = MarkovRegression(X[1:], 2, exog=X[:-1], switching_variance=True)
    family = model.emission_
    ours = [model.transmat_[:, 0], family.intercepts, family.coefficients, family.covars]
    result = theirs.fit(np.concatenate(ours, axis=None), em_iter=0, cov_type="none")
    assert model.score(X) > theirs.fit(cov_type="none").llf - 1e-5
    assert model.score(X) == pytest.approx(result.llf, abs=1e-5)
    assert model.aic(X) == pytest.approx(result.aic, abs=1e-4)
    assert model.bic(X) == pytest.approx(result.bic, abs=1e-4)
