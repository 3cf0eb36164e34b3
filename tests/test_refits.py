"""Zeros that a fit estimated bind no later fit and decide nothing; those of the user stay."""

import numpy as np
import pytest
from numpy.random import default_rng
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fasthmm
from fasthmm import HMM, CategoricalHMM, GaussianHMM, PoissonHMM
from fasthmm.emissions import (
    Bernoulli,
    Categorical,
    Gamma,
    Gaussian,
    Independent,
    Multinomial,
    NegativeBinomial,
    Poisson,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Hooked(GaussianHMM):
    def _do_mstep(self, stats):
        super()._do_mstep(stats)


def levels(order, gap=8.0, n_visits=12, seed=0):
    """Visits of 20 rows to the states in `order`, again and again."""
    return default_rng(seed).normal(gap * np.resize(order, n_visits).repeat(20))[:, None]


def reloaded(model, tmp_path):
    model.save(tmp_path / "model")
    return fasthmm.load(tmp_path / "model", classes=[Hooked])


def test_a_rolling_window_does_as_well_as_fresh_fits():
    rng = default_rng(0)
    x = rng.normal(3.0 * ((rng.random(3000) > 0.95).cumsum() % 2))
    model = GaussianHMM(2, random_state=0).fit(x[:500]).set_params(init_params="")
    for first in range(100, 2500, 100):
        window = x[first : first + 500]
        fresh = GaussianHMM(2, random_state=0).fit(window)
        assert model.fit(window).score(window) > fresh.score(window) - 0.1
        assert model.n_parameters() == 7


@pytest.mark.parametrize("gap", [8.0, 60.0], ids=["nearly zero", "zero"])
@pytest.mark.parametrize("kind", [GaussianHMM, Hooked])
def test_moves_that_the_last_fit_never_saw(kind, gap, tmp_path):
    forth, back = levels([0, 1, 2], gap), levels([2, 1, 0], gap)
    model = kind(3, random_state=0).fit(forth).set_params(init_params="")
    assert model.transmat_.min() < 1e-9
    for X in forth, forth, back, forth:
        model = reloaded(model, tmp_path).fit(X)
        assert model.score(X) > GaussianHMM(3, random_state=0).fit(X).score(X) - 0.01
        assert model.n_parameters() == 14


@pytest.mark.parametrize(
    ("family", "second"),
    [
        (Poisson(), [3, 1, 2, 4]),
        (NegativeBinomial(), [3, 1, 20, 4]),
        (Bernoulli(), [1, 0, 1, 1]),
        (Categorical(n_symbols=3), [2, 1, 2, 0]),
    ],
)
@pytest.mark.parametrize("is_part", [False, True])
def test_values_that_the_last_fit_never_saw(family, second, is_part):
    family, second = Independent({0: family}) if is_part else family, np.tile(second, 20)
    model = HMM(1, family).fit(np.zeros(80, int)).set_params(init_params="").fit(second)
    fresh = HMM(1, family).fit(second)
    assert model.score(second) == pytest.approx(fresh.score(second), abs=1e-3)
    assert model.n_parameters() == fresh.n_parameters()


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        (Gamma(zero_mass=True), [[1.0], [2], [4]], [[1.0], [0], [4]]),
        (Bernoulli(), [[1], [1], [1]], [[1], [0], [1]]),
        (Multinomial(), [[3, 0], [3, 0], [3, 0]], [[2, 1], [3, 0], [1, 2]]),
    ],
)
def test_chances_of_zero_or_one(family, first, second):
    model = HMM(1, family).fit(first).set_params(init_params="").fit(second)
    assert model.score(second) == pytest.approx(HMM(1, family).fit(second).score(second), abs=1e-3)


def test_a_new_prior_reaches_what_the_same_data_lacks():
    X = np.array([0, 0, 2, 2])
    model = CategoricalHMM(1).fit(X).set_params(init_params="", emissionprob_prior=2.0).fit(X)
    assert_allclose(model.emissionprob_, [[3 / 7, 1 / 7, 3 / 7]])


def test_moves_that_a_fit_with_covariates_never_saw():
    forth, back = levels([0, 1, 2], 60.0), levels([2, 1, 0], 60.0)
    wind = default_rng(1).normal(size=len(forth))
    fresh = HMM(3, Gaussian(), random_state=0).fit(back, covariates=wind)
    for first in wind, None:
        model = HMM(3, Gaussian(), random_state=0).fit(forth, covariates=first)
        model.set_params(init_params="").fit(back, covariates=wind)
        assert model.score(back, covariates=wind) > fresh.score(back, covariates=wind) - 0.01
        assert model.n_parameters() == fresh.n_parameters()


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_preset_zeros_stay(form, tmp_path):
    model = GaussianHMM(3, init_params="", random_state=0)
    model.transmat_ = form([[0.8, 0.2, 0], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]])
    model.means_ = [[0], [60], [120]]
    for order in [0, 1, 2], [2, 1, 0, 1], [0, 1, 2]:
        model = reloaded(model.fit(levels(order, 60.0)), tmp_path)
        assert model.transmat_[0, 2] == 0
        assert model.transmat_[1, 0] > 0.01 if len(order) == 4 else model.transmat_[1, 0] == 0
        assert model.n_parameters() == 13


def test_a_zero_that_is_edited_in_stays_while_the_others_open():
    model = GaussianHMM(3, random_state=0).fit(levels([0, 1, 2], 60.0)).set_params(init_params="")
    model.transmat_[2] = [0, 0.1, 0.9]
    for _ in range(2):
        model.fit(levels([1, 0, 2], 60.0))
        assert model.transmat_[2, 0] == 0 < model.transmat_[1, 0]
        assert model.n_parameters() == 13


def test_all_zeros_of_a_new_table_stay():
    model = GaussianHMM(3, random_state=0).fit(levels([0, 1, 2], 60.0)).set_params(init_params="")
    model.transmat_ = ring = np.array([[0.9, 0.1, 0], [0, 0.9, 0.1], [0.1, 0, 0.9]])
    model.fit(levels([2, 1, 0], 60.0))
    assert not model.transmat_[ring == 0].any()
    assert model.n_parameters() == 11


def test_a_refit_that_holds_a_parameter_neither_moves_it_nor_forgets_its_zeros():
    X = levels([2, 1, 0], 60.0)
    model = GaussianHMM(3, random_state=0).fit(levels([0, 1, 2], 60.0))
    before = model.transmat_.copy()
    model.set_params(init_params="", params="smc").fit(levels([1, 2, 0], 60.0))
    assert_array_equal(model.transmat_, before)
    model.set_params(params="stmc").fit(X)
    assert model.score(X) > GaussianHMM(3, random_state=0).fit(X).score(X) - 0.01
    assert model.n_parameters() == 14


@pytest.mark.parametrize("has_covariates", [False, True])
def test_short_fits_equal_one_longer_fit(has_covariates, tmp_path):
    X = default_rng(0).poisson(np.resize([0, 9, 40], 12).repeat(20))
    more = {"covariates": default_rng(1).normal(size=240)} if has_covariates else {}

    def start(n_iter):
        model = HMM(3, Poisson([[1], [5], [30]]), init_params="", n_iter=n_iter, tol=0)
        model.startprob_, model.transmat_ = np.full(3, 1 / 3), np.full((3, 3), 1 / 3)
        return model

    whole, stepwise = start(12).fit(X, **more), start(3)
    for _ in range(4):
        stepwise = reloaded(stepwise.fit(X, **more), tmp_path)
    assert whole.startprob_.min() < 1e-30
    for name in "startprob_", "transmat_":
        assert_array_equal(getattr(stepwise, name), getattr(whole, name))
    assert stepwise.n_parameters() == whole.n_parameters()


def test_the_zeros_of_a_fit_by_hmmlearn():
    theirs = pytest.importorskip("hmmlearn.hmm").CategoricalHMM(1).fit([[0], [2], [2]])
    model = fasthmm.from_hmmlearn(theirs)
    assert model.n_parameters() == 2
    assert_allclose(model.set_params(init_params="").fit([0, 1, 2]).emissionprob_, 1 / 3)


def test_the_count_follows_a_change_of_size():
    model = PoissonHMM(3, random_state=0).fit(np.arange(60) // 20 * 9).set_params(n_components=1)
    model.startprob_, model.transmat_, model.lambdas_ = [1], [[1]], [[2]]
    assert model.n_parameters() == 1


@pytest.mark.parametrize("gap", [4.0, 8.0, 60.0])
@pytest.mark.parametrize("kind", ["plain", "stationary", "covariates"])
def test_shares_of_sequences_that_never_switch(kind, gap, tmp_path):
    X = [levels([state], gap, 10, seed) for seed, state in enumerate([0, 1, 1, 1])]
    more = {"covariates": default_rng(9).normal(size=800)} if kind == "covariates" else {}
    model = HMM(2, Gaussian(), stationary=kind == "stationary", random_state=0).fit(X, **more)
    model = reloaded(model, tmp_path)
    shares = model.get_stationary_distribution(*[[0.0]] * len(more))
    assert_allclose(shares, model.startprob_ if kind == "stationary" else [0.25, 0.75], atol=0.01)
    lines = model.summary().split("States\n")[1].splitlines()[1:3]
    assert_allclose([float(line.split()[-1]) for line in lines], shares, atol=1e-3)


def test_tiny_chances_of_the_user_decide_the_shares():
    X, tiny = [levels([0]), levels([1])], [[1, 1e-47], [3e-47, 1]]
    model = GaussianHMM(2, random_state=0).fit(X)
    model.transmat_ = tiny
    assert_allclose(model.get_stationary_distribution(), [0.75, 0.25])
    model.set_params(init_params="", params="smc").fit(X).fit(X[::-1])
    assert_array_equal(model.transmat_, tiny)
    assert_allclose(model.get_stationary_distribution(), [0.75, 0.25])


def test_small_weights_make_no_move_unseen():
    X = [levels([0, 1, 1, 1]), levels([0, 1, 1, 1], seed=1)]
    model = GaussianHMM(2, tol=1e-12, random_state=0).fit(X, sample_weight=[1e-6, 1e-6])
    shares = model.get_stationary_distribution()
    assert_allclose(shares @ model.transmat_, shares)
