import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import fasthmm
from fasthmm.emissions import Gaussian

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def ring(n_states, layout=sparse.csr_array, **settings):
    model = fasthmm.GaussianHMM(n_states, init_params="", n_iter=2, random_state=0, **settings)
    offsets = [1 - n_states, -1, 0, 1, n_states - 1]
    bands = sparse.diags_array([0.3, 0.1, 0.6, 0.3, 0.1], offsets=offsets, shape=(n_states,) * 2)
    model.startprob_, model.transmat_ = np.full(n_states, 1 / n_states), layout(bands)
    model.means_, model.covars_ = np.arange(n_states)[:, None] % 50.0, np.ones((n_states, 1))
    return model


def everything(model):
    X, path = model.sample(200)
    model.fit(X)
    results = model.score(X), model.predict(X), model.aic(X), model.get_stationary_distribution()
    return path, *results


def steps(n_states, n_sequences=8):
    rng = np.random.default_rng(0)
    levels = rng.permutation(n_states) * 4.0
    paths = [np.arange(n_states).repeat(rng.integers(8, 16, n_states)) for _ in range(n_sequences)]
    return [rng.normal(levels[path])[:, None] for path in paths], np.concatenate(paths)


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "dia", "lil", "dok", "bsr"])
@pytest.mark.parametrize("style", ["array", "matrix"])
def test_every_format_gives_what_the_dense_matrix_does(kind, style):
    settings = {"stationary": style == "matrix", "transmat_prior": 1 + np.arange(12) / 10}
    model = ring(12, getattr(sparse, f"{kind}_{style}"), **settings)
    dense = ring(12, lambda matrix: matrix.toarray(), **settings)
    for ours, expected in zip(everything(model), everything(dense), strict=True):
        assert_allclose(ours, expected, rtol=1e-6)
    assert_allclose(model.transmat_.toarray(), dense.transmat_, atol=1e-6)


@pytest.mark.parametrize("stationary", [False, True])
def test_ten_thousand_states_never_go_dense(stationary):
    everything(ring(100, stationary=stationary))  # Compiles.
    model = ring(10_000, stationary=stationary, transmat_prior=np.full(10_000, 1.1))
    tracemalloc.start()
    score = everything(model)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000**2 * 8 / 4
    assert np.isfinite(score)
    assert model.transmat_.nnz == 30_000


@pytest.mark.parametrize("max_jump", [1, 2, 9])
def test_left_to_right_finds_the_segments_in_order(max_jump):
    X, path = steps(5)
    model = fasthmm.left_to_right(fasthmm.GaussianHMM(2, random_state=0), max_jump=max_jump)
    model = clone(pickle.loads(pickle.dumps(model))).set_params(n_components=5)
    allowed = np.triu(np.tril(np.ones((5, 5), bool), max_jump))
    for _ in range(2):  # A refit keeps the structure.
        assert (model.fit(X).predict(X) == path).mean() > 0.98
        assert not model.transmat_[~allowed].any()
        assert_array_equal(model.startprob_, np.eye(5)[0])
        assert model.n_parameters() == allowed.sum() - 5 + 10


def test_left_to_right_needs_no_fit():
    model = fasthmm.left_to_right(fasthmm.HMM(3, Gaussian(np.eye(3), np.ones((3, 3)))))
    assert set(np.diff(model.sample(500, random_state=0)[1])) == {0, 1}
    assert_array_equal(model.get_stationary_distribution(), [0, 0, 1])


def test_a_large_left_to_right_model_is_sparse():
    X, _ = steps(300, 1)
    model = fasthmm.left_to_right(fasthmm.HMM(300, Gaussian(), n_iter=2, n_init=1)).fit(X)
    assert sparse.issparse(model.transmat_)
    assert set(np.diff(model.predict(X))) == {0, 1}


def test_left_to_right_with_covariates_and_after_saving(tmp_path):
    X, path = steps(3)
    Z = np.random.default_rng(1).normal(size=len(path))
    fasthmm.left_to_right(fasthmm.HMM(3, Gaussian(), random_state=0)).save(tmp_path / "model")
    model = fasthmm.load(tmp_path / "model").fit(X, covariates=Z)
    assert_array_equal(model.transmat_ > 0, np.eye(3) + np.eye(3, k=1))
    assert (model.predict(X, covariates=Z) == path).mean() > 0.98


def test_what_cannot_be_left_to_right_is_refused():
    X = np.arange(20.0)[:, None]
    with pytest.raises(ValueError, match="max_jump must be a whole number from 1 up"):
        fasthmm.left_to_right(ring(3), max_jump=0)
    with pytest.raises(ValueError, match="cannot move from state 0 to 2"):
        fasthmm.left_to_right(ring(3)).score(X)
    with pytest.raises(ValueError, match="does not suit a left-to-right model"):
        fasthmm.left_to_right(fasthmm.GaussianHMM(3, stationary=True)).fit(X)
    for other in (fasthmm.VariationalGaussianHMM(3), fasthmm.GaussianHMM):
        with pytest.raises(ValueError, match="maximum-likelihood estimators"):
            fasthmm.left_to_right(other)
