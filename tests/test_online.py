import copy
import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

from fasthmm import hmm, left_to_right

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def gaussian(means=(0.0, 3.0, 6.0), **settings):
    model = hmm.GaussianHMM(3, random_state=0, **settings)
    model.startprob_, model.transmat_ = np.full(3, 1 / 3), 0.85 * np.eye(3) + 0.05
    model.means_, model.covars_ = np.array(means)[:, None], np.ones((3, 1))
    return model


def draws(n_batches, length=500):
    return [gaussian().sample(length, seed)[0] for seed in range(n_batches)]


def stream(model, batches, n_passes=1):
    for batch in batches * n_passes:
        assert model.partial_fit(batch) is model
    return model


def assert_same(one, other):
    for name, value in one._model().values().items():
        np.testing.assert_array_equal(value, other._model().values()[name])


@pytest.mark.parametrize("start", ["unset", "presets"])
def test_a_few_passes_approach_the_batch_optimum(start):
    batches = draws(40)
    best = gaussian(init_params="").fit(batches).score(batches)
    model = hmm.GaussianHMM(3, random_state=0) if start == "unset" else gaussian((-1.0, 2, 8))
    gaps = [best - stream(model, batches).score(batches) for _ in range(5)]
    # Chance alone puts the true model half a unit for each of its 14 parameters below the best.
    assert 0 < gaps[-1] < min(gaps[0], 7)


def test_the_first_call_is_a_fit():
    X = draws(3)
    ours, theirs = (hmm.GaussianHMM(3, random_state=1) for _ in range(2))
    np.testing.assert_array_equal(ours.partial_fit(X).means_, theirs.fit(X).means_)


def test_steps_match_a_naive_running_mean():
    """With one state the E-step is known, so the whole schedule can be written down."""
    rng = np.random.default_rng(0)
    batches = [rng.normal(size=(n, 1)) for n in (50, 200, 3, 80, 1, 40)]
    model = hmm.GaussianHMM(1).partial_fit(batches[0])
    anchor = mean = batches[0].mean()
    anchor_rows, total, rows, seen = 50.0, 0.0, 0.0, 50
    for k, batch in enumerate(batches[1:], 2):
        seen += len(batch)
        kept = min(seen / k * (k**0.6 - 1) / (anchor_rows + rows), 1)
        anchor_rows, total = kept * anchor_rows, kept * total + batch.sum()
        rows = kept * rows + len(batch)
        mean = (mean + anchor_rows * anchor + total) / (1 + anchor_rows + rows)
        assert model.partial_fit(batch).means_.item() == pytest.approx(mean, rel=1e-12)


@pytest.mark.parametrize("learn", ["fit", "stream"])
def test_a_tiny_batch_moves_little(learn):
    batches = draws(10)
    model = gaussian(init_params="")
    model = model.fit(batches) if learn == "fit" else stream(model, batches)
    before = copy.deepcopy(model)
    model.partial_fit([[7.0], [7.5]])
    assert 0 < np.abs(model.means_ - before.means_).max() < 0.02
    np.testing.assert_allclose(model.covars_, before.covars_, rtol=0.02)


def test_a_state_that_the_batches_lack_stays_where_it_is():
    rng = np.random.default_rng(0)
    model = stream(gaussian((0.0, 10, 20)), list(rng.normal(1, size=(200, 50, 1))))
    np.testing.assert_allclose(model.means_[:, 0], [1, 10, 20], atol=0.1)


def test_tiny_batches_do_not_raise_the_floor_on_variances():
    X = draws(1, 2000)[0] + 1e9
    model = hmm.GaussianHMM(3, random_state=0).partial_fit(X[:500])
    stream(model, list(X[500:600, None]))
    assert model.covars_.max() < 2


@pytest.mark.parametrize("first", ["fit", "partial_fit"])
def test_symbols_that_batches_lack_stay_possible(first):
    rng = np.random.default_rng(0)
    model = hmm.CategoricalHMM(2, n_features=4, random_state=0, n_iter=5)
    getattr(model, first)(rng.integers(2, size=(200, 1)))
    if first == "partial_fit":
        assert model.score([[3]]) > -np.inf
    model.partial_fit([[2], [0]])
    stream(model, list(rng.integers(2, size=(100, 20, 1))))
    assert model.emissionprob_.min() > 1e-7
    stream(model, list(rng.integers(4, size=(20, 500, 1))))
    assert model.score(np.arange(4)[:, None]) > 4 * np.log(0.2)


@pytest.mark.parametrize("hold", [np.array, sparse.csr_array])
def test_preset_zeros_stay(hold):
    model = gaussian()
    model.startprob_ = np.array([1.0, 0, 0])
    model.transmat_ = hold(0.8 * np.eye(3) + 0.2 * np.roll(np.eye(3), 1, axis=1))
    stream(model, draws(5))
    matrix = sparse.csr_array(model.transmat_).toarray()
    assert sparse.issparse(model.transmat_) == (hold is sparse.csr_array)
    assert np.count_nonzero(matrix) == 6
    assert model.startprob_.tolist() == [1, 0, 0]
    assert matrix[0, 0] != 0.8


def test_edits_between_calls_are_not_lost():
    batches = draws(21)
    model = stream(gaussian(), batches[:20])
    model.means_[:] = model.means_[::-1].copy()
    model.transmat_[0] = [0.9, 0.1, 0]
    model.partial_fit(batches[20])
    np.testing.assert_allclose(model.means_[:, 0], [6, 3, 0], atol=0.3)
    assert model.transmat_[0, 2] == 0


def test_only_the_parameters_in_params_move():
    model = stream(gaussian(params="m"), draws(3))
    assert (model.means_ != gaussian().means_).all()
    model.means_ = gaussian().means_
    assert_same(model, gaussian())


def test_known_states_and_weights_count():
    X = np.array([[1.0]] * 300 + [[5.0]] * 300)
    known = {"states": np.zeros(600), "sample_weight": [3, 1]}
    model = gaussian((2.0, 3, 6)).partial_fit(X, [300, 300], **known)
    np.testing.assert_allclose(model.means_[:, 0], [2, 3, 6], rtol=1e-12)


@pytest.mark.parametrize("bad", [[[np.inf]], np.zeros((4, 2)), [], [[1e200]]])
def test_an_error_leaves_the_model_and_its_running_state(bad):
    batches = draws(4)
    model = stream(gaussian(), batches[:2])
    with pytest.raises(ValueError, match="X"):
        model.partial_fit(bad)
    assert_same(stream(model, batches[2:]), stream(gaussian(), batches))


def test_the_running_state_pickles_and_is_not_shared():
    batches = draws(6)
    model = stream(gaussian(), batches[:3])
    twins = [pickle.loads(pickle.dumps(model)), copy.copy(model)]
    stream(model, batches[3:])
    for twin in twins:
        assert_same(stream(twin, batches[3:]), model)
    assert clone(model)._last_fit.running is None


def test_fit_forgets_the_running_state():
    batches = draws(6)
    used = stream(hmm.GaussianHMM(3, random_state=0), batches[3:])
    fresh = hmm.GaussianHMM(3, random_state=0)
    assert_same(*(stream(model.fit(batches[0]), batches[1:3]) for model in (used, fresh)))


def test_what_online_em_cannot_honour_is_refused():
    class Hooked(hmm.GaussianHMM):
        def _do_mstep(self, stats):
            super()._do_mstep(stats)

    (X,) = draws(1)
    with pytest.raises(ValueError, match="overridden _do_mstep"):
        Hooked(2).partial_fit(X)
    with pytest.raises(ValueError, match="no covariates"):
        gaussian().partial_fit(X, covariates=X)


def test_a_left_to_right_model_stays_one():
    rng = np.random.default_rng(0)
    batches = [rng.normal(np.repeat([0, 4, 8], 30))[:, None] for _ in range(4)]
    model = stream(left_to_right(hmm.GaussianHMM(3, random_state=0)), batches)
    assert model.startprob_.tolist() == [1, 0, 0]
    np.testing.assert_array_equal(model.transmat_ > 0, np.eye(3) + np.eye(3, k=1))
