"""What the default fit finds, and the choice of the number of states."""

from pathlib import Path

import numpy as np
import pytest

import fasthmm
from bench import search_tasks
from fasthmm import GMMHMM, CategoricalHMM, GaussianHMM, select_n_components
from fasthmm._fit.search import partitions, starts
from fasthmm._fit.search.starts import Starts
from tests.test_fit import regimes

DATA = Path(__file__).parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="../shared/data is absent")


@needs_data
@pytest.mark.parametrize("name", search_tasks.REAL)
def test_real_data_reaches_the_best_known_fit(name):
    task = search_tasks.real(name)
    for seed in range(3):
        assert task.ours(seed).fit(task.X).score(task.X) > task.target - 0.5


@pytest.mark.parametrize("family", search_tasks.FAMILIES)
def test_simulated_data_reaches_the_true_likelihood(family):
    task = search_tasks.simulated(family, 3, "sticky", seed=0, n_rows=900)
    assert task.ours(0).fit(task.X).score(task.X) > task.target - 0.5


def test_moves_mend_what_every_start_gets_wrong(monkeypatch):
    rng = np.random.default_rng(0)
    means = np.array([0, 4, 8, 30, 34.0])
    X = means[rng.choice(5, 300, p=[0.05, 0.05, 0.05, 0.45, 0.4]).repeat(10)]
    X += rng.normal(size=len(X))
    poor = np.searchsorted([20, 30, 32, 34], X)
    monkeypatch.setattr(Starts, "_guesses", lambda self: iter([poor] * 99))
    single = GaussianHMM(5, n_init=1, random_state=0).fit(X)
    searched = GaussianHMM(5, n_init=2, random_state=0).fit(X)
    assert single.score(X) < searched.score(X) - 100
    np.testing.assert_allclose(searched.means_[:, 0], means, atol=0.3)


def test_a_seed_fixes_every_bit_on_any_number_of_threads():
    X = regimes(40_000, n_columns=3)[0]
    one, two = (GaussianHMM(3, "full", random_state=5, n_jobs=n).fit(X) for n in (1, 2))
    for name in "startprob_", "transmat_", "means_", "covars_":
        np.testing.assert_array_equal(getattr(one, name), getattr(two, name))


def test_seeds_agree_on_the_order_of_states():
    X = regimes()[0]
    fits = [GaussianHMM(3, random_state=seed).fit(X) for seed in range(4)]
    assert (np.diff(fits[0].means_[:, 0]) > 0).all()
    for fit in fits[1:]:
        np.testing.assert_allclose(fit.transmat_, fits[0].transmat_, atol=1e-3)


@pytest.mark.parametrize("kind", ["diag", "full", "tied"])
def test_units_do_not_matter(kind):
    X, scale = regimes(gap=0.8, n_columns=2)[0], np.array([1e-6, 1e6])
    plain, scaled = (GaussianHMM(3, kind, random_state=0).fit(x) for x in (X, (X + 7) * scale))
    assert plain.monitor_.iter == scaled.monitor_.iter
    np.testing.assert_allclose(scaled.means_ / scale - 7, plain.means_, atol=1e-6)


def test_preset_means_keep_their_order():
    model = GaussianHMM(3, init_params="stc", random_state=0)
    model.means_ = [[4.5], [0.5], [2.5]]
    np.testing.assert_allclose(model.fit(regimes()[0]).means_[:, 0], [4, 0, 2], atol=0.3)


@pytest.mark.parametrize(("n_sequences", "stay"), [(20, 10), (1, 100), (1, 30_000)])
def test_a_left_to_right_preset_keeps_its_zeros_and_its_order(n_sequences, stay):
    means, rng = np.array([3.0, -1.0, 5.0, 1.0]), np.random.default_rng(0)
    X = means.repeat(stay)[:, None] + rng.normal(size=(n_sequences, 4 * stay, 1))
    model = GaussianHMM(4, init_params="mc", random_state=0)
    model.startprob_, model.transmat_ = np.eye(4)[0], (np.eye(4) + np.eye(4, k=1)) / 2
    model.transmat_[3, 3] = 1
    zeros = model.transmat_ == 0
    np.testing.assert_allclose(model.fit(X).means_[:, 0], means, atol=0.3)
    assert not model.transmat_[zeros].any()
    assert not model.startprob_[1:].any()


@pytest.mark.parametrize("settings", [{}, {"n_init": 1}, {"n_iter": 0}])
def test_symbols_outside_the_sample_stay_possible(settings):
    X = regimes(300_000, gap=0.0)[1]
    X[np.arange(20) * 14_001] = 3 + np.arange(20)
    assert np.isfinite(CategoricalHMM(3, random_state=0, **settings).fit(X).score(X))


def test_an_impossible_row_is_named_as_the_user_knows_it():
    X = np.arange(60_000) % 2
    X[1000:] = 2
    model = CategoricalHMM(2, init_params="st", random_state=0)
    model.emissionprob_ = [[0.9, 0.1, 0], [0.2, 0.8, 0]]
    with pytest.raises(ValueError, match="row 1000 of the data"):
        model.fit(X)


@needs_data
@pytest.mark.parametrize("n_states", [2, 3, 4])
def test_no_state_collapses_onto_tied_durations(n_states):
    X = np.loadtxt(DATA / "geyser.csv", delimiter=",", skiprows=1)[:, 1]
    for seed in range(15):
        assert GaussianHMM(n_states, random_state=seed).fit(X).covars_.min() > 1e-4


def test_scattered_ties_win_only_under_an_explicit_floor():
    rng = np.random.default_rng(0)
    X = regimes(gap=3.0)[0][:, 0]
    X[rng.random(600) < 0.15] = 3.0
    assert GaussianHMM(3, random_state=0).fit(X).covars_.min() > 0.01
    assert GaussianHMM(3, min_covar=1e-8, random_state=0).fit(X).covars_.min() == 1e-8


def test_a_sensor_at_rest_gets_a_state():
    X, path = regimes(gap=3.0)
    X[path == 1] = 3.0
    assert (GaussianHMM(3, random_state=0).fit(X).predict(X) == path)[path == 1].all()
    assert GaussianHMM(3, random_state=0).fit(X).covars_.min() < 1e-6


@pytest.mark.parametrize("criterion", ["bic", "aic", "heldout"])
@pytest.mark.parametrize("lengths", [None, [100] * 6])
def test_selection_returns_the_best_row(criterion, lengths):
    X, blank = regimes(gap=4.0)[0], GaussianHMM(random_state=0)
    result = select_n_components(blank, X, lengths, candidates=[3, 1, 2], criterion=criterion)
    assert result.model.n_components == 3
    assert result.criterion == criterion
    assert not hasattr(blank, "means_")
    table = result.table
    assert ("heldout" in table) == (criterion == "heldout")
    assert table["n_components"].tolist() == [1, 2, 3]
    assert table["n_parameters"].tolist() == [2, 7, 14]
    assert table["log_likelihood"][2] == result.model.score(X, lengths)
    expected = table["n_parameters"] * np.log(600) - 2 * table["log_likelihood"]
    np.testing.assert_allclose(table["bic"], expected)


@pytest.mark.parametrize("criterion", ["bic", "heldout"])
def test_selection_refuses_needless_states(criterion):
    X, model = regimes(gap=4.0)[0], GaussianHMM(random_state=0)
    result = select_n_components(model, X, candidates=[3, 7], criterion=criterion)
    assert result.model.n_components == 3


def test_heldout_is_the_score_of_unseen_sequences():
    parts = np.split(regimes()[0], 4)
    table = select_n_components(
        GaussianHMM(), parts, candidates=[1], criterion="heldout", n_folds=2
    ).table
    expected = sum(GaussianHMM().fit(parts[i::2]).score(parts[1 - i :: 2]) for i in (0, 1))
    assert table["heldout"][0] == pytest.approx(expected)


@pytest.mark.parametrize("estimator", [CategoricalHMM, fasthmm.VariationalCategoricalHMM])
def test_heldout_copes_with_a_symbol_that_one_fold_has(estimator):
    X = regimes()[1]
    X[-1] = 3
    result = select_n_components(
        estimator(random_state=0), X, candidates=[1, 3], criterion="heldout"
    )
    assert np.isfinite(result.table["heldout"]).all()
    assert result.model.n_components == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"candidates": []}, "empty"),
        ({"candidates": 3}, "candidates must be"),
        ({"candidates": [2, 0]}, r"candidates\[1\]"),
        ({"candidates": [2], "criterion": "best"}, "criterion"),
        ({"candidates": [1], "criterion": "heldout", "n_folds": 400}, "too few"),
    ],
)
def test_selection_refuses_bad_arguments(settings, message):
    with pytest.raises(ValueError, match=message):
        select_n_components(GaussianHMM(), regimes()[0], **settings)


def test_exact_levels_each_get_a_state():
    X = np.random.default_rng(0).choice([0.0, 5.0, 7.0], 300)
    np.testing.assert_allclose(GaussianHMM(3, random_state=0).fit(X).means_[:, 0], [0, 5, 7])


@pytest.mark.parametrize(("value", "n_rows"), [(-9999, 1), (-9999, 30), (1e9, 3), (60, 10)])
def test_a_remote_value_gets_a_state_and_spoils_no_other(value, n_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(4.0 * rng.integers(2, size=100).repeat(15))
    X[rng.choice(len(X), n_rows, replace=False)] = value
    for seed in range(3):
        means = GaussianHMM(3, random_state=seed).fit(X).means_.ravel()
        np.testing.assert_allclose(means, sorted([0, 4, value]), atol=0.2)


@pytest.mark.parametrize("seed", [1, 5, 10, 11])
def test_spreads_that_lie_orders_apart_each_get_a_state(seed):
    rng, sds = np.random.default_rng(seed), np.array([1e-4, 1e-2, 1, 100])
    X = rng.normal(0, sds[rng.integers(4, size=150).repeat(10)])
    found = GaussianHMM(4, random_state=seed).fit(X).covars_.ravel() ** 0.5
    np.testing.assert_allclose(np.sort(found), sds, rtol=0.2)


@pytest.mark.parametrize(("value", "n_mix"), [(60, 2), (9999, 3)])
def test_a_remote_value_gets_a_mixture_component(value, n_mix):
    rng = np.random.default_rng(0)
    path = rng.integers(2, size=100).repeat(15)
    X = rng.normal(4.0 * path)
    X[rng.choice(len(X), 5, replace=False)] = value
    for seed in range(3):
        found = fasthmm.GMMHMM(2, n_mix=n_mix, random_state=seed).fit(X).predict(X)
        assert max(np.mean(found == path), np.mean(found != path)) > 0.98


def test_a_wasted_component_takes_half_of_another(monkeypatch):
    rng = np.random.default_rng(0)
    means = np.array([[0, 6, 12], [40, 46, 52.0]])
    path, components = np.arange(1200) // 50 % 2, rng.integers(3, size=1200)
    X = rng.normal(means[path, components])[:, None]
    poor = np.where(path, 3 + components, np.where(components, 2, X[:, 0] > 0))
    monkeypatch.setattr(Starts, "_guesses", lambda self: iter([path] * 99))
    monkeypatch.setattr(partitions, "subdivided", lambda *_: poor)
    monkeypatch.setattr(starts, "_SHARE_CLUSTERED", 1)
    single, searched = (GMMHMM(2, n_mix=3, n_init=n, random_state=0).fit(X) for n in (1, 2))
    assert single.score(X) < searched.score(X) - 100
    np.testing.assert_allclose(np.sort(searched.means_[..., 0]), means, atol=0.3)
