"""Autoregressions about the states' means, against all paths and against statsmodels."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal, norm

import fasthmm
from fasthmm import HMM
from fasthmm._fit.em import Run, em_step
from fasthmm.emissions import Autoregressive, Independent


def random_model(seed, n_states=2, order=2, size=1, covariates=False, **settings):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(n_states, size, size))
    family = Autoregressive(
        order,
        form="mean",
        means=2 * rng.normal(size=(n_states, size)),
        coefficients=rng.normal(size=(n_states, order, size, size)) * 0.4 / size,
        covars=roots @ roots.swapaxes(1, 2) + 0.5 * np.eye(size),
    )
    model = HMM(n_states, family, **settings)
    model.transmat_ = rng.dirichlet(np.full(n_states, 3.0), n_states)
    if not model.stationary:
        model.startprob_ = rng.dirichlet(np.ones(n_states))
    if covariates:
        coefs = rng.normal(size=(n_states, n_states, 2))
        model.transition_coefs_ = coefs * (1 - np.eye(n_states))[..., None]
    return model, rng


def expected_row(family, X, paths, t):
    return family.means[paths[:, t]] + sum(
        np.einsum(
            "nij,nj->ni",
            family.coefficients[paths[:, t], i],
            X[t - 1 - i] - family.means[paths[:, t - 1 - i]],
        )
        for i in range(family.order)
    )


def all_paths(model, X, Z=None):
    """Every path, and its joint log-probability with the rows of X, which end in any NaN."""
    family, n_states = model.emission, model.n_components
    paths = np.array(list(itertools.product(range(n_states), repeat=len(X))))
    start = model.get_stationary_distribution() if model.stationary else model.startprob_
    logs = np.log(start)[paths[:, 0]]
    for t in range(1, len(X)):
        matrix = model.transmat_ if Z is None else softmax(model.transition_coefs_ @ [1, Z[t]], 1)
        logs += np.log(matrix)[paths[:, t - 1], paths[:, t]]
        if t >= family.order and not np.isnan(X[t]).any():
            errors = X[t] - expected_row(family, X, paths, t)
            for k in range(n_states):
                own = paths[:, t] == k
                logs[own] += multivariate_normal(cov=family.covars[k]).logpdf(errors[own])
    return paths, logs


def marginals(model, X, Z=None):
    paths, logs = all_paths(model, X, Z)
    return np.einsum("n,ntk->tk", softmax(logs), np.eye(model.n_components)[paths])


CASES = [
    {"order": 1},
    {"order": 3, "stationary": True},
    {"n_states": 3, "size": 2},
    {"order": 1, "covariates": True},
    {"n_states": 3, "covariates": True},
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_queries_agree_with_all_paths(case):
    model, rng = random_model(0, **case)
    X = 2 * rng.normal(size=(7, case.get("size", 1)))
    Z = rng.normal(size=7) if case.get("covariates") else None
    given, (paths, logs) = {"covariates": Z}, all_paths(model, X, Z)
    best, posteriors = np.argsort(-logs)[:6], marginals(model, X, Z)
    assert_allclose(model.score(X, **given), logsumexp(logs))
    assert_allclose(model.predict_proba(X, **given), posteriors, atol=1e-12)
    log_prob, path = model.decode(X, **given)
    assert_allclose(log_prob, logs[best[0]])
    assert_array_equal(path, paths[best[0]])
    log_prob, path = model.decode(X, algorithm="map", **given)
    assert_array_equal(path, posteriors.argmax(axis=1))
    assert_allclose(log_prob, logs[(paths == path).all(axis=1)])
    log_probs, found = model.decode_nbest(X, n=6, **given)
    assert_allclose(log_probs, logs[best])
    assert_array_equal(found, paths[best])
    drawn = model.sample_posterior(X, n_paths=20_000, random_state=0, **given)
    assert_allclose(np.eye(model.n_components)[drawn].mean(axis=0), posteriors, atol=0.015)
    filtered = [marginals(model, X[: t + 1], Z)[-1] for t in range(7)]
    assert_allclose(model.filter(X, **given), filtered, atol=1e-12)
    for cuts in range(8), (0, 2, 7), (0, 1, 5, 7):
        stream = model.stream(lag=2)
        for a, b in itertools.pairwise(cuts):
            stream = pickle.loads(pickle.dumps(stream))
            rows = stream.update(X[a:b], None if Z is None else Z[a:b, None])
            assert_allclose(rows, filtered[a:b], atol=1e-12)
        assert_allclose(stream.log_likelihood, logsumexp(logs))
        assert_allclose(stream.recent, posteriors[-3:], atol=1e-12)
        assert_allclose(stream.probabilities, posteriors[-1], atol=1e-12)


def test_forecasts_and_residuals_agree_with_all_paths():
    model, rng = random_model(1)
    X, family = 2 * rng.normal(size=(6, 1)), model.emission
    padded = np.vstack([X, [[np.nan]] * 2])
    paths, logs = all_paths(model, padded)
    ahead = model.forecast(X, steps=2, n_simulations=200_000, random_state=0)
    assert_allclose(ahead.states, marginals(model, padded)[-2:])
    means = expected_row(family, padded, paths, 6)[:, 0]
    assert_allclose(ahead.mean[0], softmax(logs) @ means)
    zeroed = np.nan_to_num(padded)
    later = expected_row(family, zeroed, paths, 7)[:, 0]
    later += family.coefficients[paths[:, 7], 0, 0, 0] * means
    assert_allclose(ahead.mean[1], softmax(logs) @ later, atol=0.02)
    residuals = model.pseudo_residuals(np.vstack([X, [[0.3]]]))[:, 0]
    shares = norm.cdf(0.3, means, np.sqrt(family.covars[paths[:, 6], 0, 0]))
    assert_allclose(residuals[-1], norm.ppf(softmax(logs) @ shares))
    assert_array_equal(np.isnan(residuals), np.arange(7) < 2)


def test_a_step_with_known_states_counts_the_visible_transitions():
    model, rng = random_model(2, n_iter=1, params="st", init_params="")
    X, states = 2 * rng.normal(size=(7, 1)), np.array([-1, 1, -1, -1, 0, -1, -1])
    paths, logs = all_paths(model, X)
    weights = softmax(np.where((paths[:, 1] == 1) & (paths[:, 4] == 0), logs, -np.inf))
    hot = np.eye(2)[paths]
    counts = np.einsum("n,nti,ntj->ij", weights, hot[:, :-1], hot[:, 1:])
    with pytest.warns(UserWarning, match="converged"):
        model.fit(X, states=states)
    assert_allclose(model.transmat_, counts / counts.sum(axis=1, keepdims=True))
    assert_allclose(model.startprob_, weights @ hot[:, 0])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_gradient_of_q_is_that_of_the_score(case):
    estimator, rng = random_model(3, **case)
    X = rng.normal(size=(40, case.get("size", 1)))
    Z = rng.normal(size=40) if case.get("covariates") else None
    fit, observed = estimator.set_params(init_params="")._plain_fit(X, [25, 15], Z)
    model = fit.template
    gradient = model.q_function(observed.expect(model))[1]
    for name in ["means", "coefficients", "covars"] + ["transition_coefs"] * (Z is not None):
        value = model.values()[name]
        step = 1e-6 * value * (1 if name == "covars" else rng.normal(size=value.shape))
        up, down = (observed.expect(model.with_values({name: value + s})) for s in (step, -step))
        change = (up.log_likelihood - down.log_likelihood) / 2
        assert_allclose((gradient[name] * step).sum(), change, rtol=1e-5)


@pytest.mark.parametrize("case", [CASES[1], CASES[2], CASES[3]], ids=str)
def test_a_default_fit_rises_past_the_truth(case, tmp_path):
    truth, rng = random_model(4, **case)
    given = {"covariates": rng.normal(size=1500) if case.get("covariates") else None}
    X, _ = truth.sample(1500, random_state=0, **given)
    family = Autoregressive(truth.emission.order, form="mean")
    model = HMM(truth.n_components, family, stationary=truth.stationary, random_state=0)
    model.fit(X, **given)
    assert 0 < model.score(X, **given) - truth.score(X, **given) < model.n_parameters() + 5
    assert np.diff(model.monitor_.history).min() > -1e-8
    assert "Autoregressive: means" in model.summary()
    if given["covariates"] is None:
        model.partial_fit(X[:300])
    model.save(tmp_path / "model.hmm")
    assert fasthmm.load(tmp_path / "model.hmm").score(X, **given) == model.score(X, **given)


def test_long_data_gives_what_a_stream_does():
    model, _ = random_model(5)
    X, _ = model.sample(60_000, random_state=0)
    stream = model.stream()
    filtered = np.vstack([stream.update(block) for block in np.split(X, 60)])
    assert_allclose(model.score(X), stream.log_likelihood, rtol=1e-12)
    assert_allclose(model.filter(X), filtered, atol=1e-11)
    assert_allclose(model.decode(X)[0], model.decode_nbest(X, n=1)[0], rtol=1e-12)
    assert_allclose(model.pseudo_residuals(X)[2:].std(), 1, atol=0.01)


def gnp():
    tests = "statsmodels.tsa.regime_switching.tests.test_markov_autoregression"
    return np.array(pytest.importorskip(tests).rgnp)


def test_the_likelihood_of_gnp_at_hamiltons_estimates():
    coefficients = np.tile([0.013480, -0.057530, -0.246992, -0.212928], 2).reshape(2, 4, 1, 1)
    means = [[-0.358803], [1.163522]]
    family = Autoregressive(4, None, coefficients, [[0.591364]], "tied", form="mean", means=means)
    model = HMM(2, family, stationary=True)
    model.transmat_ = [[0.754664, 0.245336], [0.095915, 0.904085]]
    assert_allclose(model.score(gnp()), -181.263394, atol=1e-6)


def test_the_default_fit_of_gnp_and_its_standard_errors():
    tied = {"coefficients": True, "covars": True}
    model = HMM(2, Autoregressive(4, form="mean"), stationary=True, tied=tied, random_state=0)
    with pytest.warns(fasthmm.base.SpareStateWarning):  # Two states gain less than AIC asks.
        model.fit(gnp())
    assert_allclose(model.score(gnp()), -181.263394, atol=1e-3)  # `tol` stops it.
    model.set_params(init_params="", tol=1e-10).fit(gnp())
    assert_allclose(model.score(gnp()), -181.263394, atol=1e-6)
    assert_allclose(model.emission_.means.ravel(), [-0.358803, 1.163522], atol=1e-4)
    errors = model.uncertainty(gnp()).standard_errors
    assert_allclose(errors["means"].ravel(), [0.264539, 0.074516], rtol=0.01)
    assert_allclose(errors["covars"].ravel(), 0.102643, rtol=0.01)
    assert_allclose(errors["transmat"][:, 0], [0.096522, 0.037736], rtol=0.01)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (Autoregressive(13, form="mean"), "8,192 combinations"),
        (Autoregressive(10**9, form="mean"), "8,192 combinations"),
        (Autoregressive(form="level"), "form must be"),
        (Autoregressive(form="mean", intercepts=[[0], [1]]), "the states have means"),
        (Autoregressive(means=[[0], [1]]), "the states have intercepts"),
        (Autoregressive(10, form="mean"), "needs one more"),
        (Independent({0: Autoregressive(form="mean")}), "only by itself"),
    ],
)
def test_refusals(family, message):
    with pytest.raises(ValueError, match=message):
        HMM(2, family).fit(np.arange(10.0))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_replayed_steps_are_plain_steps(case):
    estimator, rng = random_model(6, init_params="", **case)
    Z = rng.normal(size=200) if case.get("covariates") else None
    fit, observed = estimator._plain_fit(estimator.sample(200, 0, covariates=Z)[0], None, Z)
    model = fit.template
    run = Run.alone(model, observed, fit.free, accelerated=False, n_steps=6)
    run.advance(6)
    assert run.em.steps.recorded
    for _ in range(6):
        _, model = em_step(model, observed, fit.free)
    for name, value in model.values().items():
        assert_allclose(run.model.values()[name], value, rtol=1e-8)
