"""The EM loop, its monitor, known states and weights."""

import warnings

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from fasthmm import HMM, CategoricalHMM, GaussianHMM, PoissonHMM
from fasthmm._model.observations import Observations
from fasthmm.base import ConvergenceMonitor
from fasthmm.emissions import Autoregressive

short_fit = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def regimes(n_rows=600, gap=2.0, seed=0, n_columns=1):
    rng = np.random.default_rng(seed)
    path = rng.integers(3, size=n_rows // 10).repeat(10)
    return gap * path[:, None] + rng.normal(size=(n_rows, n_columns)), path


@pytest.fixture
def passes(monkeypatch):
    """The number of rows of each E-step."""
    sizes, expect = [], Observations.expect

    def counting(self, model):
        sizes.append(self.n_rows)
        return expect(self, model)

    monkeypatch.setattr(Observations, "expect", counting)
    monkeypatch.setattr("fasthmm._fit.em._MOST_RECORDED_NUMBERS", 0)  # Replays call no Python.
    return sizes


def given_in_full(**settings):
    model = GaussianHMM(3, init_params="", **settings)
    model.startprob_, model.transmat_ = np.full(3, 1 / 3), np.full((3, 3), 1 / 3)
    model.means_, model.covars_ = [[0.5], [1.0], [3.0]], np.ones((3, 1))
    return model


@short_fit
def test_a_start_given_in_full_takes_plain_steps(passes):
    X = regimes()[0]
    model = given_in_full(n_iter=8).fit(X)
    assert len(passes) == 8
    stepwise = given_in_full(n_iter=1)
    for reported in model.monitor_.history:
        assert stepwise.score(X) == pytest.approx(reported, rel=1e-12)
        stepwise.fit(X)
    np.testing.assert_array_equal(model.means_, stepwise.means_)


@pytest.mark.parametrize("n_rows", [600, 20_000])
@pytest.mark.parametrize("n_iter", [1, 2, 5])
def test_running_out_of_steps_warns_once(n_iter, n_rows):
    with pytest.warns(ConvergenceWarning) as caught:
        model = GaussianHMM(4, n_iter=n_iter, random_state=0).fit(regimes(n_rows)[0])
    assert len(caught) == 1
    assert len(model.monitor_.history) == model.monitor_.iter == n_iter
    assert not model.monitor_.converged


def test_no_steps_only_initialises(passes):
    X = regimes()[0]
    model = GaussianHMM(3, n_iter=0, random_state=0).fit(X)
    assert not passes
    assert np.isfinite(model.score(X))


@pytest.mark.parametrize("kind", ["diag", "full", "tied", "spherical"])
@pytest.mark.parametrize("min_covar", [None, 1.3])
def test_the_history_of_an_accelerated_run_never_falls(kind, min_covar):
    X = regimes(gap=0.8, n_columns=2)[0]
    model = GaussianHMM(3, kind, min_covar=min_covar, random_state=1).fit(X)
    history = np.array([*model.monitor_.history, model.score(X)])
    assert np.diff(history).min() > -1e-8
    assert history[-1] - history[-2] < 0.01
    assert np.linalg.eigvalsh(model.covars_).min() >= (min_covar or 0) - 1e-9


def test_acceleration_saves_passes(passes):
    X = regimes(3000, gap=0.6)[0]
    fast = GaussianHMM(3, n_init=1, random_state=0).fit(X)
    n_fast = len(passes)
    plain = GaussianHMM(3, n_iter=0, random_state=0).fit(X)
    plain.set_params(init_params="", n_iter=5000).fit(X)
    assert n_fast < (len(passes) - n_fast) / 2
    assert fast.score(X) > plain.score(X) - 0.05


def test_a_monitor_of_the_user_sees_one_run_and_ends_it():
    class Brief(ConvergenceMonitor):
        @property
        def converged(self):
            return self.iter == 2

    X = regimes(gap=1.0)[0]
    model = GaussianHMM(3, random_state=0)
    model.monitor_ = Brief(model.tol, model.n_iter, False)
    first, second = model.fit(X).monitor_.history
    assert first < second < model.score(X) < GaussianHMM(3, random_state=0).fit(X).score(X)


def test_verbose_shows_one_bar(capsys):
    model = GaussianHMM(3, verbose=True, random_state=0).fit(regimes()[0])
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1
    assert f"log-likelihood {model.monitor_.history[-1]:.4f}" in shown
    model.monitor_.report(-1.0)
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("n_passes", [0, 1, 7, 25])
@pytest.mark.parametrize("n_rows", [600, 20_000])
def test_an_interrupt_leaves_a_valid_model(monkeypatch, n_passes, n_rows):
    allowed, expect = iter(range(n_passes)), Observations.expect

    def interrupting(self, model):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return expect(self, model)

    monkeypatch.setattr(Observations, "expect", interrupting)
    monkeypatch.setattr("fasthmm._fit.em._MOST_RECORDED_NUMBERS", 0)
    X, model = regimes(n_rows)[0], GaussianHMM(3, random_state=0)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X)
    assert np.isfinite(model.score(X))


def test_labelled_data_is_counted_in_one_pass(passes):
    X, path = regimes()
    labels = np.array([2, 0, 1])[path]
    with warnings.catch_warnings(action="error"):
        model = GaussianHMM(3).fit(X, [200, 400], states=labels)
    assert passes == [600]
    assert model.monitor_.converged
    moves = np.zeros((3, 3))
    np.add.at(moves, (np.delete(labels[:-1], 199), np.delete(labels[1:], 199)), 1)
    np.testing.assert_allclose(model.transmat_, moves / moves.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(model.startprob_, np.bincount(labels[[0, 200]], minlength=3) / 2)
    np.testing.assert_allclose(model.means_[:, 0], [X[labels == k].mean() for k in range(3)])
    np.testing.assert_allclose(model.covars_.ravel(), [X[labels == k].var() for k in range(3)])


def test_labelled_rows_with_gaps_reach_the_maximum_under_a_full_covariance():
    X, path = regimes(n_columns=2)
    X[:, 1] += 2 * X[:, 0]
    X[::2, 1] = np.nan
    model = GaussianHMM(3, "full", tol=1e-10).fit(X, states=path)
    # With one column complete, the maximum is a regression on it (Anderson, 1957).
    rows = X[path == 2]
    line = np.polyfit(*rows[~np.isnan(rows[:, 1])].T, 1)
    assert model.means_[2, 1] == pytest.approx(np.polyval(line, rows[:, 0].mean()), abs=1e-4)


@pytest.mark.parametrize("n_rows", [600, 200_000])
@pytest.mark.parametrize("named", [(0, 1, 2), (0, 2)])
def test_a_few_labels_name_the_states(n_rows, named):
    X, path = regimes(n_rows, gap=5.0)
    names, labels = np.array([2, 0, 1]), np.full(n_rows, -1)
    for state in named:
        labels[np.flatnonzero(path == state)[-2:]] = names[state]
    model = GaussianHMM(3, random_state=0).fit(X, states=labels)
    np.testing.assert_allclose(model.means_[names, 0], [0, 5, 10], atol=0.3)


@pytest.mark.parametrize("start", ["given", "automatic", "labelled"])
def test_weights_equal_repeats(start):
    X, path = regimes()
    parts, weights = np.split(np.arange(600), [100, 250, 400]), [2, 0, 3, 1]
    rows = [part for part, weight in zip(parts, weights, strict=True) for _ in range(weight)]
    fits = []
    for chosen, weight in (parts, weights), (rows, None):
        settings = {"tol": 1e-10, "random_state": 0}
        model = given_in_full(**settings) if start == "given" else GaussianHMM(3, **settings)
        states = path[np.concatenate(chosen)] if start == "labelled" else None
        fits.append(model.fit([X[each] for each in chosen], states=states, sample_weight=weight))
    for name in "startprob_", "transmat_", "means_", "covars_":
        np.testing.assert_allclose(*(getattr(fit, name) for fit in fits), atol=1e-5)


def test_a_weightless_sequence_may_become_impossible():
    model = CategoricalHMM(2, random_state=0)
    model.fit([0, 1, 0, 1, 1, 2, 2], [5, 2], sample_weight=[1, 0])
    assert not model.emissionprob_[:, 2].any()
    assert np.isfinite(model.monitor_.history).all()


@pytest.mark.parametrize("estimator", [GaussianHMM, PoissonHMM, CategoricalHMM])
@pytest.mark.parametrize(
    ("X", "lengths"),
    [
        ([1], None),
        ([1, 2], None),
        ([0] * 50, None),
        ([3] * 50, None),
        ([0, 1, 2, 5] * 5, [1] * 20),
        ([np.nan] * 9, None),
        ([1, np.nan, np.nan, 4, np.nan], [2, 1, 2]),
    ],
)
@short_fit
def test_awkward_data_gives_a_valid_model(estimator, X, lengths):
    model = estimator(4, random_state=0).fit(np.array(X), lengths)
    assert np.isfinite(model.score(np.array(X), lengths))


@pytest.mark.parametrize("kind", ["diag", "full"])
def test_a_column_may_be_missing_throughout(kind):
    X = regimes(gap=4.0)[0]
    wide = np.hstack([np.full_like(X, np.nan), X])
    model = GaussianHMM(3, kind, random_state=0).fit(wide)
    narrow = GaussianHMM(3, random_state=0).fit(X)
    np.testing.assert_allclose(model.means_[:, 1:], narrow.means_, atol=1e-3)


@short_fit
def test_thousands_of_sparse_states_stay_sparse():
    n_states, rng = 2000, np.random.default_rng(0)
    ring = sparse.eye_array(n_states, k=1) + sparse.eye_array(n_states, k=1 - n_states)
    model = GaussianHMM(n_states, init_params="smc", n_iter=4, n_init=2, random_state=0)
    model.transmat_ = sparse.csr_array((sparse.eye_array(n_states) + ring) / 2)
    X = rng.normal(size=400)
    assert np.isfinite(model.fit(X).score(X))
    assert sparse.issparse(model.transmat_)
    assert model.transmat_.nnz <= 2 * n_states


def test_large_data_gets_few_full_passes(passes):
    GaussianHMM(3, random_state=0).fit(regimes(3_000_000, gap=3.0)[0])
    assert passes.count(3_000_000) <= 10
    assert sum(passes) < 15 * 3_000_000


def test_labels_of_rows_that_are_conditioned_on_are_ignored(passes):
    X, path = regimes()
    path[:2] = (path[2] + 1) % 3
    model = HMM(3, Autoregressive(2)).fit(X, states=path)
    assert passes == [600]
    assert model.startprob_[path[2]] == 1
    model.set_params(init_params="").fit(X, states=path)
    assert np.isfinite(model.monitor_.history).all()


def test_params_are_letters_not_names():
    with pytest.raises(ValueError, match="params must be a string of letters"):
        GaussianHMM(2, params=["means"]).fit(regimes()[0])
