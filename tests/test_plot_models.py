"""Panels, and the pictures of a model's distributions, checked by what they draw."""

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats
from statsmodels.tsa.stattools import acf

from fasthmm import HMM, GaussianHMM, plot
from fasthmm.emissions import Autoregressive, Categorical, Gamma, Gaussian, Independent, Poisson
from fasthmm.transitions import Constant, ContinuousTime, SemiMarkov
from tests.test_plot import AWKWARD, texts

RNG = np.random.default_rng(0)
PATH = np.repeat(np.arange(100) % 2, RNG.integers(1, 8, 100))
X = RNG.normal(size=len(PATH)) + 6 * PATH
COVARIATES = pd.DataFrame(
    {
        AWKWARD[1]: RNG.normal(size=len(X)),
        "site": RNG.choice(["north", "$outh"], len(X), p=[0.7, 0.3]),
        "time": pd.date_range("2024-01-01", periods=len(X)),
    }
)
RATES = np.array([[-0.5, 0.5], [0.0, 0.0]])


@pytest.fixture(autouse=True)
def drawn_and_closed():
    matplotlib.use("Agg")
    yield
    figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
    pyplot.close("all")
    for figure in figures:
        figure.draw_without_rendering()  # Raises on what it takes for mathematics.


def preset(transitions=None):
    model = HMM(2, Gaussian([[0], [6]], [[1], [1]]), transitions=transitions)
    model.startprob_ = [0.5, 0.5]
    if transitions is None:
        model.transmat_ = [[0.8, 0.2], [0.5, 0.5]]
    return model


def test_columns_have_panels_and_sequences_are_marked():
    frame = pd.DataFrame(np.arange(8.0).reshape(4, 2), columns=AWKWARD)
    panels = plot.states(frame, [0, 1, 1, 0], [3, 1]).figure.axes
    assert [ax.get_ylabel() for ax in panels] == AWKWARD
    assert_array_equal(panels[1].lines[0].get_ydata(), [1, 3, 5, np.nan, 7])
    assert [ax.collections[-1].get_segments()[0][0, 0] for ax in panels] == [2.5, 2.5]


def test_densities_are_weighted_by_the_states_shares():
    model = preset()
    ax = plot.densities(model, pd.Series(X, name=AWKWARD[1]), labels=AWKWARD)
    for state, share in enumerate(model.predict_proba(X).mean(axis=0)):
        x, y = ax.lines[state].get_data()
        assert_allclose(y, share * stats.norm.pdf(x, 6 * state), atol=1e-4)
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(1)
    assert (ax.get_xlabel(), texts(ax.get_legend().texts)) == (AWKWARD[1], [*AWKWARD, "total"])


def test_densities_of_counts_symbols_and_a_mass_at_zero():
    frame = pd.DataFrame(
        {"n": [0, 1, 1, 4], "size": [0, 1, 2, np.nan], "word": [*AWKWARD, AWKWARD[0], AWKWARD[0]]}
    )
    family = Independent({"word": Categorical(), "size": Gamma(zero_mass=True), "n": Poisson()})
    model = HMM(1, family).fit(frame)
    panels = {ax.get_xlabel(): ax for ax in plot.densities(model, frame).figure.axes}
    assert panels.keys() == {"n", "word", "size (without 33.3% zeros)"}
    assert_allclose(panels["n"].lines[0].get_data(), [range(5), stats.poisson.pmf(range(5), 1.5)])
    word = panels["word"]
    shown = dict(zip(texts(word.get_xticklabels()), word.lines[0].get_ydata(), strict=True))
    assert shown == pytest.approx({AWKWARD[0]: 0.75, AWKWARD[1]: 0.25})
    assert plot.densities(model, frame, column="n").get_xlabel() == "n"


def test_dwell_times_of_each_kind_of_chain():
    ax = plot.dwell_times(preset(), [1, 0, 0, 1, 0, 0, 0, 0, 1, 0, 1], [7, 4], labels=AWKWARD)
    x, y = ax.lines[0].get_data()
    assert_allclose(y, stats.geom.pmf(x, 0.2))
    assert_array_equal(ax.patches[0].get_data().values[:3], [0.5, 0.5, 0])

    stays = SemiMarkov(Poisson([[3], [5]]), transmat=[[0, 1], [1, 0]])
    x, y = plot.dwell_times(preset(stays)).lines[0].get_data()
    assert_allclose(y, stats.poisson.pmf(x - 1, 3))

    first, second = plot.dwell_times(preset(ContinuousTime(rates=RATES))).figure.axes
    x, y = first.lines[0].get_data()
    assert_allclose(y, stats.expon.pdf(x, scale=2))
    assert texts(second.texts) == ["never left"]


def test_transitions_in_continuous_time():
    model = preset(ContinuousTime(rates=RATES))
    model.state_names_ = AWKWARD
    ax = plot.transitions(model, dt=3)
    assert_allclose(ax.images[0].get_array(), linalg.expm(3 * RATES), atol=1e-14)
    assert texts(ax.get_xticklabels()) == AWKWARD


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
def test_probabilities_along_a_covariate(library):
    table, wind = library(COVARIATES.iloc[:, :2]), COVARIATES.iloc[:, 0]
    model = HMM(2, Gaussian(), random_state=0, n_init=1).fit(X, covariates=table)
    errors = model.uncertainty(X, covariates=table)
    ax = plot.along_covariate(model, table, AWKWARD[1], uncertainty=errors)
    x, y = ax.lines[1].get_data()
    assert (x[0], x[-1], ax.get_xlabel()) == (wind.min(), wind.max(), AWKWARD[1])
    assert model.transitions_.terms[1] == "site[north]"
    assert_allclose(y, special.expit(model.transition_coefs_[0, 1] @ [x**0, x, x**0]))
    ends = errors.of(lambda m: special.expit(m.transition_coefs_[0, 1] @ [1, x[0], 1]))
    band = ax.collections[1].get_paths()[0].vertices
    assert_allclose(np.unique(band[band[:, 0] == x[0], 1]), [ends.lower, ends.upper], rtol=1e-4)

    ax = plot.along_covariate(model, table, "site", kind="stationary", uncertainty=errors)
    for site, share in zip(texts(ax.get_xticklabels()), ax.lines[0].get_ydata(), strict=True):
        expected = model.get_stationary_distribution({AWKWARD[1]: wind.mean(), "site": site})
        assert share == pytest.approx(expected[0])

    model.transition_coefs_ = 2 * model.transition_coefs_
    with pytest.raises(ValueError, match="another model"):
        plot.along_covariate(model, table, "site", uncertainty=errors)


def test_a_continuous_chain_along_a_covariate():
    slopes = np.array([[0, 0.7], [0, 0]])[:, :, None]
    model = preset(ContinuousTime(on=[AWKWARD[1]], rates=RATES, rate_slopes=slopes))
    x, y = plot.along_covariate(model, COVARIATES, AWKWARD[1], dt=2).lines[0].get_data()
    assert_allclose(y, np.exp(-2 * 0.5 * np.exp(0.7 * x)))
    with pytest.raises(ValueError, match="do not vary with 'site'"):
        plot.along_covariate(model, COVARIATES, "site", dt=2)


def test_autocorrelation():
    ax = plot.residuals(X, kind="autocorrelation", max_lag=5)
    assert_allclose(ax.lines[0].get_data(), [range(1, 6), acf(X, nlags=5)[1:]])
    ax = plot.residuals([1, 1, np.nan, -1, -1], [3, 2], kind="autocorrelation")
    assert_allclose(ax.lines[0].get_ydata(), [0.5, 0])


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.transitions(preset(ContinuousTime(rates=RATES))), "pass dt"),
        (lambda: plot.transitions(preset(), dt=1), "only to a model with ContinuousTime"),
        (lambda: plot.dwell_times(preset(ContinuousTime(rates=RATES)), PATH), "pass no path"),
        (lambda: plot.dwell_times(preset(), [0, 2]), "path must hold"),
        (lambda: plot.dwell_times(GaussianHMM(2)), "call fit"),
        (lambda: plot.densities(HMM(1, Autoregressive(1)).fit(X), X), "plot.residuals"),
        (lambda: plot.densities(preset(), X, column="a"), "column must be one of"),
        (lambda: plot.along_covariate(preset(), X), "depend on no covariates"),
        (lambda: plot.states(np.eye(2), [0, 1], ax=[None] * 3), "must list 2 axes"),
        (lambda: plot.residuals(X, columns=["a", "b"]), "must list 1 names"),
    ],
)
def test_refusals_open_no_figure(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
    assert not pyplot.get_fignums()


def test_groups_are_drawn_one_after_another():
    ids, path = AWKWARD * 3, [0, 1, 1, 0, 0, 1]
    frame = pd.DataFrame({"id": ids, "x": [0.0, 6, 5, 1, 2, 7]})
    dates = pd.date_range("2024-01-01", periods=6, tz="Asia/Tokyo")[[0, 3, 1, 4, 2, 5]]
    for ax in (
        plot.states(frame, path, groups="id"),
        plot.residuals(frame[["x"]].to_numpy(), groups=ids, kind="time", index=dates),
    ):
        assert_array_equal(ax.lines[0].get_ydata(), [0, 5, 2, np.nan, 6, 1, 7])
        assert texts(ax.texts) == AWKWARD
    assert texts(plot.probabilities(np.eye(2)[path], groups=ids).texts) == AWKWARD
    assert texts(plot.states(None, path, groups=ids).texts) == AWKWARD
    assert plot.dwell_times(preset(), path, groups=ids).patches[0].get_data().values[0] == 1
    grouped = plot.densities(preset(), frame, groups="id")
    stacked = plot.densities(preset(), [0.0, 5, 2, 6, 1, 7], [3, 3])
    assert_array_equal(grouped.lines[0].get_ydata(), stacked.lines[0].get_ydata())


def test_a_matrix_that_the_transition_model_holds_is_drawn_before_any_fit():
    switches = preset(SemiMarkov(Poisson([3, 9]), transmat=[[0, 1], [1, 0]]))
    assert_array_equal(plot.transitions(switches).images[0].get_array(), [[0, 1], [1, 0]])
    (stays,) = plot.dwell_times(preset(Constant([[0.8, 0.2], [0.5, 0.5]]))).lines
    assert_allclose(stays.get_ydata()[:2], [0.2, 0.16])
