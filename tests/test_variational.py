"""The variational estimators, against closed forms and hmmlearn."""

import pickle

import numpy as np
import pytest
from hmmlearn import vhmm as reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import digamma, gammaln, multigammaln
from sklearn.base import clone

from fasthmm import hmm
from fasthmm.vhmm import VariationalCategoricalHMM, VariationalGaussianHMM
from tests.compat.threads import one_thread  # noqa: F401

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.usefixtures("one_thread"),
]
KINDS = ["full", "tied", "diag", "spherical"]
LENGTHS = [120, 1, 179]


def states(n_rows=300):
    return np.arange(n_rows) // 15 % 3


def vectors(size=3):
    rng = np.random.default_rng(0)
    mixing = np.eye(size) + 0.3 * rng.normal(size=(size, size))
    return rng.normal(size=(300, size)) @ mixing + 4.0 * states()[:, None]


def symbols():
    return ((2 * states() + np.random.default_rng(0).choice(3, 300, p=[0.6, 0.3, 0.1])) % 6)[
        :, None
    ]


def beliefs(model):
    return {k: v for k, v in vars(model).items() if k.endswith(("_prior_", "_posterior_"))}


def assert_never_falls(model):
    history = np.array(model.monitor_.history)
    assert len(history) > 1
    assert np.diff(history).min() > -1e-10 * abs(history[-1])


def wishart_evidence(X, mean, beta, dof, scale):
    n, size = X.shape
    centred, offset = X - X.mean(0), X.mean(0) - mean
    after = scale + centred.T @ centred + beta * n / (beta + n) * np.outer(offset, offset)
    return (
        size / 2 * (np.log(beta / (beta + n)) - n * np.log(np.pi))
        + multigammaln((dof + n) / 2, size)
        - multigammaln(dof / 2, size)
        + dof / 2 * np.linalg.slogdet(scale)[1]
        - (dof + n) / 2 * np.linalg.slogdet(after)[1]
    )


def gamma_evidence(X, mean, beta, shape, rate):
    """Of columns that share one precision."""
    n, size = X.shape
    squares = n * X.var(0).sum() + beta * n / (beta + n) * ((X.mean(0) - mean) ** 2).sum()
    after = shape + X.size / 2
    return (
        size / 2 * (np.log(beta / (beta + n)) - n * np.log(2 * np.pi))
        + gammaln(after)
        - gammaln(shape)
        + shape * np.log(rate)
        - after * np.log(rate + squares / 2)
    )


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_the_bound_of_one_state_is_the_evidence(kind, size):
    X, mean, beta, dof = vectors(size)[:40], np.arange(size) + 0.5, 0.7, 4.5
    spread = np.arange(size) + 2.0
    if kind in ("full", "tied"):
        scale = np.diag(spread) + 0.4
        evidence = wishart_evidence(X, mean, beta, dof, scale)
    elif kind == "diag":
        scale = spread
        evidence = sum(
            gamma_evidence(X[:, [d]], mean[d], beta, dof / 2, scale[d] / 2) for d in range(size)
        )
    else:
        scale = 2.0
        evidence = gamma_evidence(X, mean, beta, size * dof / 2, size * scale / 2)
    priors = {"means_prior": mean, "beta_prior": beta, "dof_prior": dof, "scale_prior": scale}
    model = VariationalGaussianHMM(1, kind, **priors).fit(X)
    assert model.monitor_.history[-1] == pytest.approx(evidence, rel=1e-11)
    blank_rows = np.insert(X, [0, 7, 7], np.nan, axis=0)
    assert model.fit(blank_rows).monitor_.history[-1] == pytest.approx(evidence, rel=1e-11)


@pytest.mark.parametrize("n_symbols", [6, 5000])
def test_the_bound_of_one_categorical_state_is_the_evidence(n_symbols):
    X, prior = symbols(), 1 / n_symbols
    counts = np.bincount(X.ravel())
    evidence = (gammaln(prior + counts) - gammaln(prior)).sum() - gammaln(1 + len(X))
    model = VariationalCategoricalHMM(n_features=n_symbols).fit(X)
    assert model.monitor_.history[-1] == pytest.approx(evidence, rel=1e-11)


def test_a_symbol_whose_weight_underflows_is_still_possible():
    before = np.array([5.0, 1e-4])
    model = VariationalCategoricalHMM(emissionprob_prior=before, init_params="st", n_iter=1)
    model.emissionprob_posterior_ = before[None]
    model.fit([[0], [1]])
    expected = digamma(before).sum() - 2 * digamma(before.sum())
    assert model.monitor_.history[0] == pytest.approx(expected, rel=1e-12)


def pair(name, X, **settings):
    """Both libraries' models, ten steps on from the same posteriors."""
    start = getattr(reference, name)(3, n_iter=1, random_state=0, **settings).fit(X, LENGTHS)
    theirs = getattr(reference, name)(3, n_iter=10, tol=-np.inf, init_params="", **settings)
    ours = globals()[name](3, n_iter=10, tol=-np.inf, init_params="", **settings)
    for model in theirs, ours:
        for attribute, value in beliefs(start).items():
            setattr(model, attribute, np.copy(value) if np.ndim(value) else value)
        model.fit(X, LENGTHS)
    for attribute, value in beliefs(theirs).items():
        assert_allclose(getattr(ours, attribute), value, rtol=1e-8, err_msg=attribute)
    return ours, theirs


def test_ten_categorical_steps_match_hmmlearn():
    X = symbols()
    ours, theirs = pair("VariationalCategoricalHMM", X)
    assert_allclose(ours.monitor_.history, theirs.monitor_.history, rtol=1e-10)
    assert ours.score(X, LENGTHS) == pytest.approx(theirs.score(X, LENGTHS), rel=1e-10)


# With more columns hmmlearn treats diagonal precisions as Wishart, which they are not.
@pytest.mark.parametrize(("kind", "size"), list(zip(KINDS, [3, 3, 1, 1], strict=True)))
def test_ten_gaussian_steps_match_hmmlearn(kind, size):
    X = vectors(size)
    ours, theirs = pair("VariationalGaussianHMM", X, covariance_type=kind)
    lacking = X.size / 2 * np.log(2 * np.pi)
    assert_allclose(ours.monitor_.history, np.array(theirs.monitor_.history) - lacking, rtol=1e-10)
    assert_allclose(ours.covars_, theirs.covars_, rtol=1e-8)
    assert_allclose(ours.predict_proba(X, LENGTHS), theirs.predict_proba(X, LENGTHS), atol=1e-8)


@pytest.mark.parametrize("params", ["stmc", "sc", "tm"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_bound_never_falls_with_gaps_labels_and_weights(kind, params):
    X, rng = vectors(), np.random.default_rng(1)
    X[rng.random(X.shape) < 0.3] = np.nan
    known = np.where(rng.random(300) < 0.05, states(), -1)
    model = VariationalGaussianHMM(3, kind, n_iter=1, n_init=1, random_state=0).fit(X[::-1])
    model.set_params(params=params, init_params="", n_iter=30, tol=-np.inf)
    assert_never_falls(model.fit(X, LENGTHS, states=known, sample_weight=[2, 1, 0.5]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_default_fit_finds_the_states_in_any_units(kind):
    X = vectors()
    scale = np.full(3, 1e-6) if kind == "spherical" else np.array([1e-6, 1, 1e6])
    shift = scale * [0, 1e6, 3]
    plain = VariationalGaussianHMM(3, kind, random_state=0).fit(X)
    moved = VariationalGaussianHMM(3, kind, random_state=0).fit(X * scale + shift)
    assert_never_falls(plain)
    assert plain.monitor_.converged
    assert np.mean(np.argsort(np.argsort(plain.means_[:, 0]))[plain.predict(X)] == states()) > 0.97
    ours, theirs = np.argsort(plain.means_[:, 0]), np.argsort(moved.means_[:, 0])
    assert_allclose(((moved.means_ - shift) / scale)[theirs], plain.means_[ours], atol=1e-3)
    covars = moved.covars_ / np.outer(scale, scale)
    assert_allclose(covars[theirs], plain.covars_[ours], atol=1e-3)


def test_spare_states_fall_back_to_their_prior():
    model = VariationalCategoricalHMM(5, random_state=0).fit(np.tile([0, 1, 2], 200))
    assert_never_falls(model)
    assert (model.emissionprob_posterior_.sum(axis=1) > 3).sum() == 3


def test_symbols_that_the_searchs_sample_lacks_find_their_states():
    rng, path = np.random.default_rng(0), np.arange(40_000) // 50 % 2
    X = rng.zipf(1.3, len(path)) % 1500 * 2 + (path ^ (rng.random(len(path)) < 0.1))
    model = VariationalCategoricalHMM(2, random_state=0).fit(X)
    assert abs(np.mean(model.predict(X) == path) - 0.5) > 0.48


def test_known_states_and_weights_give_plain_counts():
    X = symbols().astype(float)
    X[::7] = np.nan
    model = VariationalCategoricalHMM(3, emissionprob_prior=0.5)
    model.fit(X, LENGTHS, states=states(), sample_weight=[2, 1, 3])
    counts, seen = np.full((3, 6), 0.5), ~np.isnan(X[:, 0])
    cells = states()[seen], X[seen, 0].astype(int)
    np.add.at(counts, cells, np.repeat([2, 1, 3], LENGTHS)[seen])
    assert_allclose(model.emissionprob_posterior_, counts)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "X", [np.ones((30, 2)), 1e6 * vectors(1).repeat(2, axis=1), vectors(2)[:2]], ids=range(3)
)
def test_awkward_data_gives_a_valid_model(kind, X):
    model = VariationalGaussianHMM(3, kind, random_state=0).fit(X)
    assert np.isfinite(model.score(X))
    assert np.linalg.eigvalsh(model.covars_).min() > 0


def test_inference_uses_the_point_estimates():
    X = vectors()
    model, plain = VariationalGaussianHMM(3, random_state=0).fit(X), hmm.GaussianHMM(3, "full")
    counts = model.transmat_posterior_
    assert_allclose(model.transmat_, counts / counts.sum(axis=1, keepdims=True))
    for name in "startprob_", "transmat_", "means_", "covars_":
        setattr(plain, name, getattr(model, name))
    assert model.score(X) == plain.score(X) == pickle.loads(pickle.dumps(model)).score(X)
    assert_array_equal(model.filter(X), plain.filter(X))
    assert_array_equal(clone(model).fit(X).means_, model.means_)


@pytest.mark.parametrize(
    ("settings", "presets", "message"),
    [
        ({"transmat_prior": 0}, {}, r"transmat_prior\[0, 0\] is 0"),
        ({"dof_prior": 2}, {}, "dof_prior must be above 2"),
        ({"beta_prior": [1, 1, 1]}, {}, "beta_prior has shape"),
        ({"scale_prior": np.ones((3, 3))}, {}, "scale_prior.* positive definite"),
        ({}, {"startprob_posterior_": [1, -1]}, r"startprob_posterior_\[1\] is -1"),
        ({}, {"dof_posterior_": [9, 1]}, r"dof_posterior_\[1\] is 1"),
        ({}, {"scale_posterior_": np.tile(np.eye(3), (2, 1, 1))}, "without dof_posterior_"),
    ],
)
def test_bad_beliefs_are_refused(settings, presets, message):
    model = VariationalGaussianHMM(2, init_params="", **settings)
    vars(model).update(presets)
    with pytest.raises(ValueError, match=message):
        model.fit(vectors())
    assert beliefs(model).keys() == presets.keys()
