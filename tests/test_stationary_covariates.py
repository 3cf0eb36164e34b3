"""Sequences that start in equilibrium under their first row's matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

from fasthmm import HMM
from fasthmm.emissions import Autoregressive, Gaussian
from fasthmm.transitions import Logit
from tests.test_covariates import matrices

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def pair(n_states=3, family=None, **settings):
    """A stationary model, and one with a free start."""
    coefs = np.random.default_rng(0).normal([-1.5, 0], 1, (n_states, n_states, 2))
    coefs *= 1 - np.eye(n_states)[..., None]
    family = family or Gaussian(2.0 * np.arange(n_states)[:, None], np.ones((n_states, 1)))
    options = {"transitions": Logit(None, coefs), "random_state": 0, **settings}
    return [HMM(n_states, family, stationary=each, **options) for each in (True, False)]


def equilibrium(model, row):
    matrix = matrices(model.transitions.transition_coefs, row[None])[0]
    shares = linalg.null_space(matrix.T - np.eye(len(matrix)))[:, 0]
    return shares / shares.sum()


def simulate(model, lengths):
    rng = np.random.default_rng(1)
    pieces = [rng.normal(size=(n, 1)) for n in lengths]
    return [model.sample(len(Z), rng, covariates=Z)[0] for Z in pieces], pieces


def lagged(form):
    X = np.random.default_rng(0).normal(np.arange(90) // 9 % 3 * 2.0)
    return HMM(3, Autoregressive(2, form=form), n_iter=3, n_init=1, random_state=0).fit(X).emission_


@pytest.mark.parametrize("form", [None, "intercept", "mean"])
def test_each_sequence_is_as_one_with_its_own_start(form):
    model, free = pair(family=form and lagged(form))
    first = model.emission.n_stateless
    X, Z = simulate(model, [5, 40, 3, 9, 3 if form else 1])
    calls = ["score_sequences", "predict_proba", "filter", "predict", "pseudo_residuals"]
    found = {name: [] for name in [*calls, "ordinary"]}
    for x, z in zip(X, Z, strict=True):
        free.startprob_, stream = equilibrium(model, z[first]), model.stream()
        for name in calls:
            found[name].append(getattr(free, name)(x, covariates=z))
        if not form:
            found["ordinary"].append(free.pseudo_residuals(x, covariates=z, kind="ordinary"))
        for row, values in zip(x, z, strict=True):
            stream.update(row, values)
        assert stream.log_likelihood == pytest.approx(found["score_sequences"][-1][0], rel=1e-12)
    for name in calls:
        expected = np.concatenate(found[name])
        assert_allclose(getattr(model, name)(X, covariates=Z), expected, atol=1e-10, err_msg=name)
    if not form:
        ordinary = model.pseudo_residuals(X, covariates=Z, kind="ordinary")
        assert_allclose(ordinary, np.concatenate(found["ordinary"]), atol=1e-10)
    ahead = {"steps": 1, "future_covariates": [[0.3]]}
    expected = free.forecast(X[-1], covariates=Z[-1], **ahead).states
    assert_allclose(model.forecast(X, covariates=Z, **ahead).states, expected, rtol=1e-10)
    assert_allclose(model.get_stationary_distribution(Z[0])[first], equilibrium(model, Z[0][first]))


def test_samples_begin_in_equilibrium():
    model, rng = pair()[0], np.random.default_rng(0)
    firsts = [model.sample(1, rng, covariates=[[2.0]])[1][0] for _ in range(1000)]
    assert_allclose(np.bincount(firsts) / 1000, equilibrium(model, np.array([2.0])), atol=0.05)


@pytest.mark.parametrize("lengths", [[300], [3] * 150])
def test_a_fit_reaches_the_maximum_of_a_general_optimiser(lengths):
    model, other = pair(2, params="t", tol=1e-9)[0], pair(2)[0]
    (X, Z), weights = simulate(model, lengths), np.linspace(1, 2, len(lengths))
    model.fit(X, covariates=Z, sample_weight=weights)
    assert np.diff(model.monitor_.history).min() > -1e-9
    X, Z = np.concatenate(X), np.concatenate(Z)

    def loss(values):
        other.transition_coefs_ = np.zeros((2, 2, 2))
        other.transition_coefs_[[0, 1], [1, 0]] = values.reshape(2, 2)
        return -weights @ other.score_sequences(X, lengths, covariates=Z)

    best = optimize.minimize(loss, np.zeros(4)).x
    assert_allclose(model.transition_coefs_[[0, 1], [1, 0]].ravel(), best, atol=1e-3)
    assert model.n_parameters() == 4


@pytest.mark.parametrize("form", [None, "intercept", "mean"])
def test_the_gradient_of_q_is_that_of_the_likelihood(form):
    model = pair(3 if form else 5, form and lagged(form))[0]
    X, Z = simulate(model, [4] * 40)
    fit, source = model._prepare(X, None, [3 * z + 1 for z in Z])
    model, coefs = fit.template, fit.template.transitions.transition_coefs
    direction = np.random.default_rng(0).normal(size=coefs.shape) * (coefs != 0)
    gradient = model.transitions.q_function(source.expect(model).transitions)[1]["transition_coefs"]
    moved = (model.with_values({"transition_coefs": coefs + h * direction}) for h in (1e-6, -1e-6))
    up, down = (source.expect(each).log_likelihood for each in moved)
    assert (gradient * direction).sum() == pytest.approx((up - down) / 2e-6, rel=1e-6)


def test_a_default_fit_agrees_with_statsmodels():
    (X,), (Z,) = simulate(pair(2)[0], [600])
    one, two = (
        HMM(2, Gaussian(), stationary=True, random_state=0, tol=1e-8, n_jobs=n).fit(X, covariates=Z)
        for n in (1, 2)
    )
    assert_array_equal(one.transition_coefs_, two.transition_coefs_)
    peer = MarkovRegression(X[:, 0], 2, switching_variance=True, exog_tvtp=np.c_[np.ones(600), Z])
    logits = np.array([-one.transition_coefs_[0, 1], one.transition_coefs_[1, 0]]).T.ravel()
    values = np.r_[logits, one.emission_.means[:, 0], one.emission_.covars[:, 0]]
    assert one.score(X, covariates=Z) == pytest.approx(peer.loglike(values), abs=1e-8)
    errors = one.uncertainty(X, covariates=Z).standard_errors["transition_coefs"]
    assert_allclose(
        errors[[0, 1], [1, 0]].T.ravel(), peer.smooth(values, cov_type="approx").bse[:4], rtol=1e-3
    )
    assert_allclose(one.startprob_ @ one.transmat_, one.startprob_)


def test_what_has_no_such_start_is_refused():
    model = pair()[0]
    with pytest.raises(ValueError, match="finite numbers, but has nan at row 0"):
        model.score([0.0, 1], covariates=[np.nan, 0])
    model.transmat_ = [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]
    with pytest.raises(ValueError, match="every state must lead to every other"):
        model.score([0.0, 1], covariates=[0, 0])
    with pytest.raises(ValueError, match="startprob_prior does not apply"):
        pair(startprob_prior=2)[0].fit([0.0, 1], covariates=[0, 1])
