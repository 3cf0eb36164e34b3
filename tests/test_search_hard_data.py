"""Data on which a search goes wrong if it trusts its sample, its first optimum or tied values."""

import numpy as np
import pandas as pd
import pytest
from numpy.random import default_rng
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import fasthmm
from bench.search_tasks import chromatin
from bench.trial_data import draw
from bench.trials import judge
from fasthmm import GMMHMM, HMM, CategoricalHMM, GaussianHMM
from fasthmm._fit.search.assigned import assigned_statistics
from fasthmm._fit.search.features import covariances_by_group, whitening
from fasthmm._fit.search.misfit import Residuals
from fasthmm._fit.search.partitions import _clustered, _nearest
from fasthmm._model.observations import Observations
from fasthmm.emissions import (
    Autoregressive,
    Gamma,
    Gaussian,
    GaussianMixture,
    Independent,
    LogNormal,
    Poisson,
    StudentT,
    VonMises,
)
from tests.families import CASES
from tests.test_search import DATA, needs_data


def sticky_path(rng, n_states, stay, n_rows):
    jumps = (rng.random(n_rows) > stay) * rng.integers(1, n_states, n_rows)
    return jumps.cumsum() % n_states


def recalls(states, found):
    """The share of each true state's rows that was found."""
    return np.bincount(states, fasthmm.match_states(states, found) == states) / np.bincount(states)


def accuracy(states, model, X):
    return np.mean(fasthmm.match_states(states, model.fit(X).predict(X)) == states)


@pytest.mark.parametrize("shape", [(1, 1, 1), (37, 3, 5), (200, 9, 2)])
def test_k_means_against_tables_of_distances(shape):
    (n_points, width, n_centres), rng = shape, default_rng(0)
    points, uniforms = rng.normal(size=(n_points, width)), rng.random(n_centres)

    def distances(centres):
        return np.square(points[:, None] - centres).sum(axis=2)

    centres = points[[int(uniforms[0] * n_points)]]
    for uniform in uniforms[1:]:
        shares = distances(centres).min(axis=1).cumsum()
        centres = np.vstack([centres, points[shares.searchsorted(uniform * shares[-1])]])
    for _ in range(3):
        labels = distances(centres).argmin(axis=1)
        centres = np.array([points[labels == k].mean(axis=0) for k in range(n_centres)])
    labels = _clustered(points, found := np.empty_like(centres), uniforms, 3)
    assert_allclose(found, centres)
    assert_array_equal(labels, distances(centres).argmin(axis=1))
    assert_array_equal(_nearest(points, centres), labels)


@pytest.mark.parametrize("is_path", [False, True])
def test_statistics_under_given_responsibilities(is_path):
    rng = default_rng(0)
    X, path, weights = rng.poisson(3, (101, 1)), rng.integers(-1, 3, 101), rng.random(2)
    table = np.eye(4, 3)[path] if is_path else rng.dirichlet([1, 1, 9], 101)
    family = Poisson(np.ones((3, 1)))
    sample = Observations(family.read(X, [60, 41], None), weights=weights)
    sums = assigned_statistics(family, sample, path if is_path else table, 3, starting=True)
    shares = (table + (table.sum(axis=0) < 20) * 0.5 / 101) * weights.repeat([60, 41])[:, None]
    assert_allclose(sums["features"][..., 0], shares.T @ np.c_[X, np.ones(101)])


# What a sample leaves out.


@needs_data
def test_real_copy_ratios_in_every_seed():
    table = pd.read_csv(DATA / "copy_ratios.csv")
    x, lengths = table["log2"], table.groupby("chromosome", sort=False).size().to_numpy()
    scores = [GaussianHMM(2, random_state=s).fit(x, lengths).score(x, lengths) for s in range(20)]
    assert min(scores) > 170


def with_an_episode(rng):
    states = rng.integers(3, size=10_000).repeat(20)
    states[100_000:102_000] = 3
    return states


@pytest.mark.parametrize("seed", range(3))
def test_one_episode_in_long_data(seed):
    rng, means = default_rng(0), np.array([0, 3, 6, 15])
    x = rng.normal(means[with_an_episode(rng)])
    assert_allclose(GaussianHMM(4, random_state=seed).fit(x).means_.ravel(), means, atol=0.1)


def test_one_episode_in_counts():
    rng, rates = default_rng(0), np.array([1, 8, 25, 70])
    x = rng.poisson(rates[with_an_episode(rng)])
    assert_allclose(HMM(4, Poisson(), random_state=0).fit(x).emission_.mean()[:, 0], rates, 0.02)


def test_one_episode_in_a_bag():
    bag, rng, means = pytest.importorskip("dask.bag"), default_rng(0), np.array([0, 3, 6, 15])
    sequences = np.split(rng.normal(means[with_an_episode(rng)])[:, None], 8)
    model = GaussianHMM(4, random_state=0).fit(bag.from_sequence(sequences, npartitions=3))
    assert_allclose(model.means_.ravel(), means, atol=0.1)


def test_a_state_with_90_of_300_000_rows():
    rng = default_rng(0)
    states = rng.integers(3, size=15_000).repeat(20)
    states[rng.integers(299_000, size=(9, 1)) + np.arange(10)] = 3
    x = rng.normal(np.array([0, 3, 6, 12])[states])
    assert recalls(states, GaussianHMM(4, random_state=0).fit(x).predict(x)).min() > 0.98


# Optima that most starts miss.


@pytest.mark.filterwarnings("ignore::pytest.PytestUnknownMarkWarning")
def test_absolute_returns_of_stata():
    x = pytest.importorskip(
        "statsmodels.tsa.regime_switching.tests.test_markov_regression"
    ).areturns
    fits = [HMM(2, Autoregressive(), stationary=True, random_state=s) for s in range(20)]
    assert sum(model.fit(x).score(x) > -745.81 for model in fits) >= 19


def test_two_cycles():
    X = [np.array(list("pqr" * 25)), np.array(list("uv" * 25))]
    scores = [CategoricalHMM(3, random_state=seed).fit(X).score(X) for seed in range(10)]
    assert min(scores) > 75 * np.log(1 / 3) + 2 * np.log(0.5) - 0.1


@pytest.mark.parametrize("seed", range(3))
def test_a_code_takes_a_component_of_each_mixture_and_no_state(seed):
    rng = default_rng(seed)
    states = rng.integers(2, size=100).repeat(15)
    x = np.where(rng.random(1500) < 0.01, 9999, rng.normal(10 * states))
    assert accuracy(states, GMMHMM(2, n_mix=2, random_state=seed), x) > 0.99


def test_autoregressions_with_far_levels():
    rng, levels, slopes = default_rng(0), [1000, 1100, 5000], [0.9, 0.5, -0.3]
    states = rng.integers(3, size=60).repeat(50)
    x = np.full(3000, float(levels[states[0]]))
    for t, k in enumerate(states[1:], 1):
        x[t] = levels[k] + slopes[k] * (x[t - 1] - levels[k]) + rng.normal()
    assert accuracy(states, HMM(3, Autoregressive(), random_state=0), x) > 0.99


# Tied values.


@pytest.mark.parametrize("family", [Gaussian(), StudentT(), Gamma(), LogNormal(), VonMises()])
def test_a_machine_that_is_on_or_off(family):
    states = default_rng(0).integers(2, size=2000).repeat(2)
    x = 0.5 + states * default_rng(1).normal(1.5, 0.3, 4000)
    assert accuracy(states, HMM(2, family, random_state=0), x) > 0.99


@pytest.mark.parametrize("seed", range(5))
def test_rounded_levels(seed):
    rng = default_rng(seed)
    states, model = sticky_path(rng, 3, 0.7, 5000), GaussianHMM(3, random_state=0)
    x = rng.normal(3 * states, 0.2).round()
    assert accuracy(states, model, x) > 0.995
    # The floor that guided the search is gone.
    assert_allclose(model.covars_.ravel(), [x[states == k].var() for k in range(3)], 0.01)


@pytest.mark.parametrize(
    "family",
    [Gaussian(covariance_type="full"), GaussianMixture(n_mix=2), StudentT(), VonMises()],
)
def test_coarse_rounding_gives_no_state_to_a_grid_point(family):
    rng = default_rng(0)
    states = sticky_path(rng, 2, 0.97, 1500)
    X = rng.normal(states[:, None] - 0.3, 0.5, (1500, 2)).round()
    assert accuracy(states, HMM(2, family, random_state=0), X) > 0.97


def no_trade():
    rng = default_rng(0)
    states = sticky_path(rng, 2, 0.98, 3000)
    return states, rng.normal(0, 1 + 2 * states) * (rng.random(3000) > 0.3)


def test_returns_with_days_of_no_trade():
    states, x = no_trade()
    assert accuracy(states, GaussianHMM(2, random_state=0), x) > 0.85


def test_a_bag_with_ties_gives_the_local_fit():
    bag, x = pytest.importorskip("dask.bag"), no_trade()[1]
    sequences = np.split(x[:, None], 6)
    local = GaussianHMM(2, random_state=0).fit(sequences)
    spread = GaussianHMM(2, random_state=0).fit(bag.from_sequence(sequences, npartitions=3))
    assert_allclose(spread.covars_, local.covars_, 1e-10)
    assert spread.covars_.min() > 0.3


@pytest.mark.parametrize("kind", ["diag", "full"])
def test_a_flag_that_says_nothing(kind):
    rng = default_rng(0)
    states = rng.integers(3, size=250).repeat(20)
    X = np.c_[rng.normal(3.0 * states), rng.random(5000) < 0.3]
    assert accuracy(states, GaussianHMM(3, kind, random_state=0), X) > 0.99


def test_a_flag_that_says_everything():
    rng = default_rng(0)
    states = sticky_path(rng, 2, 0.8, 1000)
    X = np.c_[rng.normal(0.5 * states), states]
    assert accuracy(states, GaussianHMM(2, random_state=0), X) == 1


def test_a_sensor_that_saturates():
    rng = default_rng(0)
    states = sticky_path(rng, 3, 0.95, 2000)
    x = np.minimum(rng.normal(3.0 * states), 6.5)
    assert accuracy(states, GaussianHMM(3, random_state=0), x) > 0.98


def test_two_rare_states_with_brief_visits_are_told_apart():
    task = chromatin()
    assert task.ours(13).fit(task.X).score(task.X) > task.target


@pytest.mark.parametrize("seed", range(4))
def test_zeros_at_random_leave_hamiltons_model_its_dynamics(seed):
    rng = default_rng(seed)
    states = (rng.integers(1, 3, 200).cumsum() % 3).repeat(1 + rng.poisson(14, 200))[:1500]
    x = 4 * states + lfilter([1], [1, -0.5], rng.normal(size=1500))
    x[rng.random(1500) < 0.05] = 0
    model = HMM(3, Autoregressive(1, form="mean"), random_state=0).fit(x)
    assert (model.predict(x) == states).mean() > 0.9
    assert_allclose(model.emission_.coefficients, 0.5, atol=0.2)


def test_angles_tied_up_to_rounding():
    """Gaps in a track were filled by straight lines, which turn by 0 up to rounding."""
    rng, n_rows = default_rng(1), 3000
    states, times = sticky_path(rng, 3, 0.95, n_rows), np.arange(n_rows)
    turns = rng.vonmises(np.array([np.pi, 0, 0])[states], np.array([0.5, 1, 5])[states])
    steps = rng.gamma(3, np.array([10, 60, 300])[states])
    places, seen = 5e5 + (steps * np.exp(1j * turns.cumsum())).cumsum(), rng.random(n_rows) > 0.3
    seen[[0, -1]] = True
    legs = np.diff(np.interp(times, times[seen], places[seen]))
    X = np.c_[abs(legs)[1:], np.angle(legs[1:] / legs[:-1])]
    model = HMM(4, Independent({0: Gamma(), 1: VonMises()}), random_state=0).fit(X)
    assert model.emission_[1].concentrations.max() < 1e4


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(2343, id="zeros at random on a coarse grid"),
        pytest.param(2342, id="saturation on a coarse grid"),
        pytest.param(3283, id="a state between two grid points"),
        pytest.param(3400, id="a state of one value among overlapping ones"),
        pytest.param(2874, id="a state of one value and a lone code"),
        pytest.param(3318, id="a rare state with many parameters"),
        pytest.param(3621, id="a state of one value next to a rare state"),
        pytest.param(5008, id="a state of one value at the edge of the data"),
        pytest.param(5373, id="a state of one value but for its last digits"),
        pytest.param(4224, id="a code that could stretch a component"),
        pytest.param(5791, id="a lone code under heavy tails"),
        pytest.param(4143, id="an episode at a far level of an autoregression"),
        pytest.param(2589, id="an autoregression that saturates at a far level"),
        pytest.param(6253, id="a state of one value beside a trend"),
        pytest.param(12083, id="heavy tails that begin under a grid's floor"),
        pytest.param(15622, id="rows of zeros with gaps"),
        pytest.param(11371, id="zeros at random within a state"),
        pytest.param(11204, id="a rare autoregression with few rows to spare"),
        pytest.param(10421, id="an episode that overlaps a common state"),
        pytest.param(11920, id="a component that lies beyond saturation"),
    ],
)
def test_awkward_data_matches_em_from_the_truth(seed):
    record = judge(draw(seed), with_peer=False)
    assert record.matches, str(record)


# Spare states.


@pytest.mark.parametrize("family", [Gaussian(), Poisson()])
@pytest.mark.parametrize("seed", range(2))
def test_only_a_needless_state_is_reported(family, seed, recwarn):
    rng = default_rng(seed)
    states = sticky_path(rng, 3, 0.9, 800)
    x = rng.poisson(2 + 8 * states**2) if isinstance(family, Poisson) else rng.normal(3 * states)
    HMM(3, family, random_state=seed).fit(x)
    assert not recwarn
    with pytest.warns(fasthmm.base.SpareStateWarning):
        HMM(4, family, random_state=seed).fit(x)


def test_covariances_by_group_and_their_whitening():
    rng = default_rng(0)
    table, groups = rng.normal(5, 1, (90, 3)), rng.integers(2, size=90)
    table[groups == 1, 2] = 2 * table[groups == 1, 0]
    counts, found = covariances_by_group(table, groups, 3)
    assert_array_equal(counts, np.bincount(groups, minlength=3))
    for group in range(2):
        assert_allclose(found[group], np.cov(table[groups == group].T, ddof=0))
    white, ranks = whitening(found)
    assert_allclose(ranks, [3, 2, 0], atol=1e-3)
    assert_allclose(white[0].T @ found[0] @ white[0], np.eye(3), atol=1e-4)


def test_residuals_against_tables_of_posteriors():
    case = CASES["gamma-zeros"]
    X, model = case.draw(700, gaps=True)[0], case.model()
    sample = model._observe(model._model(), X, [300, 400])
    gamma, densities = model.predict_proba(X, [300, 400]), case.log_density(case.family, X)
    usual = (gamma * densities).sum(axis=0) / gamma.sum(axis=0)
    by_row, states = Residuals(model._model(), sample).of(sample)
    assert_allclose(by_row, (gamma * (densities - usual)).sum(axis=1), atol=1e-10)
    assert_array_equal(states, gamma.argmax(axis=1))
