import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special

import fasthmm
from fasthmm.transitions.constant import Constant
from fasthmm.transitions.start import StationaryStart
from tests import oracles


def solved(matrix):
    return np.linalg.solve((np.eye(len(matrix)) - matrix + 1).T, np.ones(len(matrix)))


def objective(matrix, counts, starts):
    return special.xlogy(counts, matrix).sum() + special.xlogy(starts, solved(matrix)).sum()


def best_nearby(matrix, counts, starts):
    """What a general optimiser, with no gradient given, makes of the same objective."""
    possible = matrix > 0

    def loss(logits):
        full = np.full(matrix.shape, -np.inf)
        full[possible] = logits
        return -objective(special.softmax(full, axis=1), counts, starts)

    return -optimize.minimize(loss, np.log(np.maximum(matrix[possible], 1e-6))).fun


def m_step(matrix, counts, starts, *priors):
    start = StationaryStart(*priors[:1]).prepare(len(starts), None)
    chain = (
        Constant(matrix)
        .under(priors[1] if priors else 1.0, None)
        .checked(len(starts))
        .prepare(len(starts), None)
    )
    if sparse.issparse(matrix):
        counts = counts[chain.transmat.tocoo().coords]
    return chain.m_step(start.joined(starts, {"transitions": counts}), {"transmat"}).transmat


def two_regimes(**settings):
    model = fasthmm.CategoricalHMM(2, stationary=True, **settings)
    model.transmat_ = np.array([[0.9, 0.1], [0.3, 0.7]])
    model.emissionprob_ = np.array([[0.8, 0.2], [0.1, 0.9]])
    return model


@pytest.mark.parametrize("layout", [np.array, sparse.csr_array])
@pytest.mark.parametrize("n_states", [2, 3, 5])
@pytest.mark.parametrize(("n_moves", "n_starts"), [(1e4, 1), (5, 1), (30, 30), (1, 1e3), (0, 5)])
def test_the_m_step_reaches_the_top(layout, n_states, n_moves, n_starts):
    rng = np.random.default_rng(n_states)
    possible = (rng.random((n_states,) * 2) < 0.7) | np.roll(np.eye(n_states, dtype=bool), 1, 1)
    possible[0, 0] = True
    old = special.softmax(np.where(possible, rng.normal(size=possible.shape), -np.inf), axis=1)
    counts = n_moves * rng.exponential(size=old.shape) * possible * (1 + 20 * np.eye(n_states))
    starts = n_starts * rng.dirichlet(np.ones(n_states))
    new = m_step(layout(old), counts, starts)
    assert sparse.issparse(new) == (layout is not np.array)
    new = sparse.csr_array(new).toarray()
    assert_array_equal(new > 0, possible)
    assert_allclose(new.sum(axis=1), 1, rtol=1e-14)
    assert objective(new, counts, starts) >= objective(old, counts, starts)
    assert objective(new, counts, starts) >= best_nearby(new, counts, starts) - 1e-6


def test_the_m_step_recovers_from_moves_that_are_almost_zero():
    rng = np.random.default_rng(0)
    for _ in range(40):
        old = special.softmax(10 * rng.normal(size=(3, 3)), axis=1)
        counts = 10 ** rng.uniform(-4, 1, (3, 3)) + np.diag(10 ** rng.uniform(0, 4, 3))
        starts = 100 * rng.dirichlet(np.ones(3))
        new = m_step(old, counts, starts)
        assert objective(new, counts, starts) >= best_nearby(new, counts, starts) - 1e-5


def test_priors_count_as_data_and_weights_have_no_unit():
    old, starts = np.full((3, 3), 1 / 3), np.array([0.0, 1.0, 2.0])
    counts, prior = np.arange(9.0).reshape(3, 3), 1 + 4 * np.eye(3)
    expected = m_step(old, counts + prior - 1, starts + 2)
    assert_allclose(m_step(old, counts, starts, 3.0, prior), expected, atol=1e-6)
    for unit in (1e-30, 1e30):
        scaled = m_step(old, unit * (counts + prior - 1), unit * (starts + 2))
        assert_allclose(scaled, expected, atol=1e-6)


def test_closed_classes_are_maximised_apart():
    old = np.kron(np.eye(2), np.full((2, 2), 0.5))
    counts, starts = old * np.arange(16).reshape(4, 4) + old, np.array([3.0, 1, 0, 2])
    new = m_step(old, counts, starts)
    for part in (slice(0, 2), slice(2, 4)):
        alone = m_step(old[part, part], counts[part, part].copy(), starts[part])
        assert_allclose(new[part, part], alone, atol=1e-6)


def test_inference_needs_no_startprob():
    model, symbols = two_regimes(), np.array([0, 1, 1, 0, 1])
    densities = np.log(model.emissionprob_.T[symbols])
    truth = oracles.enumerate_paths([0.75, 0.25], model.transmat_, densities)
    assert model.score(symbols[:, None]) == pytest.approx(truth.log_likelihood, rel=1e-13)
    assert_allclose(model.predict_proba(symbols[:, None]), truth.posteriors, rtol=1e-12)
    assert model.n_parameters() == 4


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_em_never_falls_on_many_short_sequences():
    X, lengths = two_regimes().sample(600, random_state=0)[0], [2] * 300
    model, scores = two_regimes(init_params="", n_iter=1), []
    model.transmat_ = np.array([[0.999, 0.001], [0.0001, 0.9999]])
    for _ in range(30):
        scores.append(model.fit(X, lengths).score(X, lengths))
    assert np.diff(scores).min() > -1e-10
    assert_allclose(model.startprob_, solved(model.transmat_), rtol=1e-9)


def test_an_edit_of_startprob_is_never_lost_in_silence(caplog):
    X = two_regimes().sample(200, random_state=0)[0]
    model = pickle.loads(pickle.dumps(two_regimes(init_params="").fit(X)))
    model.transmat_ = two_regimes().transmat_  # The start follows an edit of the matrix.
    model.emissionprob_ = two_regimes().emissionprob_
    assert model.score(X) == two_regimes().score(X)
    model.startprob_[:] = [1, 0]
    for call in (model.score, model.predict, model.fit):
        with pytest.raises(ValueError, match=r"startprob_ was set to \[1. 0.\]"):
            call(X)
    model.set_params(init_params="s").fit(X)
    assert "startprob_ is set, but will be overwritten" in caplog.text


def test_the_setting_must_be_boolean():
    with pytest.raises(ValueError, match="stationary must be True or False, but is 'no'"):
        fasthmm.GaussianHMM(2, stationary="no").fit(np.arange(9.0)[:, None])
