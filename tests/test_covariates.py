import pickle
from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special, stats
from sklearn.base import clone

import fasthmm
from fasthmm.emissions import Categorical, Gaussian
from tests import oracles

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def matrices(coefs, covariates, possible=True):
    logits = coefs[..., 0] + np.einsum("ijc,tc->tij", coefs[..., 1:], covariates)
    return special.softmax(np.where(possible, logits, -np.inf), axis=2)


def driven(n_states=3, n_covariates=2, **settings):
    rng = np.random.default_rng(n_states)
    emission = Categorical(0.7 * np.eye(n_states) + 0.3 / n_states)
    model = fasthmm.HMM(n_states, emission, **{"init_params": "", "random_state": 0, **settings})
    model.startprob_ = rng.dirichlet(np.ones(n_states))
    model.transition_coefs_ = rng.normal(size=(n_states, n_states, 1 + n_covariates))
    model.transition_coefs_[..., 0] -= 2
    model.transition_coefs_[np.eye(n_states, dtype=bool)] = 0
    return model


def simulate(model, n_rows):
    shape = (n_rows, model.transition_coefs_.shape[2] - 1)
    covariates = np.random.default_rng(n_rows).normal(size=shape)
    return *model.sample(n_rows, covariates=covariates), covariates


def densities(model, X):
    return np.log(model.emission.emissionprob.T[X[:, 0]])


def test_inference_agrees_with_path_enumeration():
    model = driven()
    X, _, Z = simulate(model, 6)
    stack = matrices(model.transition_coefs_, Z)
    truth = oracles.enumerate_paths(model.startprob_, stack, densities(model, X))
    assert model.score(X, covariates=Z) == pytest.approx(truth.log_likelihood, rel=1e-13)
    assert_allclose(model.predict_proba(X, covariates=Z), truth.posteriors, rtol=1e-12)
    assert_array_equal(model.predict(X, covariates=Z), truth.paths[truth.log_probs.argmax()])
    assert_allclose(model._model().transitions.matrices(Z), stack, rtol=1e-13)
    assert model.n_parameters() == 2 + 6 * 3 + 6


def test_moves_too_rare_for_floats_still_count():
    model = fasthmm.HMM(2, Categorical(np.eye(2)))
    model.startprob_ = [1, 0]
    model.transition_coefs_ = [[[0, 0], [0, 1]], [[0, 0], [0, 0]]]
    score = model.score([[0], [1], [1]], covariates=[0, -5000, 0])
    assert score == pytest.approx(-5000 + np.log(0.5), rel=1e-14)


@pytest.mark.parametrize("lengths", [[3000], [1, 700, 2, 297] * 3], ids=["long", "ragged"])
@pytest.mark.parametrize("prior", [1.0, 4.0])
def test_one_m_step_is_a_newton_step_of_the_weighted_logistic_regression(lengths, prior):
    model = driven(n_iter=1, params="t", transmat_prior=prior)
    X, _, Z = simulate(model, 3000)
    weights = np.arange(1.0, 1 + len(lengths))
    stack = matrices(model.transition_coefs_, Z)
    xi = oracles.textbook(model.startprob_, stack, densities(model, X), lengths).pairwise
    xi *= weights.repeat(lengths)[:, None, None]
    mean = np.delete(Z, np.cumsum(lengths) - lengths, axis=0).mean(axis=0)
    xi, rows = np.append(xi, np.full((1, 3, 3), prior - 1), axis=0), np.vstack([Z, mean])
    before, terms, leaving = model.transition_coefs_.copy(), np.c_[np.ones(3001), rows], xi.sum(2)
    model.fit(X, lengths, covariates=Z, sample_weight=weights)
    for i, others in enumerate([[1, 2], [0, 2], [0, 1]]):
        chances = matrices(before, rows)[:, i, others]
        gradient = (xi[:, i, others] - leaving[:, i, None] * chances).T @ terms
        spread = chances[:, :, None] * (np.eye(2) - chances[:, None])
        information = np.einsum("t,tjk,tp,tq->jpkq", leaving[:, i], spread, terms, terms)
        step = np.linalg.solve(information.reshape(6, 6), gradient.ravel())
        taken = (model.transition_coefs_ - before)[i, others].ravel()
        # The prior pulls far from the true coefficients, and a long step may be shortened.
        length = 1 if prior == 1 else np.clip(taken[0] / step[0], 0.5, 1)
        assert_allclose(taken, length * step, atol=1e-9)
    assert_allclose(model.transmat_, matrices(model.transition_coefs_, mean[None])[0], rtol=1e-12)


def test_known_states_give_the_maximum_of_a_general_optimiser():
    X, path, Z = simulate(driven(2, 1), 500)
    model = fasthmm.HMM(2, Categorical()).fit(X, states=path, covariates=Z)

    def loss(values):
        coefs = np.zeros((2, 2, 2))
        coefs[[0, 1], [1, 0]] = values.reshape(2, 2)
        return -np.log(matrices(coefs, Z)[np.arange(1, 500), path[:-1], path[1:]]).sum()

    best = optimize.minimize(loss, np.zeros(4)).x
    assert_allclose(model.transition_coefs_[[0, 1], [1, 0]].ravel(), best, atol=1e-4)


def test_a_default_fit_recovers_the_coefficients_for_any_thread_count():
    truth = driven(2, 2)
    _, path, Z = simulate(truth, 60_000)
    X = np.random.default_rng(0).normal(3.0 * path)[:, None]
    one, two = (
        fasthmm.HMM(2, Gaussian(), random_state=0, n_jobs=n).fit(X, covariates=Z) for n in (1, 2)
    )
    order = one.emission_.means[:, 0].argsort()
    assert_allclose(one.transition_coefs_[order][:, order], truth.transition_coefs_, atol=0.15)
    assert_array_equal(one.transition_coefs_, two.transition_coefs_)


def fitted_from_no_slopes(X, Z, n_iter=15):
    model = driven(2, n_iter=n_iter, tol=-1.0)
    del model.transition_coefs_
    model.transmat_ = [[0.8, 0.2], [0.2, 0.8]]
    return model.fit(X, covariates=Z)


@pytest.mark.parametrize(
    "change",
    [
        lambda Z: Z * [1e-150, 1e150],
        lambda Z: Z * [1, 1000] + [2000, 1.7e9],
        lambda Z: Z @ [[1, 1], [0, 1e-3]],
        lambda Z: np.c_[Z, Z[:, 0], np.full(len(Z), 0.1), np.zeros(len(Z))],
    ],
    ids=["scaled", "shifted", "nearly collinear", "redundant"],
)
def test_the_units_of_covariates_change_nothing(change):
    X, _, Z = simulate(driven(2), 2000)
    expected = fitted_from_no_slopes(X, Z).score(X, covariates=Z)
    model = fitted_from_no_slopes(X, change(Z))
    assert model.score(X, covariates=change(Z)) == pytest.approx(expected, abs=1e-3)


def test_separation_gives_finite_coefficients_and_em_never_falls():
    Z = stats.cauchy.rvs(size=(400, 1), random_state=0)
    X = np.cumsum(Z > 1)[:, None] % 2
    model = fitted_from_no_slopes(X, Z, 60)
    assert np.isfinite(model.transition_coefs_).all()
    assert np.diff(model.monitor_.history).min() > -1e-9
    assert model.score(X, covariates=Z) > -1e-3


@pytest.mark.parametrize("layout", [np.array, sparse.coo_array])
def test_preset_zeros_stay_impossible(layout):
    possible = np.array([[1, 1, 0], [1, 0, 1], [1, 1, 1]]) > 0
    truth = driven()
    truth.transmat_ = layout(possible / possible.sum(axis=1, keepdims=True))
    X, path, Z = simulate(truth, 2000)
    assert possible[path[:-1], path[1:]].all()
    model = clone(truth).set_params(transmat_prior=np.full((3, 3), 1.5))
    model.transmat_ = truth.transmat_
    model.fit(X, covariates=Z)
    assert sparse.issparse(model.transmat_) == (layout is not np.array)
    assert_array_equal(sparse.csr_array(model.transmat_).toarray() > 0, possible)
    assert model.score(X, covariates=Z) > truth.score(X, covariates=Z)
    assert model.n_parameters() == 2 + 4 * 3 + 6


def test_samples_follow_the_covariates_of_the_row_they_enter():
    model, Z = driven(3, 1), np.random.default_rng(0).integers(2, size=(300_000, 1))
    path = model.sample(len(Z), covariates=Z, currstate=2)[1]
    counts = np.bincount(Z[1:, 0] * 9 + path[:-1] * 3 + path[1:]).reshape(2, 3, 3)
    expected = matrices(model.transition_coefs_, np.array([[0], [1]]))
    assert path[0] == 2
    assert_allclose(counts / counts.sum(axis=2, keepdims=True), expected, atol=0.01)


def test_every_form_of_covariates_gives_the_same(tmp_path):
    X, _, Z = simulate(driven(), 60)
    frame, lengths = pd.DataFrame(Z, columns=["a", "b"]), [20, 40]
    model = driven(n_iter=2).fit(X, lengths, covariates=frame)
    assert model.covariate_names_ == ("a", "b")
    expected, holed = model.score(X, lengths, covariates=Z), Z.copy()
    holed[[0, 20]] = [np.nan, -np.inf]
    forms = [Z.tolist(), np.asfortranarray(Z), holed, frame[["b", "a"]], np.split(Z, [20])]
    forms += [pl.DataFrame({"b": Z[:, 1], "a": Z[:, 0]}), [frame[:20], frame[20:][["b", "a"]]]]
    model.save(tmp_path / "model")
    for copy in (pickle.loads(pickle.dumps(model)), fasthmm.load(tmp_path / "model")):
        for form in forms:
            assert copy.score(X, lengths, covariates=form) == expected
    single = driven(3, 1)
    expected = single.score(X, lengths, covariates=Z[:, :1])
    for form in (Z[:, 0], frame["a"], np.split(Z[:, 0], [20])):
        assert single.score(X, lengths, covariates=form) == expected


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (None, "covariates are required"),
        (np.zeros((3, 2)), "a row for each of the 4 steps"),
        (np.zeros((4, 3)), "has 3 columns, but transition_coefs_ has slopes for 2"),
        ([[0, 0], [0, 0], [0, 0], [0, None]], r"nan at row 3, column 1 \(row 1 of sequence 1\)"),
        ([[0, 0], [np.inf, 0], [0, 0], [0, 0]], "inf at row 1, column 0"),
        ([np.zeros((1, 2)), np.zeros((3, 2))], "1 rows for sequence 0, which has 2"),
        (pd.DataFrame({"a": range(4), "b": [1j] * 4}), "at row 0, column 'b'"),
    ],
)
def test_bad_covariates_are_refused(covariates, message):
    model = driven()
    for call in (model.score, model.fit):
        with pytest.raises(ValueError, match=message):
            call([[0], [1], [2], [0]], [2, 2], covariates=covariates)
    assert_array_equal(model.transition_coefs_, driven().transition_coefs_)


def test_settings_that_do_not_go_with_covariates():
    X, _, Z = simulate(driven(), 20)
    with pytest.raises(ValueError, match="transmat_prior must be 1 or more"):
        driven(transmat_prior=0.5).fit(X, covariates=Z)
    model = driven()
    model.transition_coefs_[1, 1, 2] = 0.5
    with pytest.raises(ValueError, match=r"transition_coefs_\[1, 1, 2\] is 0.5"):
        model.score(X, covariates=Z)


def test_a_refit_may_drop_or_change_the_covariates():
    X, _, Z = simulate(driven(2), 200)
    model = fasthmm.HMM(2, Categorical(), random_state=0, n_init=1).fit(X, covariates=Z)
    assert model.fit(X, covariates=Z[:, 0]).transition_coefs_.shape == (2, 2, 2)
    assert model.fit(X).score(X) == clone(model).fit(X).score(X)
    with pytest.raises(ValueError, match="has no transition_coefs_"):
        model.score(X, covariates=Z)


def test_the_stationary_distribution_at_fixed_covariates():
    model = driven()
    shares = model.get_stationary_distribution([0.5, -1])
    assert_allclose(shares @ matrices(model.transition_coefs_, np.array([[0.5, -1]]))[0], shares)
    with pytest.raises(ValueError, match="covariates are required"):
        model.get_stationary_distribution()


def test_the_stationary_distribution_reads_its_row_by_name_and_sees_masks():
    model = fasthmm.HMM(2)
    model.transition_coefs_ = [[[0, 0, 0], [-1, 2, -3]], [[0.5, 1, 0], [0, 0, 0]]]
    model.covariate_names_ = ("wind", "hour")
    expected = model.get_stationary_distribution([0.3, 0.9])
    backwards = {"hour": 0.9, "wind": 0.3}
    for row in backwards, namedtuple("Row", backwards)(**backwards), pd.Series(backwards):
        assert_allclose(model.get_stationary_distribution(row), expected, rtol=1e-15)
    with pytest.raises(ValueError, match="finite numbers"):
        model.get_stationary_distribution(np.ma.array([0.3, 0.9], mask=[False, True]))


@pytest.mark.parametrize("seed", range(4))
def test_the_rank_of_many_rows_of_indicators_leaves_out_their_sum(seed):
    rng = np.random.default_rng(seed)
    covariates = np.eye(4)[rng.choice(4, 300_000, p=rng.dirichlet([3] * 4))]
    model = fasthmm.HMM(2, Gaussian([[0.0], [1.0]], [[1.0], [1.0]]), n_init=1, n_iter=1)
    model.fit(rng.normal(size=len(covariates)), covariates=covariates)
    assert model.covariate_rank_ == 3


@pytest.mark.parametrize("odd", ["1,250.5", "n/a", "0.75", " "])
def test_numbers_that_came_as_text_do_not_pass_for_levels(odd):
    X, text = [0.1, 0.3, 5.2, 4.9, 0.2, 5.0], ["1", "2", odd, "3", "4", "2"]
    model = fasthmm.HMM(2, Gaussian(), random_state=0, n_iter=0)
    with pytest.raises(ValueError, match="at row 2, column 'wind'"):
        model.fit(X, covariates=pd.DataFrame({"wind": text}))
    model.fit(X, covariates=pd.DataFrame({"wind": pd.Categorical(text)}))
    assert odd in model.covariate_levels_["wind"]
