"""The plots, checked by what they draw."""

import datetime

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import dates, pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

from fasthmm import GaussianHMM, plot, select_n_components

AWKWARD = ["_hidden", r"$5 to $\nonsense"]
BLUE, ORANGE = 1 - 0.45 * (1 - np.array(matplotlib.color_sequences["tab10"][:2]))


@pytest.fixture
def ax():
    figure = Figure(dpi=50)
    FigureCanvasAgg(figure)
    return figure.subplots()


def colour_at(ax, x, height):
    """The pixel at `x` in the data's units, and at a share of the height."""
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3] / 255
    column, row = ax.get_xaxis_transform().transform((x, height)).astype(int)
    return pixels[row, column]


def texts(items):
    return [item.get_text() for item in items]


def two_levels():
    return np.random.default_rng(0).normal(size=200) + np.repeat([0, 5, 0, 5], 50)


def test_rows_are_shaded_by_their_state(ax):
    assert plot.states([5, 6, np.nan, 8], [0, 1, 1, 0], ax=ax) is ax
    for x, colour in [(0.4, BLUE), (0.6, ORANGE), (2.4, ORANGE), (2.6, BLUE)]:
        assert_allclose(colour_at(ax, x, 0.9), colour, atol=0.01)
    assert_array_equal(ax.lines[0].get_ydata(), [5, 6, np.nan, 8])
    assert_array_equal(ax.lines[0].get_markevery(), [False, False, False, True])


def test_a_million_rows_keep_their_extremes_and_shares(ax):
    X, path = np.zeros(10**6), (np.arange(10**6) % 4 == 0).astype(int)
    X[123_457], X[700_001] = 9, -1
    plot.states(X, path, ax=ax)
    drawn = ax.lines[0].get_ydata()
    assert (drawn.min(), drawn.max(), len(drawn)) == (-1, 9, 8000)
    assert_allclose(colour_at(ax, 5e5, 0.72), BLUE, atol=0.01)
    assert_allclose(colour_at(ax, 5e5, 0.78), ORANGE, atol=0.01)


TOKYO = pd.date_range("2024-03-01 03:00", periods=6, freq="h", tz="Asia/Tokyo")


@pytest.mark.parametrize(
    "index", [None, TOKYO, pd.Series(TOKYO), list(TOKYO), pl.Series(list(TOKYO))]
)
def test_dates_are_shown_in_their_own_zone(ax, index):
    X = pd.Series(np.arange(6.0), TOKYO if index is None else None)
    plot.states(X, [0, 0, 0, 1, 1, 1], index=index, ax=ax)
    assert_allclose(ax.lines[0].get_xdata(), dates.date2num(list(TOKYO)), rtol=1e-15)
    ax.figure.canvas.draw()
    assert "05:00" in texts(ax.get_xticklabels())


@pytest.mark.parametrize(
    "index",
    [
        pd.period_range("2024-01", periods=2, freq="M"),
        np.array(["2024-01", "2024-02"], "M8[M]"),
        [datetime.date(2024, 1, 1), datetime.date(2024, 2, 1)],
    ],
)
def test_other_dates(ax, index):
    plot.residuals([0.0, 1.0], kind="time", index=index, ax=ax)
    assert_array_equal(ax.lines[0].get_xdata(), [19723, 19754])


def test_an_index_that_is_no_axis_gives_way_to_row_numbers(ax):
    plot.states(pd.Series([1.0, 2, 3], ["b", "a", "c"]), [0, 1, 0], ax=ax)
    assert_array_equal(ax.lines[0].get_xdata(), [0, 1, 2])


def test_users_text_stays_text():
    matplotlib.use("Agg")
    frame = pd.DataFrame(np.eye(2), pd.Index([1, 2], name=AWKWARD[1]), AWKWARD)
    for ax, shown in [
        (plot.states(frame, [0, 1], labels=AWKWARD), AWKWARD),
        (plot.states(frame, [0, 1], labels=AWKWARD, ax=pyplot.subplots()[1]), AWKWARD * 2),
        (plot.states(AWKWARD, AWKWARD), sorted(AWKWARD)),
        (plot.states(frame[AWKWARD[1]], [0, 0]), ["state 0"]),
        (plot.probabilities(frame), AWKWARD),
        (plot.residuals(frame), AWKWARD),
        (plot.transitions(frame, labels=AWKWARD), AWKWARD),
    ]:
        ax.figure.canvas.draw()  # Raises on what it takes for mathematics.
        assert texts(ax.get_legend().texts if ax.get_legend() else ax.get_xticklabels()) == shown
        pyplot.close(ax.figure)


def test_probabilities_are_stacked_and_averaged(ax):
    assert plot.probabilities(np.tile([[0.1, 0.9], [0.5, 0.5]], (500_000, 1)), ax=ax) is ax
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose(heights[heights > 0], 0.3)
    assert len(heights) < 10_000


def test_many_states_become_a_map(ax):
    plot.probabilities(np.eye(1000), ax=ax)
    assert_array_equal(ax.collections[0].get_array(), np.repeat(np.eye(100), 10, axis=1))
    plot.states(None, np.arange(1000), ax=ax)
    assert ax.get_legend() is None
    assert len(ax.figure.axes) == 3


def test_transitions(ax):
    model = GaussianHMM(2)
    model.transmat_ = [[0.9, 0.1], [0.0, 1.0]]
    assert plot.transitions(model, ax=ax) is ax
    written = {text.get_position(): text.get_text() for text in ax.texts}
    assert written == {(0, 0): "0.900", (1, 0): "0.100", (0, 1): "0", (1, 1): "1.000"}


def test_a_large_matrix_is_reduced_to_blocks(ax):
    small = sparse.eye_array(400, k=2) + sparse.eye_array(400, k=-398)
    for matrix in (small, small.toarray()):
        cells = plot.transitions(matrix, ax=ax).images[-1].get_array()
        assert_array_equal(cells, np.roll(np.eye(200), 1, axis=1))
    cells = plot.transitions(sparse.eye_array(200_000), ax=ax).images[-1].get_array()
    assert_array_equal(cells, np.eye(200))


def test_convergence(ax):
    model = GaussianHMM(2, random_state=0).fit(two_levels())
    assert plot.convergence(model, ax=ax) is ax
    assert_array_equal(ax.lines[0].get_ydata(), model.monitor_.history)


def test_residual_quantiles(ax):
    normal = stats.norm.ppf((np.arange(10**6) + 0.5) / 10**6)
    assert plot.residuals(np.append(2 * normal[::-1], np.nan), ax=ax) is ax
    x, y = ax.lines[0].get_data()
    assert_allclose(y, 2 * x, atol=1e-12)
    assert (len(y), y[0], y[-1]) == (2000, 2 * normal[0], 2 * normal[-1])


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.states([1, 2, 3], [0, 1]), "X has 3 rows, but path has 2"),
        (lambda: plot.states([1, 2], [0, -1]), "path must hold whole numbers"),
        (lambda: plot.states([1, 2], [0, None]), "missing values"),
        (lambda: plot.states([1, 2], [0, 1], labels=["a"]), "each of 2 states"),
        (lambda: plot.states([1, 2], [0, 1], index=[3, 1]), "rising order, but has 1 at row 1"),
        (lambda: plot.states([1, 2], [0, 1], index=[3]), r"index must have shape \(2,\)"),
        (lambda: plot.probabilities([[0.5, 1.5]]), "from 0 to 1, but has 1.5"),
        (lambda: plot.transitions(GaussianHMM(2)), "no transmat_"),
        (lambda: plot.transitions(np.ones((2, 3)) / 3), "must have shape"),
        (lambda: plot.convergence(GaussianHMM(2)), "call fit first"),
        (lambda: plot.residuals([0.0], kind="acf"), "'acf'"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(draw, message):
    before = pyplot.get_fignums()
    with pytest.raises(ValueError, match=message):
        draw()
    assert pyplot.get_fignums() == before


@pytest.mark.parametrize("criterion", ["bic", "heldout"])
def test_selection_rings_the_choice(ax, criterion):
    model = GaussianHMM(random_state=0)
    result = select_n_components(model, two_levels(), candidates=[1, 2], criterion=criterion)
    assert plot.selection(result, ax=ax) is ax
    assert_array_equal(ax.lines[0].get_ydata(), result.table[criterion])
    assert (list(ax.lines[1].get_xdata()), ax.get_ylabel()) == ([2], criterion)
