"""`GaussianHMM` and `GMMHMM`: parity where hmmlearn is right, and right where it is not."""

import hmmlearn.hmm
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import fasthmm
from fasthmm.emissions import Autoregressive, Gaussian, GaussianMixture, LogNormal, StudentT
from fasthmm.emissions._normal import floors
from fasthmm.hmm import GMMHMM, GaussianHMM
from tests.normal.helpers import (
    KINDS,
    START,
    TRANSMAT,
    as_matrices,
    assert_rising,
    assert_stationary_point,
    matrices,
    preset,
    random_covars,
    shared,
    stepped,
    with_gaps,
)

BY_KIND = pytest.mark.parametrize("kind", KINDS)
PRIORS = pytest.mark.parametrize("priors", [False, True])


def given(estimator, values, **settings):
    model = estimator(len(values["startprob"]), init_params="", **settings)
    for name, value in values.items():
        setattr(model, name + "_", np.array(value))
    return model


def problem(kind, leading=(2,), size=3, n_rows=600):
    rng = np.random.default_rng(1)
    values = {
        "startprob": START,
        "transmat": TRANSMAT,
        "means": 2 * rng.normal(size=(*leading, size)),
    }
    values["covars"] = random_covars(rng, kind, leading, size)
    estimator, settings = GaussianHMM, {"covariance_type": kind}
    if len(leading) == 2:
        values["weights"] = rng.dirichlet(np.full(leading[1], 9), 2)
        estimator, settings["n_mix"] = GMMHMM, leading[1]
    X = given(estimator, values, **settings).sample(n_rows, random_state=0)[0]
    values["means"] += 0.5 * rng.normal(size=values["means"].shape)
    return X, values, estimator, settings


@BY_KIND
@PRIORS
def test_ten_gaussian_steps_match_hmmlearn(kind, priors):
    X, values, _, settings = problem(kind)
    extra = {"covars_prior": 0.0}
    if priors:
        scatter = np.eye(3) + 0.3 if kind in ("full", "tied") else 0.7
        extra = {
            "means_prior": np.array([1, 2, 3]),
            "means_weight": 2.5,
            "covars_prior": scatter,
            "covars_weight": 6,
        }
        settings |= extra
    ours = stepped(given(GaussianHMM, values, **settings), X, 10, [250, 350])
    theirs = given(hmmlearn.hmm.GaussianHMM, values, n_iter=10, tol=-np.inf, **settings | extra)
    theirs.fit(X, [250, 350])
    assert_allclose(ours.monitor_.history, theirs.monitor_.history, rtol=1e-10)
    assert_allclose(ours.means_, theirs.means_, atol=1e-9)
    expected = theirs.covars_[:: 3 if kind == "spherical" else 1]
    assert_allclose(ours.covars_, expected, atol=1e-9)


@BY_KIND
@PRIORS
def test_ten_mixture_steps_match_hmmlearn(kind, priors):
    """Its covariances are taken about the old means, so means and covariances take turns."""
    X, values, _, settings = problem(kind, (2, 2))
    extra = {"covars_prior": -2.5} if kind == "spherical" else {}  # Its default is not flat.
    if priors:
        extra = {"weights_prior": [2, 3], "means_prior": [1, 2, 3], "means_weight": [1, 2.5]}
        extra |= {
            "covars_prior": np.eye(3) if kind in ("full", "tied") else 1.5,
            "covars_weight": 4,
        }
        settings |= extra
    ours = given(GMMHMM, values, **settings)
    theirs = given(hmmlearn.hmm.GMMHMM, values, n_iter=1, **settings | extra)
    theirs._init = lambda *_: None  # It would run k-means at every step, and discard the result.
    for letters in ["stmw", "stcw"] * 5:
        # A new model, since a refit with other letters reopens the zeros of the last fit.
        current = {name: getattr(ours, name + "_") for name in values}
        ours = stepped(given(GMMHMM, current, params=letters, **settings), X, 1, [250, 350])
        theirs.params = letters
        theirs.fit(X, [250, 350])
    for name in values:
        assert_allclose(getattr(ours, name + "_"), getattr(theirs, name + "_"), atol=1e-9)


@BY_KIND
def test_a_mixture_of_one_is_the_gaussian(kind):
    X, values, _, settings = problem(kind, (2, 1))
    mixture = stepped(given(GMMHMM, values, **settings), X, 10)
    covars = values["covars"] if kind == "tied" else values["covars"][:, 0]
    family = Gaussian(values["means"][:, 0], covars, "full" if kind == "tied" else kind)
    assert_allclose(mixture.monitor_.history, stepped(preset(family), X, 10).monitor_.history)


def test_mixture_covariances_are_about_the_new_means():
    values = {
        "startprob": [1],
        "transmat": [[1]],
        "weights": [[1]],
        "means": [[[0]]],
        "covars": [[[1]]],
    }
    assert_allclose(stepped(given(GMMHMM, values), [[9], [11]], 1).covars_, [[[1]]])


@pytest.mark.parametrize(
    ("kind", "n_covars"), [("spherical", 8), ("diag", 24), ("full", 48), ("tied", 12)]
)
def test_mixtures_count_the_weights_of_every_state(kind, n_covars):
    _, values, _, settings = problem(kind, (2, 4))
    assert given(GMMHMM, values, **settings).n_parameters() == 1 + 2 + 6 + 24 + n_covars


def test_priors_of_one_value_a_state():
    X, states = np.array([[0.0, 0, 0], [2, 2, 2], [9, 9, 9], [11, 11, 11]]), [0, 0, 1, 1]
    model = GaussianHMM(2, means_prior=[4, 0], means_weight=[2, 8]).fit(X, states=states)
    assert_allclose(model.means_, [[2.5] * 3, [2] * 3])


@BY_KIND
@pytest.mark.parametrize("leading", [(2,), (2, 2)])
@pytest.mark.parametrize(("scale", "shift"), [([1e-6, 1, 1e6], 0), ([1e-6] * 3, 0), ([1] * 3, 1e9)])
def test_units_do_not_matter(kind, leading, scale, shift):
    X, values, estimator, settings = problem(kind, leading)
    scale = np.array(scale[-1:] * 3 if kind == "spherical" else scale)
    squares = {"spherical": scale[0] ** 2, "diag": scale**2}.get(kind, np.outer(scale, scale))
    moved = values | {
        "means": values["means"] * scale + shift,
        "covars": values["covars"] * squares,
    }
    plain = stepped(given(estimator, values, **settings), X, 10)
    other = stepped(given(estimator, moved, **settings), X * scale + shift, 10)
    atol, stored = 1e-5 if shift else 1e-10, "covars_" if estimator is GMMHMM else "_covars_"
    assert_allclose((other.means_ - shift) / scale, plain.means_, atol=atol, rtol=0)
    assert_allclose(getattr(other, stored) / squares, getattr(plain, stored), atol=atol, rtol=0)
    assert_allclose(other.transmat_, plain.transmat_, atol=atol, rtol=0)


@BY_KIND
@pytest.mark.parametrize("n_each", [4, 3000])
def test_the_floor_does_not_bind_on_tight_states_far_apart(kind, n_each):
    states = np.repeat([0, 1], n_each)
    X = 1e-3 * np.random.default_rng(0).normal(size=(2 * n_each, 2)) + 1e6 * states[:, None]
    found = GaussianHMM(2, kind).fit(X, states=states).covars_.diagonal(0, 1, 2)
    assert_allclose(found.mean(), np.mean([X[states == k].var(axis=0) for k in (0, 1)]), rtol=1e-6)


def test_the_floor_sees_a_column_that_is_rarely_there():
    states = np.repeat([0, 1], 25_600)
    X = np.full(len(states), np.nan)
    X[1::100] = np.random.default_rng(0).normal(size=512) + 1e6 * states[1::100]
    found = GaussianHMM(2).fit(X, states=states).covars_.ravel()
    assert_allclose(found, [np.nanvar(X[states == k]) for k in (0, 1)], rtol=1e-6)


@BY_KIND
@pytest.mark.parametrize("estimator", [GaussianHMM, GMMHMM])
def test_min_covar_is_a_true_floor(estimator, kind):
    X = np.vstack([np.zeros((50, 1)), 9 + 0.1 * np.random.default_rng(0).normal(size=(50, 1))])
    model = estimator(2, covariance_type=kind, min_covar=0.1, random_state=0, n_init=1).fit(X)
    assert_allclose(model.covars_, 0.1)


def awkward(name):
    column = np.random.default_rng(0).normal(size=(120, 1))
    return {
        "constant": np.full((30, 2), 7.0),
        "one constant": np.hstack([column, 0 * column]),
        "tied": np.hstack([column, column[::-1]]).round(),
        "collinear": 1e6 * np.hstack([column, column, 3 * column]),
        "few": column[:4].reshape(2, 2),
        "blank column": np.hstack([column, np.nan * column]),
        "outlier": np.vstack([column, [[1e12]]]),
    }[name]


@pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore::sklearn.exceptions.ConvergenceWarning"
)
@pytest.mark.parametrize(
    "name", ["constant", "one constant", "tied", "collinear", "few", "blank column", "outlier"]
)
@pytest.mark.parametrize(
    "family",
    [Gaussian(covariance_type=kind) for kind in KINDS]
    + [GaussianMixture(n_mix=2, covariance_type=kind) for kind in KINDS]
    + [
        cls(covariance_type=kind)
        for cls in (StudentT, LogNormal, Autoregressive)
        for kind in ("diag", "full")
    ],
    ids=lambda family: f"{type(family).__name__}-{family.covariance_type}",
)
def test_awkward_data_gives_a_valid_model(family, name):
    X = abs(awkward(name)) + 1 if isinstance(family, LogNormal) else awkward(name)
    model = fasthmm.HMM(3, family, random_state=0, n_init=1, n_iter=25)
    if isinstance(family, Autoregressive) and name == "blank column":  # No row has all its lags.
        with pytest.raises(ValueError, match="any column that is always missing"):
            model.fit(X)
        return
    model.fit(X)
    assert np.isfinite(model.score(X))  # Which checks every parameter.
    assert model.score(X) >= model.monitor_.history[0] - 1e-3


@pytest.mark.parametrize("kind", ["diag", "full"])
def test_800_features(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 800)) + np.repeat([0, 1], 20)[:, None]
    covars = np.ones((2, 800)) if kind == "diag" else np.stack([np.eye(800)] * 2)
    model = preset(Gaussian(np.arange(2.0)[:, None].repeat(800, 1), covars, kind))
    own = stats.norm.logpdf(X - np.repeat([0, 1], 20)[:, None]).sum()
    assert_allclose(model.score(X), own + np.log(0.4 * 0.9**19 * 0.1 * 0.8**19))
    assert_allclose(stepped(model, X, 1).emission_.means, X.reshape(2, 20, -1).mean(1), atol=1e-12)
    assert_array_equal(model.predict(X), np.repeat([0, 1], 20))


@pytest.mark.parametrize("kind", ["full", "tied"])
def test_known_states_with_gaps_reach_the_numerical_maximum(kind):
    rng, states = np.random.default_rng(0), np.repeat([0, 1], 60)
    X = with_gaps(
        rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 120) + states[:, None], rng, 0.25
    )
    whole, n_matrices = ~np.isnan(X).any(axis=1), 2 if kind == "full" else 1

    def unpack(numbers):
        lower = np.zeros((n_matrices, 2, 2))
        lower[:, [0, 1, 1], [0, 0, 1]] = numbers[4:].reshape(-1, 3)
        return numbers[:4].reshape(2, 2), np.broadcast_to(lower @ lower.mT, (2, 2, 2))

    def loss(numbers):
        return -sum(
            stats.multivariate_normal.logpdf(X[whole & (states == k)], mean, matrix).sum()
            + np.nansum(
                stats.norm.logpdf(X[~whole & (states == k)], mean, matrix.diagonal() ** 0.5)
            )
            for k, (mean, matrix) in enumerate(zip(*unpack(numbers), strict=True))
        )

    means, covars = unpack(
        optimize.minimize(loss, np.array([0, 0, 1, 1] + [1, 0, 1] * n_matrices)).x
    )
    model = GaussianHMM(2, kind, tol=1e-11).fit(X, states=states)
    assert_allclose(model.means_, means, atol=1e-5)
    assert_allclose(model.covars_, covars, atol=1e-5)


@BY_KIND
@pytest.mark.parametrize("leading", [(2,), (2, 2)])
def test_em_with_gaps_climbs_to_a_maximum(kind, leading):
    X, values, estimator, settings = problem(kind, leading, n_rows=300)
    X = with_gaps(X, np.random.default_rng(0))
    model = preset(given(estimator, values, **settings)._emission(), tol=1e-10).fit(X)
    assert_rising(model)
    assert_stationary_point(model, X)


@BY_KIND
def test_covars_reads_as_matrices_and_takes_them_back(kind):
    X, values, _, settings = problem(kind)
    model = given(GaussianHMM, values, **settings)
    score = model.score(X)
    assert_array_equal(model.covars_, as_matrices(values["covars"], kind, (2,), 3))
    model.covars_ = model.covars_
    assert model.score(X) == score
    if kind == "full":
        model.covars_[0] *= 2
        assert model.score(X) != score
        model.covars_[1, 0, 0] = -1
        with pytest.raises(ValueError, match=r"covars_\[1\] must be symmetric and positive"):
            model.score(X)
        return
    with pytest.raises(ValueError, match="read-only"):
        model.covars_[0] *= 2
    with pytest.raises(ValueError, match="holds matrices that"):
        model.covars_ = matrices(np.random.default_rng(0), 2, 3)
    assert model.score(X) == score


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weights", np.full((2, 3), 1 / 3), r"weights_ must have shape \(n_components, n_mix\)"),
        ("weights", [[2, -1], [0, 1]], r"weights_\[0, 1\] is -1"),
        ("means", np.zeros((2, 3)), "means_ must have shape"),
        ("covars", np.ones((2, 2, 4)), "covars_ must have shape"),
        ("covars", np.zeros((2, 2, 3)), "covars_ must be finite and positive"),
    ],
)
def test_bad_mixture_parameters(name, value, message):
    X, values, _, settings = problem("diag", (2, 2))
    with pytest.raises(ValueError, match=message):
        given(GMMHMM, values | {name: value}, **settings).score(X)


@pytest.mark.parametrize("family", [Gaussian(), GaussianMixture(), StudentT(), Autoregressive()])
def test_labels_are_not_taken_for_numbers(family):
    with pytest.raises(ValueError, match="column 'b' has the labels '10', '9'"):
        fasthmm.HMM(1, family).fit(pd.DataFrame({"a": [1, 2, 4], "b": ["9", "10", "9"]}))


@BY_KIND
@pytest.mark.parametrize("gap", [30, 1e5])
def test_the_search_places_mixture_components(kind, gap):
    rng = np.random.default_rng(0)
    centres = gap * np.repeat(rng.integers(0, 2, 60), 20) + 5 * rng.integers(0, 2, 1200)
    X = rng.normal(size=(1200, 2)) + centres[:, None]
    model = GMMHMM(2, 2, covariance_type=kind, random_state=0).fit(X)
    assert_allclose(np.sort(model.means_[:, :, 0], axis=None), [0, 5, gap, gap + 5], atol=0.25)


@BY_KIND
def test_mixture_samples_follow_its_mean_and_cdf(kind):
    _, values, _, settings = problem(kind, (2, 3))
    model = given(GMMHMM, values, **settings)
    (X, states), family = model.sample(20_000, random_state=0), model._emission()
    shares = family.cdf(X)[np.arange(len(X)), states]
    assert stats.kstest(shares, "uniform").pvalue.min() > 1e-3
    assert_allclose([X[states == k].mean(axis=0) for k in (0, 1)], family.mean(), atol=0.1)
    assert model.sample(0)[0].shape == (0, 3)


def test_japanese_vowels():
    train, test = (pd.read_csv(shared(f"japanese_vowels_{part}.csv")) for part in ("train", "test"))
    transmat = 0.5 * (np.eye(5) + np.eye(5, k=1))
    transmat[-1, -1], scores = 1, []
    for _, rows in train.groupby("speaker"):
        X, lengths = rows.iloc[:, 2:].to_numpy(), rows.groupby("seq").size().to_numpy()
        segments = np.concatenate([np.arange(n) * 5 // n for n in lengths])
        means, covars = (
            np.array([f(X[segments == k], axis=0) for k in range(5)]) for f in (np.mean, np.var)
        )
        values = {"startprob": np.eye(5)[0], "transmat": transmat, "means": means, "covars": covars}
        model = stepped(given(GaussianHMM, values), X, 20, lengths)
        scores.append(
            model.score_sequences(test.iloc[:, 2:].to_numpy(), test.groupby("seq").size())
        )
    assert (np.argmax(scores, axis=0) + 1 == test.groupby("seq").speaker.first()).sum() == 364


def test_the_floors_of_many_columns_are_those_of_each_alone():
    X = np.random.default_rng(0).normal(size=(700, 70)) * np.logspace(-5, 5, 70)
    alone = [floors.resolution(column[:, None])[0] for column in X.T]
    np.testing.assert_array_equal(floors.resolution(X, 2), alone)
