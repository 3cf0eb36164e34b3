import numpy as np
import pytest
from scipy import sparse
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

import fasthmm
from bench.timing import Call, best_times
from fasthmm.emissions import Autoregressive, Gaussian

OPERATIONS = ("score", "predict", "predict_proba", "fit")


def gaussian(transmat, **settings):
    states = transmat.shape[0]
    family = Gaussian(2.0 * (np.arange(states)[:, None] % 50), np.ones((states, 1)))
    model = fasthmm.HMM(states, family, init_params="", n_iter=1, **settings)
    model.transmat_ = transmat
    if not model.stationary:
        model.startprob_ = np.full(states, 1 / states)
    return model


def ring(states):
    offsets = [1 - states, -1, 0, 1, states - 1]
    return sparse.diags_array([0.1, 0.1, 0.8, 0.1, 0.1], offsets=offsets, shape=(states, states))


def driven(states, width):
    model = gaussian(np.full((states, states), 1 / states))
    coefs = np.random.default_rng(0).normal(0, 0.5, (states, states, 1 + width))
    coefs[..., 0] -= 2 + np.log(states)
    model.transition_coefs_ = coefs * (1 - np.eye(states))[..., None]
    return model


def timed(model, operation, X, **more):
    """One operation; a fit is one EM step from the same parameters each time."""
    before = dict(vars(model))

    def restore():
        vars(model).clear()
        vars(model).update(before)

    return Call(lambda: getattr(model, operation)(X, **more), restore)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(("states", "steps"), [(100, 10_000), (1000, 1000), (10_000, 500)])
def test_sparse(record, states, steps, operation):
    """A ring of states with three transitions each, against a matrix with no zeros"""
    matrix = ring(states).tocsr()
    models = {"fasthmm, sparse": gaussian(matrix)}
    X = models["fasthmm, sparse"].sample(steps, 0)[0]
    if states <= 1000:
        models["fasthmm, dense with zeros"] = zeros = gaussian(matrix.toarray())
        models["fasthmm, no zeros"] = gaussian(0.999 * matrix.toarray() + 0.001 / states)
        assert zeros.score(X) == pytest.approx(models["fasthmm, sparse"].score(X), rel=1e-12)
    calls = {name: timed(model, operation, X) for name, model in models.items()}
    record({"case": f"{operation} {states} states", "steps": steps, "seconds": best_times(calls)})


@pytest.mark.parametrize(("states", "steps"), [(3, 300), (16, 10_000), (1000, 2000)])
def test_stationary(record, states, steps):
    """One EM step with a stationary start, against a free one"""
    matrix = ring(states).tocsr() if states > 100 else 0.8 * np.eye(states) + 0.2 / states
    X = gaussian(matrix).sample(steps, 0)[0]
    calls = {
        "fasthmm, stationary": timed(gaussian(matrix, stationary=True), "fit", X),
        "fasthmm, free start": timed(gaussian(matrix), "fit", X),
    }
    record({"case": f"{states} states", "steps": steps, "seconds": best_times(calls)})


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(("states", "width"), [(2, 1), (4, 3)])
def test_covariates(record, states, width, operation):
    """Transitions that depend on covariates, against constant ones"""
    model, Z = driven(states, width), np.random.default_rng(0).normal(size=(100_000, width))
    X = model.sample(len(Z), 0, covariates=Z)[0]
    calls = {
        "fasthmm, covariates": timed(model, operation, X, covariates=Z),
        "fasthmm, constant": timed(gaussian(0.8 * np.eye(states) + 0.2 / states), operation, X),
    }
    case = f"{operation} {states} states, {width} covariates"
    record({"case": case, "steps": len(X), "seconds": best_times(calls)})


@pytest.mark.parametrize("kind", ["stationary", "autoregressive", "time-varying"])
def test_statsmodels(record, kind):
    """Whole default fits of two states against statsmodels' MarkovRegression"""
    Z = np.random.default_rng(0).normal(size=(10_000, 1))
    X = driven(2, 1).sample(len(Z), 0, covariates=Z)[0]
    family, ours, theirs = Gaussian(), {}, {"endog": X}
    if kind == "autoregressive":
        family, theirs = Autoregressive(1), {"endog": X[1:], "exog": X[:-1]}
    elif kind == "time-varying":
        ours, theirs["exog_tvtp"] = {"covariates": Z}, np.c_[np.ones(len(Z)), Z]
    model = fasthmm.HMM(2, family, stationary=not ours, random_state=0)
    rival = MarkovRegression(k_regimes=2, switching_variance=True, **theirs)
    calls = {
        "fasthmm": Call(lambda: model.fit(X, **ours), read=lambda _: model.score(X, **ours)),
        "statsmodels": Call(lambda: rival.fit(return_params=True), read=rival.loglike),
    }
    gain = calls["fasthmm"].answer() - calls["statsmodels"].answer()
    assert gain > -1e-3
    seconds = best_times(calls)
    record({"case": kind, "steps": len(X), "seconds": seconds, "log-likelihood gained": gain})
